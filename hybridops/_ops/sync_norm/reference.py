"""What a SyncNormProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._ops.norm.arithmetic import through_statistics
from hybridops._ops.norm.reference import Operands, gated, output
from hybridops._ops.sync_norm.problem import SyncNormProblem


def expected(problem: SyncNormProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    operands = Operands(problem.whole(), given)
    axes = operands.channel_axes
    if (problem.direction, problem.stage) == ("forward", "reduce"):
        variance, mean = torch.var_mean(operands.input(), axes, correction=0)
        values = problem.batch * problem.spatial
        pairs = torch.stack([mean, variance * values], -1).flatten()
        return {"totals": torch.cat([pairs, pairs.new_tensor([values, 0])])}
    mean, rstd = operands.known("statistics", axes)
    if problem.direction == "forward":
        return output(operands, mean, rstd)
    gradient, normal = gated(operands, mean, rstd), operands.input().sub_(mean).mul_(rstd)
    if problem.stage == "reduce":
        sums = gradient.sum(axes), (gradient * normal).sum(axes)
        return {"grad_bias": sums[0], "grad_weight": sums[1], "totals": torch.stack(sums, -1)}
    level, tilt = (each / given["population"] for each in operands.known("totals", axes))
    grad_x = through_statistics(gradient, normal, level, tilt)
    grad_x *= rstd * operands.per_channel("weight", 1)
    return {"grad_x": grad_x, "grad_residual": gradient}
