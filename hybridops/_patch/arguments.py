"""The variables of a call, and what tells one kind of call from another."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridops._base.tensors import is_strided
from hybridops._runtime import torch_private

# A cache's tensors lie four steps from the arguments.
_MAX_DEPTH, _MAX_ITEMS = 6, 512
_VARYING = inspect.CO_VARARGS, inspect.CO_VARKEYWORDS


def unwrapped(given: Any, args: Any, kwargs: Any) -> tuple[FunctionType | None, Any, Any]:
    """The plain function that this call comes to, if any, and its arguments."""
    while True:
        if type(given) is MethodType:
            given, args = given.__func__, (given.__self__, *args)
        elif type(given) is functools.partial:
            given, args, kwargs = given.func, (*given.args, *args), given.keywords | kwargs
        else:
            is_plain = type(given) is FunctionType and not torch_private.is_dynamos(given)
            return given if is_plain else None, args, kwargs


def binder_for(code: CodeType) -> CodeType:
    """Code with the same parameters, which returns them by their names."""
    flags = sum(code.co_flags & each for each in _VARYING)
    count = code.co_argcount + code.co_kwonlyargcount + flags.bit_count()
    template = (lambda: locals()).__code__
    return template.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_nlocals=count,
        co_varnames=code.co_varnames[:count],
        co_flags=template.co_flags | flags,
    )


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    cells = function.__closure__ if code.co_freevars else None
    made = FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def scope_of(function: FunctionType, binder: CodeType, args: Any, kwargs: Any) -> dict[str, Any]:
    """What the function's variables hold as it starts. Raises if the arguments do not fit."""
    made = FunctionType(binder, globals(), None, function.__defaults__)
    made.__kwdefaults__ = function.__kwdefaults__
    scope: dict[str, Any] = made(*args, **kwargs)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            scope[name] = cell.cell_contents
    return scope


def outline_of(owner: nn.Module | None, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """What can be told of a call at little cost."""
    modes = getattr(owner, "training", None), torch.is_grad_enabled(), torch.is_autocast_enabled()
    return *modes, *map(type, args), *kwargs, *map(type, kwargs.values())


class Description(NamedTuple):
    """The `kind` leaves out the sizes of the `tensors`, and the values of numbers."""

    kind: tuple[Any, ...]
    tensors: list[Tensor]

    def layouts(self) -> tuple[Any, ...]:
        return tuple((each.shape, each.stride()) for each in self.tensors)


def _leaves(value: object, depth: int) -> Iterator[object]:
    yield value
    if depth == _MAX_DEPTH or isinstance(value, Tensor | nn.Module | type | ModuleType):
        return
    if isinstance(value, dict | tuple | list):
        parts: Any = dict.values(value) if isinstance(value, dict) else value
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in tuple(parts)[:_MAX_ITEMS]:
        yield from _leaves(part, depth + 1)


def describe(args: Any, kwargs: Any) -> Description:
    kind: list[object] = []
    tensors = []
    for each in itertools.islice(_leaves((args, kwargs), 0), 16 * _MAX_ITEMS):
        if isinstance(each, Tensor) and is_strided(each):
            # Dynamo never lets a size of 0 or 1 be symbolic.
            sizes = (min(size, 2) for size in each.shape)
            kind.append((each.dtype, each.device, each.requires_grad, *sizes))
            tensors.append(each)
        else:
            kind.append(each if type(each) is bool else type(each))
    return Description(tuple(kind), tensors)
