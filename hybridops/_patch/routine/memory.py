"""The routines, and what else is known of the calls that have come so far."""

import enum
import itertools
from collections.abc import Callable
from operator import call, is_
from typing import Any, NamedTuple

from torch.nn import Module

from hybridops._runtime import replay

# To watch a call takes as long as several others, so it must first have come so often.
_PLAIN_CALLS = 2
# Sizes or attributes that change with every call would otherwise fill the memory.
_MAX_CALLS = 4096
# A module that can have no routine is not looked at for so many calls.
_REST = 64
ABSENT = object()


class Premises:
    """What must still hold for what was learnt from a call, besides its signature."""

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


class Ending(NamedTuple):
    """How a call runs an input that waits. `weight` is a place among the module's tensors."""

    is_forked: bool
    is_unseen: bool
    wish: Any
    weight: int
    premises: Premises


class Verdict(enum.Enum):
    """On a call for which nothing is ready."""

    WAIT = enum.auto()
    WATCH = enum.auto()
    NEVER = enum.auto()


# By the signatures of a module and of its call: what is ready for it, or how often it has come.
# Like modules share an entry.
known: dict[object, Routine | Ending | Verdict | int] = {}
# By a module's identity. A mistake in this only costs time.
resting: dict[int, int] = {}


def recall(key: object, is_hurried: bool = False) -> Any:
    """What is ready for this call, or else a verdict."""
    found = known.get(key, 0)
    if isinstance(found, tuple) and not found.premises.hold():
        found = 0
    if not isinstance(found, int):
        return found
    if is_hurried or found >= _PLAIN_CALLS:
        return Verdict.WATCH
    note(key, found + 1)
    return Verdict.WAIT


def note(key: object, what: Routine | Ending | Verdict | int) -> None:
    if len(known) >= _MAX_CALLS:
        ready = {k: each for k, each in known.copy().items() if isinstance(each, tuple)}
        known.clear()
        known.update(ready if len(ready) <= _MAX_CALLS // 2 else {})
    known[key] = what


def rest(module: Module) -> None:
    if len(resting) >= _MAX_CALLS:
        resting.clear()
    resting[id(module)] = _REST


replay.ON_RESET += known.clear, resting.clear
