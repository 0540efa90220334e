"""Finds a module's own method inside a wrapper that another library has put on the instance.

accelerate and diffusers add their hooks so. The wrapper keeps the method that it found, and
would never notice the subclass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from hybridops._patch import rules

# Each hook of diffusers adds three levels.
_MAX_DEPTH = 16
_MAX_OBJECTS = 1000

_Setter = Callable[[Any], None]


def _parts(holder: Any) -> Iterator[tuple[Any, _Setter | None]]:
    """What it refers to; and how to replace that, if this is possible."""
    kind = type(holder)
    if issubclass(kind, (nn.Module, Tensor, type, ModuleType)):
        return
    if kind is FunctionType:
        if holder in rules.STAND_INS:
            return
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    elif kind is MethodType:
        yield from ((holder.__func__, None), (holder.__self__, None))
    elif kind is functools.partial:
        yield from ((each, None) for each in (holder.func, *holder.args))
    if kind.__dictoffset__:
        yield from _attributes(object.__getattribute__(holder, "__dict__"))


def _attributes(members: dict[str, Any]) -> Iterator[tuple[Any, _Setter]]:
    for name, value in tuple(members.items()):
        yield value, functools.partial(members.__setitem__, name)


def places_of(module: nn.Module, name: str, original: FunctionType) -> list[_Setter]:
    """One for each place where the instance's wrapper of this name keeps `original`.

    Call it with another function, and that takes the place; bound, if the original was.
    """

    def is_sought(value: Any) -> bool:
        if type(value) is MethodType and value.__self__ is module:
            value = value.__func__
        stand_in = type(value) is FunctionType and rules.STAND_INS.get(value)
        return (stand_in.original if stand_in else value) is original

    def binding(setter: _Setter) -> _Setter:
        return lambda function: setter(MethodType(function, module))

    # accelerate's hooks read the method from another attribute.
    parts: list[tuple[Any, _Setter | None]] = list(_attributes(vars(module)))
    level, seen = [vars(module)[name]], set[int]()
    for _ in range(_MAX_DEPTH):
        level = [each for each in level if not is_sought(each)][:_MAX_OBJECTS]
        seen.update(map(id, level))
        parts += (found := [part for each in level for part in _parts(each)])
        level = [value for value, _ in found if id(value) not in seen]
    places = ((value, setter) for value, setter in parts if setter and is_sought(value))
    return [binding(setter) if type(value) is MethodType else setter for value, setter in places]
