"""The Problem of folding a BatchNorm with known statistics into a convolution's weight."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Step, by_name, coarsely, divide_up

NORM = "mean", "variance", "gain", "offset"


class FoldProblem(NamedTuple):
    """Each channel has a row of `length` weights. The results, and any `term`, have the `dtype`."""

    direction: Literal["forward"]
    channels: int
    length: int
    dtype: torch.dtype
    weight: torch.dtype
    norm: torch.dtype
    has_term: bool

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("eps",)

    @property
    def elements(self) -> int:
        return self.channels * self.length

    def bucket(self) -> dict[str, Any]:
        return coarsely(channels=1, length=self.elements)

    def operands(self) -> dict[str, Operand | None]:
        return {
            "weight": Operand(self.weight, self.elements),
            **dict.fromkeys(NORM, Operand(self.norm, self.channels)),
            "term": Operand(self.dtype, self.channels) if self.has_term else None,
            "folded": Operand(self.dtype, self.elements, "output"),
            "bias": Operand(self.dtype, self.channels, "output"),
        }


class FoldConfig(NamedTuple):
    threads: int = 256
    tile: int = 1024

    def __str__(self) -> str:
        return f"{self.threads} threads, tiles of {self.tile}"


def step(problem: FoldProblem, config: FoldConfig) -> Step:
    """A block takes a tile of the weight, on both backends. A row's first element has its bias."""
    sizes = {"elements": problem.elements, "length": problem.length}
    arguments = by_name(*problem.operands(), *problem.scalars) | sizes
    grid = divide_up(problem.elements, config.tile), config.threads
    return Step("fold", "fold_norm", *grid, {"tile": config.tile}, arguments)
