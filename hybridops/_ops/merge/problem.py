"""The Problem of merging the moments that the ranks of a SyncBatchNorm have sent each other.

A rank's message is a pair for each channel, its mean and its sum of squared distances from that,
and then a pair with the number of values in a channel, and 0.
"""

from typing import Any, NamedTuple

import torch

from hybridops._base.plan import Device, Operand, Role, Step, by_name, divide_up


class MergeProblem(NamedTuple):
    """`dtype` is that of the running statistics, if there are any."""

    ranks: int
    channels: int
    dtype: torch.dtype | None

    @property
    def scalars(self) -> tuple[str, ...]:
        return "eps", "momentum"

    def bucket(self) -> dict[str, Any]:
        return {"channels": 0}

    def operands(self) -> dict[str, Operand | None]:
        def running(role: Role) -> Operand | None:
            return None if self.dtype is None else Operand(self.dtype, self.channels, role)

        return {
            "messages": Operand(torch.float32, self.ranks * 2 * (self.channels + 1)),
            "running_mean": running("input"),
            "running_var": running("input"),
            "next_mean": running("output"),
            "next_var": running("output"),
            "statistics": Operand(torch.float32, 2 * self.channels, "output"),
            "count": Operand(torch.float32, 1, "output"),
        }


class MergeConfig(NamedTuple):
    threads: int = 64

    def __str__(self) -> str:
        return f"{self.threads} channels a block"


def configs(problem: MergeProblem, device: Device) -> list[MergeConfig]:
    return [MergeConfig()]


def step(problem: MergeProblem, config: MergeConfig) -> Step:
    sizes: dict[str, str | int] = {"ranks": problem.ranks, "channels": problem.channels}
    arguments = by_name(*problem.operands(), *problem.scalars) | sizes
    blocks = divide_up(problem.channels, config.threads)
    return Step("merge", "merge_ranks", blocks, config.threads, {}, arguments)
