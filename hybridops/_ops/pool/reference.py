"""What a PoolProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate, is_monotonic
from hybridops._ops.pool.problem import PoolProblem

_AXES = 0, 2, 3


def _images(problem: PoolProblem, flat: Tensor, size: tuple[int, int]) -> Tensor:
    if problem.channels_last:
        return flat.view(problem.batch, *size, problem.channels).movedim(3, 1)
    return flat.view(problem.batch, problem.channels, *size)


def _as_stored(problem: PoolProblem, images: Tensor) -> Tensor:
    return images.movedim(1, 3) if problem.channels_last else images


def _corners(problem: PoolProblem, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column at which each window starts."""
    window, (rows, columns) = problem.window, problem.pooled
    top = torch.arange(rows, device=device)[:, None] * window.stride_y - window.padding_y
    return top, torch.arange(columns, device=device) * window.stride_x - window.padding_x


def _forward(
    problem: PoolProblem, given: Mapping[str, Tensor], eps: float, momentum: float
) -> dict[str, Tensor]:
    def per_channel(name: str) -> Tensor:
        return given[name].float()[:, None, None] if name in given else x.new_zeros(()).float()

    x, window = _images(problem, given["x"], (problem.height, problem.width)), problem.window
    given["weight"][1::2].neg_()
    if not is_monotonic(problem.activation):
        # One rounding could decide between close values, or between the two sides of the dip.
        x.clamp_(-3, 3).mul_(8).round_().div_(8)
        given["bias"].add_(10)
    found = {}
    if problem.frozen:
        mean = per_channel("running_mean") - per_channel("shift")
        variance = per_channel("running_var")
    else:
        variance, mean = torch.var_mean(x.float(), _AXES, correction=0, keepdim=True)
        values = problem.elements // problem.channels
        unbiased = variance * (values / max(values - 1, 1))
        found["next_mean"] = per_channel("running_mean").lerp(mean + per_channel("shift"), momentum)
        found["next_var"] = per_channel("running_var").lerp(unbiased, momentum)
    rstd, sign = (variance + eps).rsqrt(), per_channel("weight").sign()
    keys = (x * sign.to(x.dtype)).contiguous()
    winners, places = F.max_pool2d(keys, window[:2], window[2:4], window[4:], return_indices=True)
    del keys
    winners, (top, left) = winners * sign, _corners(problem, x.device)
    taps = (places // problem.width - top) * window.width + places % problem.width - left
    value = (winners - mean) * (rstd * per_channel("weight")) + per_channel("bias")
    pooled = {"winners": winners, "taps": taps, "y": activate(value, problem.activation)}
    found["statistics"] = torch.stack([mean, rstd], -1)
    return found | {name: _as_stored(problem, each) for name, each in pooled.items()}


def _backward(problem: PoolProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    window, size = problem.window, (problem.height, problem.width)
    x, stored = _images(problem, given["x"], size), given["taps"]
    taps = _images(
        problem, stored.copy_(stored.int() % (window.height * window.width)), problem.pooled
    )
    top, left = _corners(problem, x.device)
    row, column = top + taps.int() // window.width, left + taps.int() % window.width
    inside = (row >= 0) & (row < problem.height) & (column >= 0) & (column < problem.width)
    places = row.mul_(problem.width).add_(column).mul_(inside).flatten(2)
    direct = (_images(problem, given["direct"], problem.pooled).float() * inside).flatten(2)
    gradient = direct.new_zeros(x.shape)
    gradient.flatten(2).scatter_add_(2, places, direct)
    if not problem.frozen:
        mean, rstd = given["statistics"].view(-1, 1, 1, 2).unbind(3)
        factor = given["weight"][:, None, None] * rstd / (problem.elements // problem.channels)
        gradient -= given["grad_bias"][:, None, None] * factor
        gradient -= (x - mean).mul_(given["grad_weight"][:, None, None] * factor * rstd)
    return {"grad_x": _as_stored(problem, gradient)}


def expected(
    problem: PoolProblem, given: Mapping[str, Tensor], **scalars: float
) -> dict[str, Tensor]:
    if problem.direction == "forward":
        return _forward(problem, given, **scalars)
    # Sums of this size give the statistics' share as much weight as the winners' own.
    for name in ("grad_weight", "grad_bias"):
        given[name].mul_(problem.elements // problem.channels)
    return _backward(problem, given)
