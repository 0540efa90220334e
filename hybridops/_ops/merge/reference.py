"""What a MergeProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._ops.merge.problem import MergeProblem


def expected(
    problem: MergeProblem, given: Mapping[str, Tensor], eps: float, momentum: float
) -> dict[str, Tensor]:
    messages = given["messages"].view(problem.ranks, -1, 2)
    counts, (means, squares) = messages[:, -1:, 0], messages[:, :-1].unbind(2)
    count = counts.sum(0)
    divisor = torch.where(count > 0, count, 1)
    mean = (means * (counts / divisor)).sum(0)
    spread = (squares + counts * (means - mean).square()).sum(0)
    statistics = torch.stack([mean, (spread / divisor + eps).rsqrt()], 1)
    found = {"statistics": statistics, "count": count}
    if problem.dtype:
        for name, fresh in (("mean", mean), ("var", spread / (count - 1))):
            old = given[f"running_{name}"].to(fresh.dtype)
            found[f"next_{name}"] = torch.where(count >= 2, old.lerp(fresh, momentum), old)
    return found
