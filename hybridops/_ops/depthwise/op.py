"""`depthwise_conv1d`: its checks, its PyTorch composition, and its gradients."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    autocast,
    autocast_parameter,
    check_input,
    check_parameter,
    check_per_channel,
    contiguous,
    dense,
    dtype_of,
    in_layout,
    is_integer,
    new_like,
)
from hybridops._dispatch import dispatcher, flops, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.causal import op as causal
from hybridops._ops.common import strides
from hybridops._ops.depthwise.problem import DepthwiseProblem
from hybridops._ops.layout.op import arranged
from hybridops._runtime.replaying.replay import replayed

# Kernels count positions, the padding's included, in 32 bits.
_MAX_LENGTH = 2**29
# Up to this width, a causal convolution of a channels-last x has faster kernels of its own.
_MAX_WALKED = 4


def _problem(
    direction: Literal["forward", "backward"],
    x: Tensor,
    parameters: tuple[Tensor, Tensor | None, Tensor | None],
    geometry: Sequence[int],
    activation: str | None,
) -> DepthwiseProblem:
    (batch, channels, length), (weight, bias, input_bias) = x.shape, parameters
    dilation, left, right = geometry
    sizes = batch, channels, length, not x.is_contiguous(), weight.shape[-1], dilation, left, right
    dtypes = x.dtype, weight.dtype, dtype_of(bias), dtype_of(input_bias)
    return DepthwiseProblem(direction, *sizes, *dtypes, activation)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    geometry: Sequence[int],
    activation: str | None,
    setting: str,
) -> Results:
    x, parameters = dense(x), (weight, bias, input_bias)
    problem = _problem("forward", x, parameters, geometry, activation)
    batch, channels, length = problem.batch, problem.channels, problem.output_length
    strides = (1, channels) if problem.channels_last else (length, 1)
    y = x.new_empty_strided((batch, channels, length), (channels * length, *strides))
    dispatcher.run(problem, setting, (x, *map(contiguous, parameters), y))
    return (y,)


def _backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    geometry: Sequence[int],
    activation: str | None,
    setting: str,
) -> Results:
    x, parameters = dense(x), (weight, bias, input_bias)
    problem = _problem("backward", x, parameters, geometry, activation)
    gradients = torch.empty_like(x), *map(new_like, parameters)
    grad_y = arranged(grad_y, problem.channels_last, setting)
    dispatcher.run(problem, setting, (x, *map(contiguous, parameters), grad_y, *gradients))
    return gradients


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    geometry: Sequence[int],
    activation: str | None,
) -> Tensor:
    dilation, left, right = geometry
    y = x if input_bias is None else x + input_bias.to(x.dtype)[:, None]
    y = y if left == right else F.pad(y, (left, right))
    weight = weight.to(x.dtype).reshape(x.shape[1], 1, -1)
    bias = None if bias is None else bias.to(x.dtype)
    y = F.conv1d(y, weight, bias, 1, left if left == right else 0, dilation, x.shape[1])
    return in_layout(activate(y, activation), not dense(x).is_contiguous())


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    if operators.composes_backward():

        def whole(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor) -> Tensor:
            return reference(x.float(), weight, bias, input_bias, *ctx.options[:2]).to(x.dtype)

        return operators.differentiate(whole, ctx.saved_tensors, grad_y)
    return depthwise.backward(grad_y, *ctx.saved_tensors, *ctx.options)


def _flops(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * weight.shape[-1]


def _backward_flops(grad_y: Tensor, x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    return flops.of_depthwise_backward(grad_y, x, weight, input_bias=rest[1])


depthwise = operators.Operator("depthwise", (_forward, 1), (_backward, 4), _save, _gradients)
depthwise.count_flops(_flops, _backward_flops)


def single(value: Any) -> Any:
    """A `Conv1d` holds each of its sizes as a tuple of one."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


def _geometry(length: int, width: int, padding: str | int, dilation: int) -> list[int]:
    """The dilation, and the zeros on the left and on the right."""
    padding, dilation = single(padding), single(dilation)
    if not is_integer(dilation):
        raise TypeError(f"dilation must be an integer, not {type(dilation).__name__}")
    if dilation < 1:
        raise RuntimeError(f"dilation is {dilation}, but must be at least 1")
    dilation = operator.index(dilation) if width > 1 else 1
    reach = dilation * (width - 1)
    if isinstance(padding, str):
        modes = {"same": (reach // 2, reach - reach // 2), "valid": (0, 0), "causal": (reach, 0)}
        if padding not in modes:
            raise ValueError(
                f"padding is {padding!r}; the valid values are {', '.join(modes)}, or an integer"
            )
        left, right = modes[padding]
    elif not is_integer(padding):
        raise TypeError(f"padding must be a string or an integer, not {type(padding).__name__}")
    elif (left := (right := operator.index(padding))) < 0:
        raise RuntimeError(f"padding is {padding}, but must not be negative")
    padded = length + left + right
    if padded > _MAX_LENGTH:
        raise RuntimeError(f"x's length with its padding is {padded}; the limit is {_MAX_LENGTH}")
    if padded <= reach:
        raise RuntimeError(
            f"Kernel size can't be greater than actual input size: weight spans {reach + 1} "
            f"positions, and x with its padding has {padded}"
        )
    return [dilation, left, right]


@replayed
def depthwise_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str | int = "same",
    dilation: int = 1,
    input_bias: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """Computes `activation(conv1d(x + input_bias[:, None], weight, bias, groups=C))`.

    x is (N, C, L) or (C, L), and weight is (C, 1, K) or (C, K). `padding` is "same", "valid",
    "causal" or an integer; its zeros come after `input_bias`. The result keeps x's memory order.
    """
    check_input(x)
    if x.dim() == 2:
        options: dict[str, Any] = {"padding": padding, "dilation": dilation}
        options |= {"input_bias": input_bias, "activation": activation}
        return depthwise_conv1d(x[None], weight, bias, **options)[0]
    if x.dim() != 3 or x.shape[1] == 0 or x.shape[2] == 0:
        raise RuntimeError(
            f"x must be (N, C, L) with C and L of at least 1, but has shape {tuple(x.shape)}"
        )
    x, weight = autocast(x), autocast_parameter(weight)
    bias, input_bias = autocast_parameter(bias), autocast_parameter(input_bias)
    check_parameter("weight", weight, x)
    channels = x.shape[1]
    well_formed = weight.dim() == 2 or (weight.dim() == 3 and weight.shape[1] == 1)
    if not well_formed or weight.shape[0] != channels or weight.shape[-1] == 0:
        raise RuntimeError(
            f"weight must be ({channels}, 1, K) or ({channels}, K), for the channels of x, "
            f"but has shape {tuple(weight.shape)}"
        )
    check_per_channel(x, bias=bias, input_bias=input_bias)
    activation = name_of(activation)
    geometry = _geometry(x.shape[2], weight.shape[-1], padding, dilation)
    setting, width = dispatcher.kernel_setting(x), weight.shape[-1]
    is_causal = geometry == [1, width - 1, 0] and width <= _MAX_WALKED and input_bias is None
    if setting and is_causal and causal.is_channels_last(x) and x.shape[0] > 0 and x.shape[2] > 1:
        return causal.convolve(x, weight, bias, None, None, activation, setting)
    x = strides.for_convolution(x)
    if setting is None or x.numel() == 0:
        return reference(x, weight, bias, input_bias, geometry, activation)
    tensors = x, weight, bias, input_bias
    return depthwise(operators.wants_gradient(*tensors), *tensors, geometry, activation, setting)
