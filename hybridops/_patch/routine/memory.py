"""The routines, and what else is known of the calls that have come so far."""

import itertools
from collections.abc import Callable
from operator import call, is_
from typing import Any, NamedTuple

from torch.nn import Module

from hybridops._runtime import replay

# Sizes or attributes that change with every call would otherwise fill the memory.
_MAX_CALLS = 4096
# A module that can have no routine is not looked at for so many calls.
_REST = 64
ABSENT = object()


class Premises:
    """What must still hold for a routine to run, besides its signature."""

    def __init__(self) -> None:
        self._places: set[tuple[int, str]] = set()
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self.checks: set[Callable[[], bool]] = set()
        # A signature knows these only by their addresses, which no other value may come to have.
        self.held: list[object] = []

    def add(self, space: dict[str, Any], name: str) -> Any:
        """The variable must keep the value that this returns."""
        value = space.get(name, ABSENT)
        if (id(space), name) not in self._places:
            self._places.add((id(space), name))
            self._spaces.append(space)
            self._names.append(name)
            self._values.append(value)
        return value

    def hold(self) -> bool:
        values = map(dict.get, self._spaces, self._names, itertools.repeat(ABSENT))
        return all(map(is_, values, self._values)) and all(map(call, self.checks))


class Routine(NamedTuple):
    """Its function gives the call's result, the ops that then wait, and if any has a source."""

    function: Callable[..., Any]
    premises: Premises


# By the signatures of a module and of its call. Like modules share an entry.
known: dict[object, Any] = {}
# By a module's identity. A mistake in this only costs time.
resting: dict[int, int] = {}


def note(key: object, what: object) -> None:
    if len(known) >= _MAX_CALLS:
        routines = {k: each for k, each in known.copy().items() if type(each) is Routine}
        known.clear()
        known.update(routines if len(routines) <= _MAX_CALLS // 2 else {})
    known[key] = what


def rest(module: Module) -> None:
    if len(resting) >= _MAX_CALLS:
        resting.clear()
    resting[id(module)] = _REST


replay.ON_RESET += known.clear, resting.clear
