"""What an UpsampleProblem's kernels should write."""

from collections.abc import Mapping

from torch import Tensor

from hybridops._ops.upsample.problem import UpsampleProblem


def expected(problem: UpsampleProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    (_, planes, height, width, inner, (deeper, higher, wider), _) = problem
    large = planes, deeper, height, higher, width, wider, inner
    if problem.direction == "forward":
        return {"y": given["x"].view(planes, 1, height, 1, width, 1, inner).expand(large)}
    return {"grad_x": given["grad_y"].view(large).sum((1, 3, 5))}
