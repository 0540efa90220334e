"""Writes an expression down while Python's operators run on its values."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hybridops._ops.pointwise.expression import ROUGH, Expression, Instruction, Result, computed_in


class NotExpressible(Exception):
    """No expression computes this call, so it stays with PyTorch."""


class Primitive(NamedTuple):
    """A function as each backend prints it. The reference calls ATen's op of the same name.

    `rough` are quicker forms, for a result that stock rounds to 16 bits. Without `integers`, it
    takes only floats. Its result has the dtype of its arguments, or else the one it `gives`.
    """

    cuda: str
    triton: str
    rough: tuple[str, str] | None = None
    integers: bool = False
    gives: torch.dtype | None = None


Row = Primitive | Callable[..., "Value"]
_ON_BOOLEANS = "where", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor"


def _operator(function: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        return self.builder.apply(function, *((other, self) if is_reflected else (self, other)))

    return apply


class Value:
    """Its dtype is the one in which it is held."""

    def __init__(self, builder: "Builder", place: int, dtype: torch.dtype) -> None:
        self.builder, self.place, self.dtype = builder, place, computed_in(dtype)

    __add__, __radd__ = _operator("plus"), _operator("plus", True)
    __sub__, __rsub__ = _operator("minus"), _operator("minus", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("true_divide"), _operator("true_divide", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__, __xor__ = map(_operator, ("bitwise_and", "bitwise_or", "bitwise_xor"))

    def __neg__(self) -> "Value":
        return self.builder.apply("neg", self)

    def to(self, dtype: torch.dtype) -> "Value":
        return self.builder.cast(self, dtype)

    def side(self, number: int) -> "Value":
        return self.builder.add("side", self.dtype, self, detail=str(number))

    def paired_with(self, second: "Value") -> "Value":
        return self.builder.add("pair", self.dtype, self, second)


class Builder:
    """Equal instructions are written once. While it `is_rough`, primitives take that form."""

    def __init__(self, table: Mapping[str, Row]) -> None:
        self._table, self.is_rough = table, False
        self._instructions: list[Instruction] = []
        self._places: dict[Instruction, int] = {}
        # What a call must pass, in order.
        self.inputs: list[Any] = []
        self.scalars: list[Any] = []

    def add(self, function: str, dtype: torch.dtype, *arguments: Value, detail: str = "") -> Value:
        made = Instruction(function, dtype, tuple(each.place for each in arguments), detail)
        if self._places.setdefault(made, len(self._instructions)) == len(self._instructions):
            self._instructions.append(made)
        return Value(self, self._places[made], dtype)

    def input(self, source: object, dtype: torch.dtype) -> Value:
        if source not in self.inputs:
            self.inputs.append(source)
        return self.add("input", dtype, detail=str(self.inputs.index(source)))

    def number(self, number: Any, dtype: torch.dtype) -> Value:
        """Most floats are passed to the kernel, so that layers that differ in one can share it."""
        if isinstance(number, Value):
            return number
        if not dtype.is_floating_point:
            limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
            if type(number) not in (int, bool) or not limits.min <= number <= limits.max:
                raise NotExpressible
            return self.add("literal", dtype, detail=str(int(number)))
        if type(number) in (int, bool, float):
            number = float(number)
            if not math.isfinite(number) or (abs(number) <= 64 and (2 * number).is_integer()):
                return self.add("literal", torch.float32, detail=repr(number))
        elif isinstance(number, complex):
            raise NotExpressible
        texts = [*map(repr, self.scalars), repr(number)]  # a symbolic one cannot be compared
        if (place := texts.index(texts[-1])) == len(self.scalars):
            self.scalars.append(number)
        return self.add("scalar", torch.float32, detail=str(place))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        made = self._instructions[value.place]
        if dtype in (made.dtype, value.dtype):
            return value
        if made.function == "cast" and self._instructions[made.arguments[0]].dtype == torch.bool:
            return self.cast(Value(self, made.arguments[0], torch.bool), dtype)
        return self.add("cast", dtype, value)

    def apply(self, function: str, *arguments: Any, **options: Any) -> Value:
        """The values among the arguments have one dtype, but for the condition of a `where`."""
        row = self._table[function]
        if not isinstance(row, Primitive):
            return row(*arguments, **options)
        condition = [arguments[0].to(torch.bool)] if function == "where" else []
        operands = arguments[len(condition) :]
        dtype = next((each.dtype for each in operands if isinstance(each, Value)), torch.float32)
        if not (dtype.is_floating_point or row.integers):
            raise NotExpressible
        values = [self.number(each, dtype) for each in operands]
        if dtype == torch.bool and function not in _ON_BOOLEANS:
            return self.apply(function, *(each.to(torch.int32) for each in values)).to(dtype)
        form = ROUGH if self.is_rough and row.rough and dtype.is_floating_point else ""
        return self.add(function, row.gives or dtype, *condition, *values, detail=form)

    def expression(self, results: Sequence[Result]) -> Expression:
        return Expression(tuple(self._instructions), tuple(results))
