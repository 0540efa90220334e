"""What an UnfoldProblem's kernel should write, by PyTorch's ops. These also stand in for it."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor

from hybridops._ops.unfold.problem import UnfoldProblem


def _rows(problem: UnfoldProblem, memory: Tensor) -> Tensor:
    x, rank = memory.as_strided(problem.shape, problem.strides), len(problem.windows)
    x = F.pad(x, [each[2] for each in reversed(problem.windows) for _ in range(2)])
    for dim, (size, stride, _, dilation) in enumerate(problem.windows, 2):
        x = x.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
    values = x.movedim(1, -1 if problem.channels_last else 1 + rank).flatten(1 + rank)
    return F.pad(values, (0, problem.width - values.shape[-1]))


def run(problem: UnfoldProblem, tensors: Sequence[Tensor], _: Sequence[float]) -> None:
    tensors[1].movedim(1, -1).copy_(_rows(problem, tensors[0]))


def expected(problem: UnfoldProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"result": _rows(problem, given["x"])}
