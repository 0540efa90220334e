"""The Problem of drawing the mask that PyTorch's dropout would draw.

Torch's threads take the elements in turn, 16 bytes at a time and in the order of memory. Each
thread has its own stream of Philox4x32-10, which gives four numbers at each step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hybridops._base.plan import Device, Operand, Step, by_name, coarsely, divide_up

# A float holds so many bits of a word.
_PIECE = 22


class DropoutProblem(NamedTuple):
    """For so many `eights` of elements, of which each of torch's `streams` takes `run` at a time.

    The mask has a byte for each element, or a bit if it is `packed`. Then `bits` gets the value of
    each bit in a byte.

    The `state` is three words, in pieces: the seed, an offset, and one to add to that. If it is
    `indirect`, the first two are addresses. A `share` of the elements is kept.
    """

    eights: int
    run: int
    streams: int
    packed: bool

    @property
    def scalars(self) -> tuple[str, ...]:
        return *(f"state_{place}" for place in range(9)), "indirect", "share"

    def bucket(self) -> dict[str, Any]:
        return coarsely(eights=self.eights, streams=self.streams)

    def operands(self) -> dict[str, Operand | None]:
        count = self.eights * (1 if self.packed else 8)
        return {
            "mask": Operand(torch.uint8, count, "output", wide=True),
            "bits": Operand(torch.uint8, 8, "output") if self.packed else None,
        }


def in_pieces(words: Sequence[int]) -> list[float]:
    return [float(word >> _PIECE * i & (1 << _PIECE) - 1) for word in words for i in range(3)]


def from_pieces(pieces: Sequence[float]) -> list[int]:
    return [sum(int(pieces[at + i]) << _PIECE * i for i in range(3)) for at in (0, 3, 6)]


class DropoutConfig(NamedTuple):
    """A thread takes so many eights."""

    span: int

    def __str__(self) -> str:
        return f"{8 * self.span} elements a thread"


def configs(problem: DropoutProblem, device: Device) -> list[DropoutConfig]:
    return [DropoutConfig(each) for each in ((4, 8) if problem.eights > 1 << 18 else (2, 4))]


def step(problem: DropoutProblem, config: DropoutConfig) -> Step:
    constants = {"span": config.span, "run": problem.run, "packed": problem.packed, "piece": _PIECE}
    sizes: dict[str, str | int] = {"eights": problem.eights, "streams": problem.streams}
    arguments = by_name(*problem.operands(), *problem.scalars) | sizes
    blocks = divide_up(problem.eights, 256 * config.span)
    return Step("dropout", "dropout_mask", blocks, 256, constants, arguments)
