"""`depthwise_conv2d`: its checks."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hybridops._base.activations import Activation, name_of
from hybridops._base.tensors import (
    autocast,
    autocast_parameter,
    check_input,
    check_parameter,
    check_per_channel,
    in_layout,
    is_dense,
    is_integer,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.common import strides
from hybridops._ops.depthwise2d import op
from hybridops._ops.scale_shift.function import scale_shift
from hybridops._runtime.replaying.replay import replayed

Size = int | Sequence[int]
# Kernels count along a side, the padding included, in 32 bits. Backward has a sum for each tap.
_MAX_SIDE, _MAX_TAPS = 2**29, 2**14


def _integers(name: str, given: Any, counts: tuple[int, ...], least: int) -> list[int]:
    """A single one stands for both axes."""
    values = given if isinstance(given, tuple | list) else [given]
    if len(values) not in (1, *counts) or not all([is_integer(e) for e in values]):  # noqa: C419
        lengths = " or ".join(map(str, counts))
        raise TypeError(f"{name} must be one integer, or {lengths} of them, not {given!r}")
    if min(values) < least or max(values) > _MAX_SIDE:
        raise RuntimeError(f"{name} is {given}, but must be from {least} to {_MAX_SIDE}")
    return [operator.index(each) for each in values] * (2 if len(values) == 1 else 1)


def _margins(padding: str | Size, reaches: Sequence[int], stride: list[int]) -> list[Sequence[int]]:
    """The zeros before and after: down, and then across."""
    if not isinstance(padding, str):
        zeros = _integers("padding", padding, (2, 4), least=0)
        return [zeros[2:], zeros[:2]] if len(zeros) == 4 else [[each] * 2 for each in zeros]
    if padding not in ("same", "valid"):
        raise ValueError(f"padding is {padding!r}; the valid values are same, valid, or integers")
    if padding == "valid":
        return [(0, 0), (0, 0)]
    if max(stride) > 1:
        raise RuntimeError("padding='same' is not supported for strided convolutions")
    return [(each // 2, each - each // 2) for each in reaches]


def _geometry(
    x: Tensor, taps: Sequence[int], stride: Size, padding: str | Size, dilation: Size
) -> list[int]:
    steps, gaps = _integers("stride", stride, (2,), 1), _integers("dilation", dilation, (2,), 1)
    reaches = [gaps[axis] * (taps[axis] - 1) for axis in range(2)]
    found: list[int] = []
    for axis, margins in enumerate(_margins(padding, reaches, steps)):
        padded, side = x.shape[2 + axis] + sum(margins), ("height", "width")[axis]
        if padded > _MAX_SIDE:
            raise RuntimeError(f"x's {side} with its padding is {padded}; the limit is {_MAX_SIDE}")
        if padded <= reaches[axis]:
            raise RuntimeError(
                f"Kernel size can't be greater than actual input size: weight spans a {side} of "
                f"{reaches[axis] + 1}, and x with its padding has {padded}"
            )
        found += [steps[axis], gaps[axis] if taps[axis] > 1 else 1, *margins]
    return found


def _check_weight(weight: Tensor, x: Tensor) -> None:
    check_parameter("weight", weight, x)
    channels = x.shape[1]
    # In torch 2.11, Dynamo finds no symbolic size in a tuple.
    has_rank = weight.dim() == 3 or (weight.dim() == 4 and weight.shape[1] == 1)
    if not has_rank or weight.shape[0] != channels or weight.numel() == 0:
        raise RuntimeError(
            f"weight must be ({channels}, 1, H, W) or ({channels}, H, W), for the channels of x, "
            f"but has shape {tuple(weight.shape)}"
        )
    if (taps := weight.shape[-2] * weight.shape[-1]) > _MAX_TAPS:
        raise RuntimeError(f"weight has {taps} taps for each channel; the limit is {_MAX_TAPS}")


@replayed
def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Size = 1,
    padding: str | Size = 0,
    dilation: Size = 1,
    input_bias: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """Computes `activation(conv2d(x + input_bias[:, None, None], weight, bias, groups=C))`.

    x is (N, C, H, W) or (C, H, W). `padding` is an integer, a pair, (left, right, top, bottom),
    "same" or "valid"; its zeros come after `input_bias`. The result keeps x's memory order.
    """
    check_input(x)
    if x.dim() == 3:
        options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        options |= {"input_bias": input_bias, "activation": activation}
        return depthwise_conv2d(x[None], weight, bias, **options)[0]
    if x.dim() != 4 or 0 in x.shape[1:]:
        raise RuntimeError(
            f"x must be (N, C, H, W) with C, H and W of at least 1, but has shape {tuple(x.shape)}"
        )
    x, weight = autocast(x), autocast_parameter(weight)
    bias, input_bias = autocast_parameter(bias), autocast_parameter(input_bias)
    _check_weight(weight, x)
    check_per_channel(x, bias=bias, input_bias=input_bias)
    activation = name_of(activation)
    geometry = _geometry(x, weight.shape[-2:], stride, padding, dilation)
    setting, x = dispatcher.kernel_setting(x), x if is_dense(x) else strides.as_suggested(x)
    tensors = x, weight, bias, input_bias
    if setting is None or x.numel() == 0:
        return in_layout(op.compose(*tensors, geometry, activation), not x.is_contiguous())
    differentiable = operators.wants_gradient(*tensors)
    # A traced program may yet be differentiated.
    if activation is None or not (differentiable or operators.is_traced(*tensors)):
        return op.on_kernels(differentiable, *tensors, geometry, activation, setting)
    y = op.on_kernels(differentiable, *tensors, geometry, None, setting)
    return scale_shift(y, activation=activation)
