"""`patch` and `unpatch`: which modules get a subclass of their own class, and what is in it."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, SupportsIndex, TypeVar, cast

import torch
from torch import nn
from torch.nn.utils import parametrize

from hybridops import _settings
from hybridops._patch import rules, source
from hybridops._patch.frame import Frame
from hybridops._patch.rewrite import Rewrite
from hybridops._patch.source import NotUnderstood

_Model = TypeVar("_Model", bound=nn.Module)

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_NORM_FUNCTIONS = {"batch_norm", "group_norm"}
# A norm's owner is patched, and so is the owner's, which may have the add and the activation.
_REACH = 2


class _Derived(NamedTuple):
    """A method's stand-in; what a frame may call in its place; the attributes that it calls."""

    method: FunctionType
    body: FunctionType | None = None
    called: frozenset[str] = frozenset()


def _entry(original: FunctionType, body: Callable[..., Any]) -> FunctionType:
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _settings.backend() == "torch":
            return original(self, *args, **kwargs)
        frame = Frame(self)
        return frame.finish(body(self, *args, _hybridops_frame=frame, **kwargs))

    # Dynamo counts recompilations for each code object.
    method.__code__ = method.__code__.replace(co_name=original.__name__)
    return cast(FunctionType, functools.update_wrapper(method, original))


@functools.cache
def _derive(original: FunctionType) -> _Derived:
    if kind := rules.kind_of_forward(original):

        def stock(self: nn.Module, input: Any, *, _hybridops_frame: Frame) -> Any:
            return _hybridops_frame.forward(kind, self, functools.partial(original, self), input)

        derived = _Derived(_entry(original, stock))
    elif isinstance(inner := getattr(original, "__wrapped__", None), FunctionType):
        within = _derive(inner)
        wrapper = source.rewrapped(original, inner, within.method)
        functools.update_wrapper(wrapper, original)
        derived = _Derived(wrapper, None, within.called)
    else:
        rewrite = Rewrite(original)
        body, kind = source.changed(original, rewrite), "derived"
        derived = _Derived(_entry(original, body), body, frozenset(rewrite.called))
    if kind:
        rules.FORWARDS[derived.method] = kind
    return derived


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_hybridops_base", type(module))


def revive(methods: tuple[str, ...], make: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """Pickles of patched modules hold this function's name and its arguments."""
    module = make(*arguments)
    _assign(module, methods)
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


def _functions(kind: type) -> dict[str, FunctionType]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if isinstance(each, FunctionType)}


def _names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names if code else ())


def _is_from(package: str, thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).split(".")[0] == package


def _check_class(module: nn.Module) -> None:
    if isinstance(module, torch.fx.GraphModule) or parametrize.is_parametrized(module):
        raise NotUnderstood("its class is made at run time")
    if hasattr(original_class(module), "_hybridops_base"):
        raise NotUnderstood("its class was replaced after an earlier patch")
    for name, function in _functions(original_class(module)).items():
        names = _names_in(function)
        if name != "__init__" and "super" in names and "__class__" in names:
            raise NotUnderstood("it may call super(self.__class__, self)")


def _assign(module: nn.Module, methods: tuple[str, ...]) -> dict[str, _Derived | str]:
    """Patches those of the methods that it can. Gives each one's stand-in, or why there is none."""
    base, found = original_class(module), dict[str, _Derived | str]()
    functions = _functions(base)
    for name in methods:
        try:
            if name not in functions or name in vars(module):
                raise NotUnderstood("it is not a plain method of the class")
            found[name] = _derive(functions[name])
        except NotUnderstood as error:
            found[name] = str(error)
    chosen = tuple((name, functions[name]) for name in methods if type(found[name]) is not str)
    try:
        if chosen:
            _check_class(module)
        module.__class__ = _subclass(base, chosen) if chosen else base
    except NotUnderstood as error:
        return dict.fromkeys(methods, str(error))
    return found


def op_of(module: nn.Module) -> str | None:
    """The op that does the module's work, if it is a norm or a depthwise convolution."""
    if isinstance(module, nn.SyncBatchNorm):
        return "sync_batch_norm"
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return "batch_norm"
    if isinstance(module, nn.GroupNorm):
        return "group_norm"
    if isinstance(module, nn.Conv1d) and rules.is_depthwise(module):
        return "depthwise_conv1d"
    return None


