"""The folding of a BatchNorm, in plain PyTorch."""

from torch import Tensor

from hybridops._ops.fold.problem import NORM, FoldProblem


def expected(problem: FoldProblem, given: dict[str, Tensor], eps: float) -> dict[str, Tensor]:
    mean, variance, gain, offset = (given[name].float() for name in NORM)
    factor = gain * (variance + eps).rsqrt()
    return {
        "folded": given["weight"].view(problem.channels, -1) * factor[:, None],
        "bias": offset - mean * factor + given.get("term", 0),
    }
