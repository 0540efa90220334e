"""`group_norm`: its checks and its PyTorch composition."""

import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    as_number,
    check_input,
    check_per_channel,
    conform_residual,
    dense,
    in_layout,
    is_integer,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.common import strides
from hybridops._ops.norm import factors
from hybridops._ops.norm import op as norm
from hybridops._ops.norm.arithmetic import scaled_and_shifted
from hybridops._runtime.replaying.replay import replayed


def check_groups(num_groups: int, shape: Sequence[int]) -> int:
    channels = shape[1]
    if not is_integer(num_groups):
        raise TypeError(f"num_groups must be an integer, not {type(num_groups).__name__}")
    if num_groups < 1 or channels % num_groups:
        raise RuntimeError(
            f"num_groups is {num_groups}, but must be a positive divisor of the {channels} channels"
        )
    if math.prod(shape) == num_groups:
        raise ValueError(f"Expected more than 1 value per group, got input size {tuple(shape)}")
    return operator.index(num_groups)


def autocast_parameters(x: Tensor, *parameters: Tensor | None) -> Sequence[Tensor | None]:
    """Autocast lets torch's GroupNorm take parameters of any 16-bit type."""

    def cast(each: Tensor | None) -> Tensor | None:
        narrow = isinstance(each, Tensor) and each.dtype in (torch.float16, torch.bfloat16)
        return each.float() if each is not None and narrow and each.dtype != x.dtype else each

    return (
        [*map(cast, parameters)] if x.is_cuda and torch.is_autocast_enabled("cuda") else parameters
    )


def stock_group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Stock `group_norm`, brought back to the dtype and the memory format of x."""
    wide = x
    # On a GPU it wants one dtype for all three.
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        wide, weight, bias = x.float(), *(None if p is None else p.float() for p in (weight, bias))
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # its backward fails on a bias alone
    # Its channels-last kernel for the CPU is inaccurate at large means.
    y = F.group_norm(wide.contiguous(), num_groups, weight, bias, eps).to(x.dtype)
    return in_layout(y, not dense(x).is_contiguous())


@replayed
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """Computes `activation(group_norm(x + input_bias) * scale + shift + residual)`.

    x is (N, C) or (N, C, *), and each of `input_bias`, `scale` and `shift` is (C, 1, ...) or
    (N, C, 1, ...). The positional arguments are those of `torch.nn.functional.group_norm`. The
    result has the dtype and the memory format of x, also under autocast.
    """
    check_input(x)
    if x.dim() < 2:
        raise RuntimeError(f"x must be (N, C) or (N, C, *), but has shape {tuple(x.shape)}")
    num_groups = check_groups(num_groups, x.shape)
    weight, bias = autocast_parameters(x, weight, bias)
    check_per_channel(x, weight=weight, bias=bias)
    eps = as_number("eps", eps)
    activation = name_of(activation)
    given = factors.checked(x, input_bias, scale, shift)
    residual = conform_residual(residual, x)
    setting = dispatcher.kernel_setting(x)
    if x.numel() == 0:
        F.group_norm(x.detach(), num_groups)  # which shapes it refuses depends on torch's version
        return operators.empty_result(x, weight, bias, residual, *given)
    x = strides.for_group_norm(x)
    if setting is None:
        y = stock_group_norm(factors.biased(x, given), num_groups, weight, bias, eps)
        y = scaled_and_shifted(y, given.scale, given.shift, residual)
        return activate(y, activation).to(x.dtype)
    arguments = None, None, weight, bias, True, 0.0, eps
    return norm.normalize(x, arguments, num_groups, residual, activation, setting, given)
