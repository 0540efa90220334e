"""Moves a batch of images between the contiguous and the channels-last layout."""

import math
from typing import Any

import torch
from torch import Tensor

from hybridops._base.tensors import (
    dense,
    empty_in_layout,
    in_layout,
    is_dense,
    is_in_layout,
    memory_format,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.layout.problem import LayoutProblem
from hybridops._runtime.replaying.replay import Node
from hybridops._runtime.torch_private import has_storage


def _transposed(x: Tensor, channels_last: bool, setting: str) -> Tensor:
    batch, channels, spatial = *x.shape[:2], math.prod(x.shape[2:])
    matrix = (channels, spatial) if channels_last else (spatial, channels)
    y = empty_in_layout(x, x.shape, channels_last)
    dispatcher.run(LayoutProblem(batch, *matrix, x.dtype), setting, (x, y))
    return y


def arranged(x: Tensor, channels_last: bool, setting: str) -> Tensor:
    """`in_layout`, for the inside of an op. From the other layout, that is one of our kernels."""
    if is_in_layout(x, channels_last) or not is_dense(x):
        return in_layout(x, channels_last)
    return _transposed(x, channels_last, setting)


def _forward(ctx: Any, x: Tensor, channels_last: bool, setting: str) -> tuple[Tensor]:
    ctx.way_back = not channels_last, setting
    return (_transposed(x, channels_last, setting),)


_layout = Node("Layout", _forward, lambda ctx, gradient: (convert(gradient, *ctx.way_back),))


def convert(x: Tensor, channels_last: bool, setting: str) -> Tensor:
    """x in this layout; its gradient comes back in the one it had. A compiler has its own way."""
    if not (torch.compiler.is_compiling() or has_storage(x)):
        return x  # a batched gradient has no layout of its own
    layout = memory_format(channels_last)
    if operators.is_traced(x) or x.is_contiguous(memory_format=layout) or dense(x) is not x:
        return x.contiguous(memory_format=layout)
    if x.numel() == 0:
        return x
    if operators.wants_gradient(x):
        return _layout(x, channels_last, setting)[0]
    return _transposed(x, channels_last, setting)
