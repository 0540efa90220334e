"""The Problem of the cross-entropy of each row, and how both backends cut it."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import (
    Device,
    Operand,
    Role,
    Step,
    by_name,
    coarsely,
    divide_up,
    power_of_two_above,
)

# A thread has so many vectors in flight.
UNROLL = 4
Direction = Literal["forward", "backward", "both"]


class EntropyProblem(NamedTuple):
    """A row has its class in `places`, or -1 if it is ignored, and that class's weight in `shares`.

    Only labels that are `smoothed` need the `weight` of every class. A row's `statistics` are its
    largest logit, the logarithm of its sum of exponentials below that, and its labels' weight.
    With `both` directions in one launch, the gradient may be written over the logits.
    """

    direction: Direction
    rows: int
    classes: int
    dtype: torch.dtype
    smoothed: bool = False
    weighted: bool = False
    capped: bool = False

    @property
    def scalars(self) -> tuple[str, ...]:
        return "smoothing", "softcap"

    @property
    def vector(self) -> int:
        return 16 // self.dtype.itemsize

    def bucket(self) -> dict[str, Any]:
        return coarsely(rows=self.rows, classes=self.classes)

    def operands(self) -> dict[str, Operand | None]:
        per_row = Operand(torch.float32, self.rows)
        role: Role = "input" if self.direction == "backward" else "output"
        logits = Operand(self.dtype, self.rows * self.classes, wide=True)
        found = {
            "logits": logits,
            "places": Operand(torch.int64, self.rows),
            "shares": per_row,
            "weight": Operand(torch.float32, self.classes) if self.weighted else None,
            "statistics": Operand(torch.float32, 3 * self.rows, role),
        }
        if self.direction != "backward":
            found["losses"] = per_row._replace(role="output")
        if self.direction != "forward":
            found |= {"grad_losses": per_row, "grad_logits": logits._replace(role="output")}
        return found


class EntropyConfig(NamedTuple):
    """So many `lanes` share a row."""

    lanes: int

    @property
    def threads(self) -> int:
        return max(self.lanes, 128)

    def __str__(self) -> str:
        return f"{self.lanes} threads a row"


def configs(problem: EntropyProblem, device: Device) -> list[EntropyConfig]:
    """A row has at least as many lanes as it may have values at its two ends."""
    most = max(power_of_two_above(divide_up(problem.classes, UNROLL * problem.vector)), 16)
    # With fewer rows under way, both directions find more of a row in L2.
    fills = problem.rows > 2 * device.multiprocessors and problem.direction != "both"
    wanted = (256, 512, 1024, 128) if fills else (1024, 512, 256)
    return [EntropyConfig(each) for each in dict.fromkeys(min(most, n) for n in wanted)]


def step(problem: EntropyProblem, config: EntropyConfig) -> Step:
    arguments = by_name(*problem.operands(), *problem.scalars)
    arguments |= {"rows": problem.rows, "classes": problem.classes}
    constants = {"lanes": config.lanes, "unroll": UNROLL, "vector": problem.vector}
    constants |= {"smoothed": problem.smoothed, "capped": problem.capped}
    blocks = divide_up(problem.rows, config.threads // config.lanes)
    name = f"entropy_{problem.direction}"
    return Step("entropy", name, blocks, config.threads, constants, arguments)
