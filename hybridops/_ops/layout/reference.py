"""What a LayoutProblem's kernels should write."""

from collections.abc import Mapping

from torch import Tensor

from hybridops._ops.layout.problem import LayoutProblem


def expected(problem: LayoutProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"y": given["x"].view(problem.batch, problem.rows, problem.columns).mT}
