"""`linear` and `pointwise_conv1d`: their checks, their compositions, and their gradients.

Both are one op, which projects the channels of an (N, C) or a contiguous (N, C, L) tensor.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    autocast,
    autocast_parameter,
    check_input,
    check_layer,
    conform_residual,
    contiguous,
    in_layout,
    is_strided,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import strides
from hybridops._ops.gemm import products
from hybridops._ops.gemm.products import allows_tf32
from hybridops._ops.scale_shift import op as scale_shift
from hybridops._runtime.replaying.replay import Node, replayed


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    convolution: bool,
    setting: str,
) -> Results:
    """An activation is for (N, C) without a residual, and only ReLU has a gradient here."""
    tf32 = allows_tf32(convolution)
    if x.dim() == 2:
        bias = None if bias is None else bias.to(x.dtype)
        return (products.matmul(x, weight.mT, tf32, setting, residual, bias, activation),)
    y = products.matmul(weight, x, tf32, setting, residual)
    if bias is not None:
        # An epilogue's bias would run along the positions.
        scale_shift.finish_product(y, bias, None, setting)
    return (y,)


def _weight_gradient(
    grad_y: Tensor, x: Tensor, tf32: bool, setting: str, dtype: torch.dtype | None = None
) -> Tensor:
    if x.dim() == 2:
        return products.matmul(grad_y.mT, x, tf32, setting, dtype=dtype)
    outputs, (inputs, length) = grad_y.shape[1], x.shape[1:]
    # One product for each sample, unless those would be larger than copies of the factors.
    if outputs * inputs <= length * (outputs + inputs):
        each = products.matmul(grad_y, x.mT, tf32, setting, dtype=torch.float32)
        return each.sum(0).to(x.dtype)
    return _weight_gradient(grad_y.mT.flatten(0, 1), x.mT.flatten(0, 1), tf32, setting)


def _backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rectified: Tensor | None,
    wanted: Sequence[bool],
    convolution: bool,
    setting: str,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Results:
    """`rectified` is the output, if it passed a ReLU. `addend` is added to the gradient of x, and
    `dtype` is that of the weight's.
    """
    tf32, grad_y, grad_bias = allows_tf32(convolution), grad_y.contiguous(), None
    if rectified is not None or (bias is not None and wanted[2]):
        grad_y, grad_bias = scale_shift.before_product(grad_y, contiguous(rectified), bias, setting)
    factors = (grad_y, weight) if x.dim() == 2 else (weight.mT, grad_y)
    return (
        products.matmul(*factors, tf32, setting, addend) if wanted[0] else None,
        _weight_gradient(grad_y, x, tf32, setting, dtype) if wanted[1] else None,
        grad_bias,
    )


def _compose(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    return F.linear(x, weight, bias) if x.dim() == 2 else F.conv1d(x, weight[..., None], bias)


def _save(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
    ctx.save_for_backward(*inputs[:3], results[0] if inputs[4] == "relu" else None)
    ctx.options = inputs[5:]


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    (*inputs, rectified), wanted = ctx.saved_tensors, ctx.needs_input_grad
    if operators.composes_backward():
        gated = grad_y if rectified is None else grad_y.masked_fill(rectified <= 0, 0)
        gradients: Results = operators.differentiate(_compose, inputs, gated)
    else:
        gradients = _project.backward(grad_y, *inputs, rectified, list(wanted[:3]), *ctx.options)
    return *gradients, grad_y if wanted[3] else None


def _flops(x: Tensor, weight: Tensor, *_: Any, out_val: Any) -> int:
    return 2 * x.numel() * weight.shape[0]


def _backward_flops(grad_y: Tensor, x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    wanted: Sequence[bool] = rest[2]
    return sum(wanted[:2]) * _flops(x, weight, out_val=None)


_project = operators.Operator("project", (_forward, 1), (_backward, 3), _save, _gradients)
_project.count_flops(_flops, _backward_flops)


def _fork_forward(ctx: Any, *inputs: Any) -> Sequence[Tensor]:
    results = _forward(*inputs)
    _save(ctx, inputs, results)
    return cast(Tensor, results[0]), inputs[0].view_as(inputs[0])


def _fork_backward(ctx: Any, grad_y: Tensor | None, addend: Tensor | None) -> Results:
    if grad_y is None:
        return (addend,)
    if addend is None or operators.composes_backward() or operators.is_traced(grad_y, addend):
        grad_x, *others = _gradients(ctx, grad_y)[:3]
        return grad_x if addend is None else addend.add(cast(Tensor, grad_x)), *others
    (x, weight, bias, y), (convolution, setting) = ctx.saved_tensors, ctx.options
    return _backward(grad_y, x, weight, bias, y, ctx.needs_input_grad, convolution, setting, addend)


# The op, and x again. What comes back to that x is added by the product of backward.
_fork = Node("Fork", _fork_forward, _fork_backward)


def _casting_forward(ctx: Any, x: Tensor, weight: Tensor, *others: Any) -> Sequence[Tensor]:
    """The cast weight is an output, so that a second derivative can reach the weight through it."""
    narrow = weight.to(x.dtype)
    results = _forward(x, narrow, *others)
    _save(ctx, (x, narrow, *others), results)
    return cast(Tensor, results[0]), narrow


def _casting_backward(ctx: Any, grad_y: Tensor | None, grad_narrow: Tensor | None) -> Results:
    if grad_y is None:
        return None, grad_narrow
    if grad_narrow is None and not (operators.composes_backward() or operators.is_traced(grad_y)):
        (x, weight, bias, y), (convolution, setting) = ctx.saved_tensors, ctx.options
        wanted = ctx.needs_input_grad
        return _backward(
            grad_y, x, weight, bias, y, wanted, convolution, setting, dtype=torch.float32
        )
    grad_x, grad_weight, grad_bias, _ = _gradients(ctx, grad_y)
    if grad_narrow is not None:
        grad_weight = grad_narrow + cast(Tensor, grad_weight)
    return grad_x, grad_weight, grad_bias


# The op for a float32 weight beside 16 bits. Its product writes that weight's gradient in float32.
_casting = Node("CastingProject", _casting_forward, _casting_backward)


def _project_rows(
    rows: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, setting: str
) -> Tensor:
    options = bias, None, activation, False, setting
    is_wide = weight.itemsize > rows.itemsize and operators.wants_gradient(weight)
    if is_wide and not operators.is_traced(rows, weight, bias):
        return _casting(rows, weight, *options)[0]
    return _project(
        operators.wants_gradient(rows, weight, bias), rows, weight.to(rows.dtype), *options
    )


def _fits_epilogue(activation: str | None, x: Tensor, differentiable: bool) -> bool:
    """cuBLASLt's GELU is the tanh form, good for 16 bits, and loses what its gradient needs."""
    if activation == "gelu_tanh":
        # A traced program may yet be differentiated.
        return x.dtype != torch.float32 and not differentiable and not operators.is_traced(x)
    return activation in (None, "relu")


