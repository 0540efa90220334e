"""BatchNorm over the batches of several ranks."""

from hybridops._base.family import Family
from hybridops._ops.sync_norm.problem import SyncNormProblem
from hybridops._ops.sync_norm.reference import expected


def _backward(problem: SyncNormProblem) -> list[SyncNormProblem]:
    if problem.stage == "reduce":
        return []
    whole = problem.whole().backward()
    applying = problem._replace(direction="backward", residual=whole.residual, slope=whole.slope)
    return [applying._replace(stage="reduce", residual=False), applying]


FAMILY = Family("sync_norm", SyncNormProblem, expected, backward=_backward)
