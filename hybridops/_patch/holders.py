"""Finds the modules of something that is not one, such as a pipeline of diffusers or a function."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import Tensor, nn

# As for a pipeline that holds a list of pipelines; and for a decorated function's helper.
_MAX_DEPTH, _MAX_DEPTH_OF_CODE = 3, 6


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (n for each in code.co_consts if isinstance(each, CodeType) for n in _names_in(each))


def _read_by(function: object) -> Iterator[tuple[object, object]]:
    if isinstance(function, MethodType):
        yield from (("", function.__self__), ("", function.__func__))
    elif isinstance(function, functools.partial):
        yield from (("", each) for each in (function.func, function.args, function.keywords))
    elif isinstance(function, FunctionType):
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
        yield from (("", each) for each in (function.__defaults__, function.__kwdefaults__))
        if str(scope.get("__name__")).partition(".")[0] not in ("torch", "hybridops"):
            yield from ((name, scope[name]) for name in _names_in(code) if name in scope)


def _members(holder: object) -> Iterator[tuple[object, object]]:
    if isinstance(holder, Mapping):
        yield from holder.items()
    elif isinstance(holder, list | tuple):
        yield from enumerate(holder)
    elif not isinstance(holder, Tensor | type | ModuleType | nn.Module):
        yield from getattr(holder, "__dict__", {}).items()


def held_by(holder: object, follows_code: bool = False) -> Iterator[tuple[str, object]]:
    """Itself and what it holds, each once and with its path. This does not look into a module."""
    seen: dict[int, object] = {}
    level: list[tuple[str, object]] = [("", holder)]
    for _ in range(1 + (_MAX_DEPTH_OF_CODE if follows_code else _MAX_DEPTH)):
        holders, level = level, []
        for path, each in holders:
            if id(each) not in seen and not isinstance(each, str | int | float):
                seen[id(each)] = each
                yield path, each
                level += ((f"{path}.{name}".strip("."), e) for name, e in _members(each))
                level += ((str(name), e) for name, e in _read_by(each) if follows_code)


def modules_of(model: object) -> dict[str, nn.Module]:
    """By their paths, which for a module itself is "". Raises if there is none."""
    if found := {path: each for path, each in held_by(model) if isinstance(each, nn.Module)}:
        return found
    raise TypeError(
        f"model must be a torch.nn.Module, not {type(model).__name__}; "
        "or it must hold one, or be a function"
    )
