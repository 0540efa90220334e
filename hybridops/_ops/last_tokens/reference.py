"""The last tokens of each sequence, in plain PyTorch."""

import torch
from torch import Tensor

from hybridops._ops.last_tokens.problem import LastTokensProblem


def compose(x: Tensor, bounds: Tensor, kept: int) -> Tensor:
    """The result is (sequences, kept, channels). A short sequence is preceded by zeros."""
    tokens = bounds[1:, None].long() + torch.arange(-kept, 0, device=x.device)
    if len(x) == 0:
        return x.new_zeros(*tokens.shape, x.shape[1])
    inside = (tokens >= bounds[:-1, None]) & (tokens >= 0) & (tokens < len(x))
    return x[tokens.where(inside, 0)].where(inside[..., None], 0)


def expected(problem: LastTokensProblem, given: dict[str, Tensor]) -> dict[str, Tensor]:
    shape = problem.tokens, problem.channels
    strides = problem.token_stride, problem.channel_stride
    bounds = given["bounds"]
    bounds.copy_((bounds % (problem.tokens + 1)).sort().values)
    return {"y": compose(given["x"].as_strided(shape, strides), bounds, problem.kept)}
