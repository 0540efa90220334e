"""Gives a module a subclass of its own class, of the same name, whose methods open a Frame."""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, SupportsIndex

import torch
from torch import nn

from hybridops._ops.common.modules import is_torchs
from hybridops._patch import rules, source, views, wrappers
from hybridops._patch.classes import original_class, own_class, set_class
from hybridops._patch.derive import Derived, derive, disguised
from hybridops._patch.short import limit
from hybridops._patch.source import NotUnderstood
from hybridops._runtime.torch_private import constant, is_parametrized

# What tells where a class is from. `inspect.getsource` needs the first line from Python 3.13.
_IDENTITY = "__module__", "__doc__", "__firstlineno__", "__static_attributes__"
_MARKS = views.MARK, limit.MARK, rules.UNTRACED_MARK


def _install(patched: Any, name: str, derived: Derived) -> None:
    """Gives the class a method that steps aside whenever its base has another than the original."""
    base, original, fused = patched._hybridops_base, derived.original, derived.method

    @constant
    def is_current() -> bool:
        return getattr(base, name, None) is original and derived.is_fresh()

    @constant
    def is_installed() -> bool:
        return vars(patched).get(name) is method

    def template(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.__class__ is not patched and was_unpatched(self):
            return original(self, *args, **kwargs)
        if is_current():
            return fused(self, *args, **kwargs)
        # One that is no longer installed is being called by the wrapper that has replaced it.
        run = inherited(self) if is_installed() else original.__get__(self)
        return run(*args, **kwargs)

    def was_unpatched(self: nn.Module) -> bool:
        """Another library's wrapper may still hold this method."""
        return not hasattr(type(self), "_hybridops_base")

    def inherited(self: nn.Module) -> Any:
        return getattr(super(patched, self), name)

    method = disguised(template, original)
    if derived.is_wrapper:
        fused = source.known_as(fused, original, method)
    rules.STAND_INS[method] = rules.StandIn(original, derived.body, is_current)
    type.__setattr__(patched, name, method)


class _Passing(type):
    """Hands on to the original class whatever is set on our subclass, as by `type(self).n += 1`."""

    def __setattr__(cls, name: str, value: Any) -> None:
        if (base := vars(cls).get("_hybridops_base")) is None:
            return super().__setattr__(name, value)
        stand_in = rules.STAND_INS.get(value) if type(value) is FunctionType else None
        setattr(base, name, stand_in.original if stand_in else value)
        if derived := vars(cls)["_hybridops_derived"].get(name):
            _install(cls, name, derived)

    def __delattr__(cls, name: str) -> None:
        if (base := vars(cls).get("_hybridops_base")) is None:
            return super().__delattr__(name)
        delattr(base, name)

    def __subclasscheck__(cls, other: type) -> bool:
        if (base := vars(cls).get("_hybridops_base")) is None:
            return super().__subclasscheck__(other)
        return type.__subclasscheck__(base, other)

    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), cls)


@functools.cache
def _metaclass(original: type) -> Any:
    return (
        original if issubclass(original, _Passing) else type("_Passing", (_Passing, original), {})
    )


class _Unannounced(nn.Module):
    """Ahead of a class among the bases, it keeps that class's `__init_subclass__` from running."""

    def __init_subclass__(cls) -> None:
        pass


def _new_class(base: Any, members: dict[str, Any]) -> Any:
    """Neither the base nor its metaclass hears of it, so it enters none of their registries."""
    members = members | {name: vars(base)[name] for name in _IDENTITY if name in vars(base)}
    members |= {"__qualname__": base.__qualname__, "__slots__": ()}
    try:
        made = type.__new__(
            _metaclass(base.__class__), base.__name__, (_Unannounced, base), members
        )
        type.__setattr__(made, "__bases__", (base,))
    except TypeError as error:
        raise NotUnderstood(f"its class cannot have a subclass: {error}") from error
    return made


def revive(methods: tuple[str, ...], make: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """Pickles of patched modules hold this function's name and its arguments.

    The module has no state yet, so none of its own code may run.
    """
    module = make(*arguments)
    assign(module, methods)
    return module


@functools.cache
def _subclass(base: Any, methods: tuple[tuple[str, Derived], ...], marks: tuple[str, ...]) -> type:
    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        found = base.__reduce_ex__(self, max(int(protocol), 2))
        if type(self) is not patched or isinstance(found, str):
            return found
        making = (base if each is patched else each for each in (found[0], *found[1]))
        return revive, ((*derived, *marks), *making), *found[2:]

    derived = dict(methods)
    members = {"__reduce_ex__": reduce, "_hybridops_base": base, "_hybridops_derived": derived}
    if "forward" in derived:
        members["_hybridops_forward"] = derived["forward"].body
    patched: type = _new_class(base, members | dict.fromkeys(marks, True))
    for name, each in methods:
        _install(patched, name, each)
    return patched


def functions(kind: type) -> dict[str, FunctionType]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if isinstance(each, FunctionType)}


def is_from(package: str, thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).split(".")[0] == package


def _check_class(module: nn.Module) -> None:
    if is_parametrized(module) or isinstance(module, torch.fx.GraphModule):
        raise NotUnderstood("its class is made at run time")
    if hasattr(original_class(module), "_hybridops_base"):
        raise NotUnderstood("its class was replaced after an earlier patch")
    for name, function in functions(original_class(module)).items():
        if name != "__init__" and source.calls_super_of_own_type(function):
            raise NotUnderstood(
                f"{name} calls super(type(self), self), which a subclass would break"
            )


def _is_called(module: nn.Module, name: str, original: FunctionType) -> bool:
    """Whether the instance has no method of this name, or one that wraps the class's."""
    return name not in vars(module) or bool(wrappers.places_of(module, name, original))


def assign(module: nn.Module, methods: tuple[str, ...]) -> dict[str, Derived]:
    """Patches the methods that it can, and returns those. `_MARKS` may be among the names."""
    marks = tuple(each for each in _MARKS if each in methods)
    base, found = original_class(module), {}
    known = functions(base)
    for name in methods:
        if name in known and _is_called(module, name, known[name]):
            with contextlib.suppress(NotUnderstood):
                found[name] = derive(known[name])
    try:
        if found:
            _check_class(module)
        chosen = _subclass(base, tuple(found.items()), marks) if found else base
    except NotUnderstood:
        return {}
    set_class(module, chosen)
    for name in found.keys() & vars(module).keys():
        for put in wrappers.places_of(module, name, known[name]):
            put(vars(chosen)[name])
    return found


def obstacle(module: nn.Module) -> str | None:
    """Why the module's forward cannot be patched, if so."""
    try:
        forward = functions(original_class(module)).get("forward")
        if forward is None or not _is_called(module, "forward", forward):
            return "it is not a plain method of the class"
        if not is_torchs(forward):
            derive(forward)
        _check_class(module)
    except NotUnderstood as error:
        return str(error)
    stand_in = rules.STAND_INS.get(vars(own_class(module)).get("forward"))
    return "it was replaced after `patch`" if stand_in and not stand_in.is_current() else None
