"""Gives a module a subclass of its own class, of the same name, whose methods open a Frame."""

import functools
import inspect
import types
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import nn

from hybridops import _settings
from hybridops._patch import rules, source
from hybridops._patch.frame import Frame
from hybridops._patch.rewrite import Rewrite
from hybridops._patch.source import NotUnderstood


class Derived(NamedTuple):
    """A method's stand-in; what a frame may call in its place; the attributes that it calls."""

    method: FunctionType
    body: FunctionType | None = None
    called: frozenset[str] = frozenset()


def _entry(original: FunctionType, body: Callable[..., Any]) -> FunctionType:
    read_setting, open_frame = _settings.backend, Frame

    def template(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if read_setting() == "torch":
            return original(self, *args, **kwargs)
        frame = open_frame(self)
        return frame.finish(body(self, *args, _hybridops_frame=frame, **kwargs))

    # Dynamo counts recompilations for each code object. TorchScript compiles the original's source
    # with this function's globals.
    code = template.__code__.replace(co_name=original.__name__)
    method = FunctionType(code, original.__globals__, None, None, template.__closure__)
    functools.update_wrapper(method, original)
    vars(method)["__signature__"] = inspect.signature(original)  # getfullargspec reads only this
    return method


@functools.cache
def _derive(original: FunctionType) -> Derived:
    if kind := rules.kind_of_forward(original):

        def stock(self: nn.Module, input: Any, *, _hybridops_frame: Frame) -> Any:
            return _hybridops_frame.forward(kind, self, functools.partial(original, self), input)

        derived = Derived(_entry(original, stock))
    elif isinstance(inner := getattr(original, "__wrapped__", None), FunctionType):
        within = _derive(inner)
        wrapper = source.rewrapped(original, inner, within.method)
        functools.update_wrapper(wrapper, original)
        derived = Derived(wrapper, None, within.called)
    else:
        rewrite = Rewrite(original)
        body, kind = source.changed(original, rewrite), "derived"
        derived = Derived(_entry(original, body), body, frozenset(rewrite.called))
    if kind:
        rules.FORWARDS[derived.method] = kind
    return derived


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_hybridops_base", type(module))


def set_class(module: nn.Module, kind: type) -> None:
    object.__setattr__(module, "__class__", kind)


def revive(methods: tuple[str, ...], make: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """Pickles of patched modules hold this function's name and its arguments.

    The module has no state yet, so none of its own code may run.
    """
    module = make(*arguments)
    assign(module, methods)
    return module


@functools.cache
def _subclass(base: Any, originals: tuple[tuple[str, FunctionType], ...]) -> type:
    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        found = base.__reduce_ex__(self, max(int(protocol), 2))
        if type(self) is not patched or isinstance(found, str):
            return found
        making = (base if each is patched else each for each in (found[0], *found[1]))
        return revive, (tuple(name for name, _ in originals), *making), *found[2:]

    members: dict[str, Any] = {name: _derive(each).method for name, each in originals}
    if "forward" in members:
        members["_hybridops_forward"] = _derive(dict(originals)["forward"]).body
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": (), "__reduce_ex__": reduce, "_hybridops_base": base}
    try:
        patched = types.new_class(base.__name__, (base,), None, lambda space: space.update(members))
    except Exception as error:  # a metaclass or an __init_subclass__ may raise anything
        raise NotUnderstood(f"its class cannot have a subclass: {error}") from error
    return patched


def functions(kind: type) -> dict[str, FunctionType]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if isinstance(each, FunctionType)}


def is_from(package: str, thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).split(".")[0] == package


def _check_class(module: nn.Module) -> None:
    parametrized = "parametrizations" in vars(module).get("_modules", ())
    if parametrized or isinstance(module, torch.fx.GraphModule):
        raise NotUnderstood("its class is made at run time")
    if hasattr(original_class(module), "_hybridops_base"):
        raise NotUnderstood("its class was replaced after an earlier patch")
    for name, function in functions(original_class(module)).items():
        if name != "__init__" and source.calls_super_of_own_type(function):
            raise NotUnderstood(
                f"{name} calls super(type(self), self), which a subclass would break"
            )


def assign(module: nn.Module, methods: tuple[str, ...]) -> dict[str, Derived | str]:
    """Patches those of the methods that it can. Gives each one's stand-in, or why there is none."""
    base, found = original_class(module), dict[str, Derived | str]()
    known = functions(base)
    for name in methods:
        try:
            if name not in known or name in vars(module):
                raise NotUnderstood("it is not a plain method of the class")
            found[name] = _derive(known[name])
        except NotUnderstood as error:
            found[name] = str(error)
    chosen = tuple((name, known[name]) for name in methods if type(found[name]) is not str)
    try:
        if chosen:
            _check_class(module)
        set_class(module, _subclass(base, chosen) if chosen else base)
    except NotUnderstood as error:
        return dict.fromkeys(methods, str(error))
    return found


def obstacle(module: nn.Module) -> str | None:
    """Why the module's forward cannot be patched, if so."""
    try:
        forward = functions(original_class(module)).get("forward")
        if forward is None or "forward" in vars(module):
            return "it is not a plain method of the class"
        if not is_from("torch", forward):
            _derive(forward)
        _check_class(module)
    except NotUnderstood as error:
        return str(error)
    return None
