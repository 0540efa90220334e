"""What a GemmProblem's algorithms should write, by PyTorch's ops."""

from collections.abc import Mapping

from torch import Tensor

from hybridops._base.activations import activate
from hybridops._ops.gemm.problem import GemmProblem

# Either side may round its factors to TF32.
TOLERANCE = 1e-2


def expected(problem: GemmProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def matrices(name: str, rows: int, columns: int, transposed: bool = False) -> Tensor:
        flat = given[name].float()
        return flat.view(-1, columns, rows).mT if transposed else flat.view(-1, rows, columns)

    # A product of about the size of the other terms hides none of them.
    given["left"].mul_(max(problem.depth**-0.5, 2**-8))
    left = matrices("left", problem.rows, problem.depth, problem.left_transposed)
    result = left @ matrices("right", problem.depth, problem.columns, problem.right_transposed)
    if problem.addend:
        result += matrices("addend", problem.rows, problem.columns)
    if problem.bias:
        result += given["bias"]
    return {"result": activate(result, problem.activation)}
