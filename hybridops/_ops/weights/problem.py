"""The Problem of turning several convolutions' weights, and how both backends cut it."""

import itertools
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import (
    Device,
    Operand,
    Step,
    by_name,
    coarsely,
    divide_up,
    power_of_two_below,
    widest_in,
)

# A thread holds all taps of its channels, which may come to so many values.
_HELD = 80


def channels_in_a_thread(channels: int, taps: int) -> int:
    return widest_in(channels, min(power_of_two_below(_HELD // taps), 8))


class WeightsProblem(NamedTuple):
    """Each weight has so many `filters` by `channels` by `taps`, and gets the `result`'s dtype.

    Forward makes contiguous weights channels-last, and backward does the opposite.
    """

    direction: Literal["forward", "backward"]
    filters: tuple[int, ...]
    channels: tuple[int, ...]
    taps: int
    dtype: torch.dtype
    result: torch.dtype

    @property
    def elements(self) -> list[int]:
        return [a * b * self.taps for a, b in zip(self.filters, self.channels, strict=True)]

    @property
    def vector(self) -> int:
        return min(channels_in_a_thread(each, self.taps) for each in self.channels)

    def bucket(self) -> dict[str, Any]:
        return coarsely(filters=sum(self.elements)) | {"channels": self.vector}

    def operands(self) -> dict[str, Operand | None]:
        counts = [*enumerate(self.elements)]
        return {
            **{f"sources_{i}": Operand(self.dtype, n, wide=True) for i, n in counts},
            **{f"results_{i}": Operand(self.result, n, "output", True) for i, n in counts},
        }


class WeightsConfig(NamedTuple):
    threads: int

    def __str__(self) -> str:
        return f"{self.threads} threads"


def configs(problem: WeightsProblem, device: Device) -> list[WeightsConfig]:
    """There is nothing to tune."""
    return [WeightsConfig(128)]


def step(problem: WeightsProblem, config: WeightsConfig) -> Step:
    """A group is what one thread takes. The blocks take the weights one after the other."""
    groups = [each // (problem.taps * problem.vector) for each in problem.elements]
    *starts, blocks = 0, *itertools.accumulate(divide_up(each, config.threads) for each in groups)
    lists = {"starts": starts, "groups": groups, "channels": problem.channels}
    arguments = by_name(*problem.operands())
    arguments |= {f"{name}_{i}": n for name, each in lists.items() for i, n in enumerate(each)}
    constants = {"count": len(groups), "taps": problem.taps, "vector": problem.vector}
    constants["to_last"] = problem.direction == "forward"
    return Step("weights", "weights_turn", blocks, config.threads, constants, arguments)
