"""Elementwise arithmetic as data. It holds no size, no stride and no tensor."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

FLOATS = torch.float32, torch.bfloat16, torch.float16
DTYPES = *FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
# By ATen's names. A kernel knows one by its place here, from 1 on.
REDUCTIONS = "sum", "amax", "amin"


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


class Instruction(NamedTuple):
    """One value, from the earlier values that are its `arguments`.

    | function       | value                                                       |
    |----------------|-------------------------------------------------------------|
    | input, scalar  | the tensor, or the float, whose number is the `detail`      |
    | literal        | the number whose text is the `detail`                       |
    | cast           | the argument in this dtype; for 16 bits, rounded to that    |
    | a reduction    | that of the argument's row                                  |
    | side           | the argument on the side of its pair that `detail` names    |
    | pair           | the first argument on side 0, and the second on side 1      |
    | any other      | a primitive of functions.py, in its rough form if so marked |

    A floating value is held in float32, whatever its dtype. A space may have one axis of size two
    along which its elements are paired, as the halves of a head are in a rotary embedding. Every
    other instruction, a reduction too, works on each side alone.
    """

    function: str
    dtype: torch.dtype
    arguments: tuple[int, ...] = ()
    detail: str = ""


ROUGH = "rough"


class Result(NamedTuple):
    """A value that is written. A `total` names the reduction that it passes on its way."""

    value: int
    dtype: torch.dtype
    total: str | None = None


class Expression(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[Result, ...]

    def having(self, *functions: str) -> Iterator[int]:
        return (i for i, each in enumerate(self.instructions) if each.function in functions)

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those of its operands: the inputs, and then the results."""
        inputs = [self.instructions[i].dtype for i in self.having("input")]
        return inputs + [each.dtype for each in self.results]

    @property
    def inputs(self) -> int:
        return len([*self.having("input")])

    @property
    def has_totals(self) -> bool:
        return any(each.total for each in self.results)

    @property
    def phases(self) -> dict[int, int]:
        """For each reduction along a row, how many passes over that row come before its own."""
        known_after: list[int] = []
        found = {}
        for place, each in enumerate(self.instructions):
            known_after.append(max((known_after[i] for i in each.arguments), default=0))
            if each.function in REDUCTIONS:
                found[place] = known_after[place]
                known_after[place] += 1
        return found
