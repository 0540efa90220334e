"""Finds the modules of something that is not one, such as a pipeline of diffusers."""

from collections.abc import Iterator, Mapping
from types import ModuleType

from torch import Tensor, nn

# As for a pipeline that holds a list of pipelines.
_MAX_DEPTH = 3


def _members(holder: object) -> Iterator[tuple[object, object]]:
    if isinstance(holder, Mapping):
        yield from holder.items()
    elif isinstance(holder, list | tuple):
        yield from enumerate(holder)
    elif not isinstance(holder, Tensor | type | ModuleType):
        yield from getattr(holder, "__dict__", {}).items()


def modules_of(model: object) -> dict[str, nn.Module]:
    """By their paths, which for a module itself is "". Raises if there is none."""
    found: dict[int, tuple[str, nn.Module]] = {}
    level: list[tuple[str, object]] = [("", model)]
    for depth in range(_MAX_DEPTH + 1):
        holders, level = level, []
        for path, each in holders:
            if isinstance(each, nn.Module):
                found.setdefault(id(each), (path.removeprefix("."), each))
            elif depth < _MAX_DEPTH:
                inner = (m for m in _members(each) if not isinstance(m[1], str | int | float))
                level += ((f"{path}.{name}", member) for name, member in inner)
    if not found:
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}; or it must hold one"
        )
    return dict(found.values())
