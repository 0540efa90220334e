"""Numbers that write down what is done with them, for cuda/host/arithmetic.h to repeat.

Code that branches on one leaves a guard. So the formulas hold for all sizes that pass the guards.
"""

# mypy: disable-error-code="override, assignment"

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "f": operator.floordiv,
    "%": operator.mod,
}


class Untraceable(Exception):
    """The call keeps a tape for each size."""


def value_of(number: Any) -> Any:
    """In the call that is traced."""
    return number.value if type(number) is Traced else number


def _key(number: Any) -> Any:
    return (number.place,) if type(number) is Traced else (type(number), number)


def _plain(number: Any) -> Any:
    return number.value if type(number) is Traced and number.is_fixed else number


class Formulas:
    """Each is its sign and its two operands. The `inputs` are the numbers of a call."""

    def __init__(self, inputs: Iterable[float]) -> None:
        self.inputs = [Traced(self, place, value) for place, value in enumerate(inputs)]
        self.lines: list[tuple[str, Any, Any]] = []
        self._known: dict[Any, Traced | None] = {}
        self._count = len(self.inputs)

    def compute(self, sign: str, left: Any, right: Any) -> Any:
        left, right = _plain(left), _plain(right)
        if not all(isinstance(each, int | float | Traced) for each in (left, right)):
            return NotImplemented
        value = _ARITHMETIC[sign](value_of(left), value_of(right))
        if Traced not in (type(left), type(right)):
            return value
        for kept, other, signs in ((left, right, "+-*f"), (right, left, "+*")):
            if type(other) is int and sign in signs and other == int(sign in "*f"):
                return kept
        if (key := (sign, _key(left), _key(right))) not in self._known:
            if sign in "/f%":
                self.guard("n", right, 0)
            self._known[key] = Traced(self, self._count, value)
            self._count += 1
            self.lines.append((sign, left, right))
        return self._known[key]

    def guard(self, sign: str, left: Any, right: Any) -> None:
        left, right = _plain(left), _plain(right)
        key = sign, _key(left), _key(right)
        if Traced in (type(left), type(right)) and left is not right and key not in self._known:
            self._known[key] = None
            self.lines.append((sign, left, right))
            for number, other in ((left, right), (right, left)):
                if sign == "=" and type(number) is Traced and type(other) is not Traced:
                    number.is_fixed = True


def _arithmetic(sign: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda own, other: own.formulas.compute(sign, own, other),
        lambda own, other: own.formulas.compute(sign, other, own),
    )


class Traced(torch.SymInt):
    """The ops' checks and torch's parser take a SymInt for a size. Whatever is not defined here
    raises, hashing too, so that none can end up in a cache.
    """

    def __init__(self, formulas: Formulas, place: int, value: Any) -> None:
        self.formulas, self.place, self.value, self.is_fixed = formulas, place, value, False

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __floordiv__, __rfloordiv__ = _arithmetic("f")
    __mod__, __rmod__ = _arithmetic("%")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return 0 - self

    def _is_below(self, left: Any, right: Any) -> bool:
        is_below = bool(value_of(left) < value_of(right))
        self.formulas.guard(*(("<", left, right) if is_below else ("l", right, left)))
        return is_below

    def __lt__(self, other: Any) -> bool:
        return self._is_below(self, other)

    def __gt__(self, other: Any) -> bool:
        return self._is_below(other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | float | Traced):
            return False
        is_equal = bool(self.value == value_of(other))
        self.formulas.guard("=" if is_equal else "n", self, other)
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.formulas.guard("=", self, self.value)
        return int(self.value)

    __int__ = __index__

    def __repr__(self) -> str:
        return repr(self.value)

    def bit_length(self) -> int:
        length: int = self.value.bit_length()
        self.formulas.guard("l", 1 << length >> 1, self)
        self.formulas.guard("<", self, 1 << length)
        return length


def mapped(change: Callable[[Traced], Any], tree: Any) -> Any:
    """The same with each traced number changed, in tuples, lists, dicts and dataclasses."""
    kind = type(tree)
    if kind is Traced:
        return change(tree)
    if kind is dict:
        return {key: mapped(change, each) for key, each in tree.items()}
    if isinstance(tree, tuple | list):
        items = [mapped(change, each) for each in tree]
        return kind(*items) if hasattr(tree, "_fields") else kind(items)
    return kind(**mapped(change, vars(tree))) if dataclasses.is_dataclass(kind) else tree


def fixed(tree: Any) -> Any:
    """With plain numbers, and guards that they stay so."""

    def fix(number: Traced) -> Any:
        number.formulas.guard("=", number, number.value)
        return number.value

    return mapped(fix, tree)


def numbers_in(tree: Any) -> list[Traced]:
    found: dict[int, Traced] = {}
    mapped(lambda each: found.setdefault(each.place, each), tree)
    return [*found.values()]