@replayed
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: Activation = None
) -> Tensor:
    """Computes `activation(x @ weight.T + bias)` for x of shape (*, inputs)."""
    check_input(x)
    if x.dim() == 0:
        raise RuntimeError("x must have at least one dimension")
    activation = name_of(activation)
    check_input(weight, "weight")
    for name, each in (("x", x), ("weight", weight)):
        if not is_strided(each):
            dispatcher.kernel_setting(each, name)  # a forced backend raises
            return activate(F.linear(x, weight, bias), activation)
    x, weight, bias = autocast(x), autocast_parameter(weight), autocast_parameter(bias)
    check_layer(x, x.shape[-1], weight, bias)
    setting = dispatcher.kernel_setting(x)
    if setting is None or x.numel() == 0 or weight.numel() == 0:
        bias = None if bias is None else bias.to(x.dtype)
        return activate(F.linear(x, weight.to(x.dtype), bias), activation)

    rows, differentiable = x.reshape(-1, x.shape[-1]), operators.wants_gradient(x, weight, bias)
    if _fits_epilogue(activation, x, differentiable):
        y = _project_rows(rows, weight, bias, activation, setting)
    elif not (differentiable or operators.is_traced(x, weight, bias)):
        y = _project_rows(rows, weight, None, None, setting)
        scale_shift.finish_product(y, bias, activation, setting)
    else:
        y = _project_rows(rows, weight, None, None, setting)
        tensors, numbers = (y, None, bias, None, None), scale_shift.NO_NUMBERS
        y = scale_shift.on_kernels(tensors, numbers, activation, y.dtype, setting)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


def relu_and_input(x: Tensor, weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
    """`linear` with ReLU for a matrix x; and an x for other uses, which spares autograd a sum."""
    setting = dispatcher.kernel_setting(x)
    traced = operators.is_traced(x, weight, bias)
    usual = not setting or traced or torch.is_autocast_enabled(x.device.type)
    if usual or not operators.wants_gradient(x) or 0 in (x.numel(), weight.numel()):
        return linear(x, weight, bias, activation="relu"), x
    check_layer(x, x.shape[1], weight, bias)
    inputs = x, weight.to(x.dtype), bias, None, "relu", False, setting
    return _fork(*inputs)


@replayed
def pointwise_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
) -> Tensor:
    """Computes `conv1d(x, weight, bias) + residual` for x of shape (N, C, L) or (C, L).

    weight is (outputs, C, 1) or (outputs, C). The result keeps x's memory order.
    """
    check_input(x)
    if x.dim() == 2:
        return pointwise_conv1d(x[None], weight, bias, residual=residual)[0]
    if x.dim() != 3:
        raise RuntimeError(f"x must be (N, C, L), but has shape {tuple(x.shape)}")
    x = strides.for_convolution(autocast(x))
    weight, bias = autocast_parameter(weight), autocast_parameter(bias)
    (batch, channels, length), channels_last = x.shape, not x.is_contiguous()
    check_layer(x, channels, weight, bias, 1)
    outputs = weight.shape[0]
    residual = conform_residual(residual, x, (batch, outputs, length))
    setting, weight = dispatcher.kernel_setting(x), weight.to(x.dtype).flatten(1)
    if setting is None or x.numel() == 0 or weight.numel() == 0:
        y = F.conv1d(x, weight[..., None], None if bias is None else bias.to(x.dtype))
        return in_layout(y if residual is None else y + residual, channels_last)

    differentiable = operators.wants_gradient(x, weight, bias, residual)
    if not channels_last and length > 1:
        return _project(differentiable, x, weight, bias, residual, None, True, setting)
    residual = None if residual is None else residual.mT.flatten(0, 1)
    y = _project(differentiable, x.mT.flatten(0, 1), weight, bias, residual, None, True, setting)
    return y.view(batch, length, outputs).mT
