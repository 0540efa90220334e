"""Moves a batch of images between the contiguous and the channels-last layout."""

from typing import Any

import torch
from torch import Tensor

from hybridops import _dispatch, _operator
from hybridops._layout_problem import LayoutProblem
from hybridops._tensors import dense, memory_format


def _transposed(x: Tensor, channels_last: bool, setting: str) -> Tensor:
    batch, channels, height, width = x.shape
    matrix = (channels, height * width) if channels_last else (height * width, channels)
    y = torch.empty_like(x, memory_format=memory_format(channels_last))
    _dispatch.run(LayoutProblem(batch, *matrix, x.dtype), setting, (x, y))
    return y


class HybridopsLayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, channels_last: bool, setting: str) -> Tensor:
        ctx.way_back = not channels_last, setting
        return _transposed(x, channels_last, setting)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return convert(gradient, *ctx.way_back), None, None


def convert(x: Tensor, channels_last: bool, setting: str) -> Tensor:
    """x in this layout; its gradient comes back in the one it had. A compiler has its own way."""
    layout = memory_format(channels_last)
    if _operator.is_traced(x) or x.is_contiguous(memory_format=layout) or dense(x) is not x:
        return x.contiguous(memory_format=layout)
    if x.numel() == 0:
        return x
    if _operator.wants_gradient(x):
        converted: Tensor = HybridopsLayout.apply(x, channels_last, setting)
        return converted
    return _transposed(x, channels_last, setting)
