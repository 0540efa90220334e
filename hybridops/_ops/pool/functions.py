"""`batch_norm_max_pool2d` and `batch_norm_pool_group_norm`: their checks and their composition."""

import operator
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import Activation, name_of
from hybridops._base.tensors import (
    as_number,
    check_input,
    check_per_channel,
    in_layout,
    is_dense,
    is_integer,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.common import strides
from hybridops._ops.norm.batch_norm import checked, stock_batch_norm
from hybridops._ops.norm.group_norm import autocast_parameters, check_groups, stock_group_norm
from hybridops._ops.norm.op import Arguments
from hybridops._ops.pool.op import GroupNormArguments, run_pool
from hybridops._ops.pool.problem import pooled_length
from hybridops._runtime.replaying.replay import replayed

Size = int | Sequence[int]

# Kernels count rows, columns and taps in 32 bits.
_MAX_SIDE = 2**30
MAX_WINDOW_SIDE = 2**15


def _pair(name: str, value: Size, least: int) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, 2) or not all(is_integer(each) for each in values):
        raise TypeError(f"{name} must be an integer or a pair of integers, not {value!r}")
    if min(values) < least or max(values) > MAX_WINDOW_SIDE:
        raise RuntimeError(f"{name} is {value}, but must be from {least} to {MAX_WINDOW_SIDE}")
    return operator.index(values[0]), operator.index(values[-1])


def _window(x: Tensor, kernel_size: Size, stride: Size | None, padding: Size) -> tuple[int, ...]:
    size = _pair("kernel_size", kernel_size, 1)
    step = size if stride is None or stride == () or stride == [] else _pair("stride", stride, 1)
    margin = _pair("padding", padding, 0)
    for axis in (0, 1):
        if 2 * margin[axis] > size[axis]:
            raise RuntimeError(
                f"padding is {padding}, but must be at most half of kernel_size, {size}"
            )
        if not 1 <= x.shape[2 + axis] <= _MAX_SIDE:
            raise RuntimeError(
                f"x has shape {tuple(x.shape)}; a side must be from 1 to {_MAX_SIDE}"
            )
        if x.shape[2 + axis] + 2 * margin[axis] < size[axis]:
            raise RuntimeError(
                f"Output size is too small: kernel_size {size} does not fit x of shape "
                f"{tuple(x.shape)} with padding {margin}"
            )
    return *size, *step, *margin


@replayed
def norm_and_pool(
    x: Tensor,
    *arguments: *Arguments,
    activation: Activation,
    pooling: tuple[Size, Size | None, Size],
    group_norm: GroupNormArguments | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """Both ops. `shift` is the bias of a convolution that left it out of x."""
    check_input(x)
    if x.dim() != 4:
        raise ValueError(f"x must be (N, C, H, W), but has shape {tuple(x.shape)}")
    arguments = checked(x, arguments)
    activation = name_of(activation)
    window = _window(x, *pooling)
    groups, gn_weight, gn_bias, gn_eps = group_norm or (0, None, None, 0.0)
    if group_norm is not None:
        plane = pooled_length(x.shape[2], *window[0::2]), pooled_length(x.shape[3], *window[1::2])
        groups = check_groups(groups, (*x.shape[:2], *plane))
        gn_weight, gn_bias = autocast_parameters(x, gn_weight, gn_bias)
        check_per_channel(x, gn_weight=gn_weight, gn_bias=gn_bias)
        gn_eps = as_number("gn_eps", gn_eps)
    setting = dispatcher.kernel_setting(x)
    if groups:
        x = strides.for_group_norm(x)
    elif not is_dense(x):
        keeps_order = strides.batch_norm_keeps_order(x, *arguments)
        x = strides.as_suggested(x.clone() if keeps_order else x)

    parameters = *arguments[2:4], shift, gn_weight, gn_bias
    sizes = window[:2], window[2:4], window[4:]
    if x.numel() == 0:
        return operators.empty_result(F.max_pool2d(x, *sizes), *parameters)
    if setting is not None:
        ending = groups, gn_weight, gn_bias, gn_eps
        return run_pool(x, arguments, shift, activation, window, ending, setting)
    y = x if shift is None else x + shift.to(x.dtype)[:, None, None]
    y = F.max_pool2d(stock_batch_norm(y, arguments, None, activation), *sizes)
    y = stock_group_norm(y, groups, gn_weight, gn_bias, gn_eps) if groups else y
    return in_layout(y, not x.is_contiguous())


def batch_norm_max_pool2d(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
) -> Tensor:
    """Computes `max_pool2d(activation(batch_norm(x)))`, and writes nothing of x's size."""
    arguments = x, running_mean, running_var, weight, bias, training, momentum, eps
    return norm_and_pool(*arguments, activation=activation, pooling=(kernel_size, stride, padding))


def batch_norm_pool_group_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    num_groups: int,
    gn_weight: Tensor | None = None,
    gn_bias: Tensor | None = None,
    gn_eps: float = 1e-5,
    activation: Activation = "tanh",
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
) -> Tensor:
    """Computes `group_norm(max_pool2d(activation(batch_norm(x))))`."""
    return norm_and_pool(
        *(x, running_mean, running_var, weight, bias, training, momentum, eps),
        activation=activation,
        pooling=(kernel_size, stride, padding),
        group_norm=(num_groups, gn_weight, gn_bias, gn_eps),
    )