def is_closed(module: nn.Module) -> bool:
    """Our own modules are fused already, and TorchScript has no Python to change."""
    ours = _is_from("hybridops", inspect.getattr_static(original_class(module), "forward", None))
    return ours or isinstance(module, torch.jit.ScriptModule)


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module._modules.items():
        if child is not None and not is_closed(child):
            yield name, child


class _Patcher:
    def __init__(self) -> None:
        # By the identities of modules: how many owners lie between one and the nearest op.
        self._distances: dict[int, float] = {}
        # Ops that some code calls past any frame.
        self._unreached: dict[int, nn.Module] = {}

    def run(self, model: nn.Module) -> None:
        self._visit(model)
        self._pass_by(model)
        for module in self._unreached.values():
            _assign(module, ("forward",))

    def _pass_by(self, module: nn.Module) -> None:
        """Nothing routes the calls of this module, so an op needs a subclass to get its kernel."""
        if op_of(module) and rules.kind_of_forward(original_class(module).forward):
            self._unreached[id(module)] = module
        elif isinstance(module, nn.ModuleList | nn.ModuleDict):
            for _, child in _children(module):
                self._pass_by(child)

    def _visit(self, module: nn.Module) -> float:
        if id(module) in self._distances:
            return self._distances[id(module)]
        self._distances[id(module)] = float("inf")
        children = dict(_children(module))
        distances = {name: self._visit(child) for name, child in children.items()}
        near = {name for name, distance in distances.items() if distance < _REACH}
        distance = min(distances.values(), default=float("inf"))
        distance += not isinstance(module, _CONTAINERS)

        outcomes = _assign(module, methods) if (methods := _worth(module, near)) else {}
        derived = {name: each for name, each in outcomes.items() if not isinstance(each, str)}
        base = original_class(module)
        if op_of(module) or any(_names_in(getattr(base, n)) & _NORM_FUNCTIONS for n in derived):
            distance = 0 if op_of(module) else min(distance, 1)
        # One rank's hook must not change what the ranks send each other.
        if isinstance(module, nn.SyncBatchNorm) or rules.is_observed(module):
            self._pass_by(module)
        if "forward" not in derived or rules.kind_of_forward(base.forward) != "sequential":
            called = {name for each in derived.values() for name in each.called}
            named = {name for each in derived for name in _names_in(getattr(base, each))}
            for name, child in children.items():
                reached = name in (named if isinstance(child, _CONTAINERS) else called)
                if not (reached or isinstance(module, nn.ModuleList | nn.ModuleDict)):
                    self._pass_by(child)
        self._distances[id(module)] = distance
        return distance


def _worth(module: nn.Module, near: set[str]) -> tuple[str, ...]:
    """The methods that may call an op. `near` are the children that are one, or may end in one."""

    def is_worth(name: str, function: FunctionType) -> bool:
        if name == "forward" and rules.kind_of_forward(function) == "sequential":
            return bool(near)
        if name.startswith("__") or _is_from("torch", function):
            return False
        if name == "forward" and (near or op_of(module)):
            return True
        names = _names_in(function)
        functional = (names & _NORM_FUNCTIONS) - {*vars(module), *module._modules}
        return bool(names & near or (functional and name == "forward"))

    if _is_from("torch", original_class(module)) and not isinstance(module, nn.Sequential):
        return ()
    return tuple(n for n, each in _functions(original_class(module)).items() if is_worth(n, each))


def obstacle(module: nn.Module) -> str | None:
    """Why the module's forward cannot be patched, if so."""
    try:
        forward = _functions(original_class(module)).get("forward")
        if forward is None or "forward" in vars(module):
            return "it is not a plain method of the class"
        if not _is_from("torch", forward):
            _derive(forward)
        _check_class(module)
    except NotUnderstood as error:
        return str(error)
    return None


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def patch(model: _Model) -> _Model:
    """Runs the model's norms and depthwise convolutions on the kernels, fused with what follows.

    It changes the model in place, and returns it. Parameters, buffers and hooks stay as they are.
    """
    check_model(model)
    if not is_closed(model):
        _Patcher().run(model)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, in place, and returns the model."""
    check_model(model)
    for module in model.modules():
        if type(module) is not original_class(module):
            module.__class__ = original_class(module)
    return model
