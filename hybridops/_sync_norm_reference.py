"""What a SyncNormProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._norm_reference import Frame, gated, output
from hybridops._sync_norm_problem import SyncNormProblem


def expected(problem: SyncNormProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    frame = Frame(problem.whole(), given)
    axes = frame.channel_axes
    if (problem.direction, problem.stage) == ("forward", "reduce"):
        variance, mean = torch.var_mean(frame.input(), axes, correction=0)
        values = problem.batch * problem.spatial
        pairs = torch.stack([mean, variance * values], -1).flatten()
        return {"totals": torch.cat([pairs, pairs.new_tensor([values, 0])])}
    mean, rstd = frame.known("statistics", axes)
    if problem.direction == "forward":
        return output(frame, mean, rstd)
    gradient, normal = gated(frame, mean, rstd), frame.input().sub_(mean).mul_(rstd)
    if problem.stage == "reduce":
        sums = gradient.sum(axes), (gradient * normal).sum(axes)
        return {"grad_bias": sums[0], "grad_weight": sums[1], "totals": torch.stack(sums, -1)}
    level, tilt = (each / given["population"] for each in frame.known("totals", axes))
    grad_x = (gradient - level).sub_(normal.mul_(tilt)).mul_(rstd * frame.per_channel("weight", 1))
    return {"grad_x": grad_x, "grad_residual": gradient}
