"""The Problem of SyncBatchNorm: BatchNorm's split form, cut in two where the ranks must talk."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Step, Workspace, by_name
from hybridops._ops.norm import schedule
from hybridops._ops.norm.problem import NormProblem, Slope
from hybridops._ops.norm.schedule import NormConfig

Stage = Literal["reduce", "apply"]

_WRITTEN_LAST = "y", "grad_x", "grad_residual"


class SyncNormProblem(NamedTuple):
    """Reducing writes this rank's `totals`: forward its message, and backward its two sums.

    Applying reads those of all ranks: forward as `statistics`, and backward as `totals`, over a
    `population` of so many values.
    """

    direction: Literal["forward", "backward"]
    stage: Stage
    batch: int
    channels: int
    spatial: int
    channels_last: bool
    dtype: torch.dtype
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    activation: str | None = None
    residual: bool = False
    slope: Slope = "input"

    def whole(self) -> NormProblem:
        fields = {name: value for name, value in self._asdict().items() if name != "stage"}
        return NormProblem(**fields, groups=0, frozen=False, running=None)

    def bucket(self) -> dict[str, Any]:
        return self.whole().bucket()

    def operands(self) -> dict[str, Operand | None]:
        found, pairs = self.whole().operands(), 2 * self.channels
        if self.stage == "reduce":
            found |= {name: None for name in _WRITTEN_LAST if name in found}
            if self.direction == "forward":
                found, pairs = {"x": found["x"]}, pairs + 2
            return found | {"totals": Operand(torch.float32, pairs, "output")}
        if self.direction == "forward":
            return found | {"statistics": Operand(torch.float32, pairs)}
        shared = {"totals": Operand(torch.float32, pairs), "population": Operand(torch.float32, 1)}
        return found | {"grad_weight": None, "grad_bias": None} | shared


def own_steps(problem: SyncNormProblem, whole: Iterable[Step]) -> list[Step]:
    """This stage's share of the split form's steps."""
    reduce, finish, apply, *rest = whole
    if problem.stage == "reduce":
        return [reduce, finish._replace(arguments=finish.arguments | by_name("totals"))]
    return [apply._replace(arguments=apply.arguments | by_name("population")), *rest]


def workspaces(problem: SyncNormProblem, config: NormConfig) -> dict[str, Workspace]:
    if problem.stage == "apply":
        return {}
    return {"partials": schedule.workspaces(problem.whole(), config)["partials"]}
