"""The strides that PyTorch gives a result, if its input is neither contiguous nor channels-last.

Code that goes on to take a `view` relies on them. Such an input must be copied anyway, so it is
copied into the layout of the result wherever the kernels have that layout.
"""

from typing import Any

import torch
from torch import Tensor

from hybridops._base.tensors import is_dense
from hybridops._runtime.torch_private import has_native_batch_norm, suggest_memory_format


def as_suggested(x: Tensor) -> Tensor:
    """Channels-last if x has four or five dimensions in that order, and else contiguous."""
    return x.contiguous(memory_format=suggest_memory_format(x))


def for_convolution(x: Tensor) -> Tensor:
    return x if is_dense(x) else x.contiguous()


def group_norm_keeps_layout(x: Tensor) -> bool:
    """Whether PyTorch's GroupNorm has a channels-last form on the device of x."""
    return not x.is_cuda


def for_group_norm(x: Tensor) -> Tensor:
    if is_dense(x):
        return x
    return as_suggested(x) if group_norm_keeps_layout(x) else x.contiguous()


def batch_norm_keeps_order(x: Tensor, *arguments: Any) -> bool:
    """PyTorch's own GPU kernels keep any order of the axes. cuDNN and the CPU's do not.

    The arguments are those of `batch_norm`.
    """
    if not x.is_cuda:
        return False
    weight, bias = arguments[2:4]
    if torch.compiler.is_compiling():
        return weight is None or bias is None or x.dim() < 3 or x.dtype == torch.bfloat16
    return has_native_batch_norm(x, *arguments)


def in_order_of(x: Tensor, y: Tensor) -> Tensor:
    """y, with the strides that an elementwise op would give it for the input x."""
    if is_dense(x):
        return y
    result = torch.empty_like(x, dtype=y.dtype)
    axes = zip(y.shape, y.stride(), result.stride(), strict=True)
    return y if all(size == 1 or has == due for size, has, due in axes) else result.copy_(y)
