"""Squeeze-and-excitation: the mean of each plane of x, and x times a gate that is made from those.

Autograd would have the product write its gradient for x, spread that of the means into a second
tensor, and add the two. Here the product only sums for the gate. It hands its incoming gradient and
the gate back, as the gradients of two `receipts` that the squeeze has given out, and one pass of
the squeeze makes the whole gradient of x from them.
"""

from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import gate as through_gate
from hybridops._base.tensors import empty_in_layout
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import masks
from hybridops._ops.scale_shift import op
from hybridops._ops.scale_shift.function import fused
from hybridops._runtime.replay import Node, replayed


def _means(x: Tensor, setting: str) -> Tensor:
    """They are what backward would sum for a shift of their shape."""
    like, numbers = x.new_empty(*x.shape[:2], 1, 1), (1.0, 0.0, 1 / x.shape[2:].numel())
    options = None, x.dtype, None, not x.is_contiguous(), (False, False, True, False), setting
    inputs = None, None, like, None, None, None, *numbers, *options
    means = op.backward(x, *inputs)[2]
    assert means is not None
    return means


def _squeeze_forward(ctx: Any, x: Tensor, setting: str) -> tuple[Tensor, ...]:
    ctx.shape, means = x.shape, _means(x, setting)
    return means, x.new_empty_strided(x.shape, [0] * 4), torch.empty_like(means)


def _squeeze_backward(
    ctx: Any, grad_means: Tensor | None, incoming: Tensor | None, gate: Tensor | None
) -> Results:
    area = ctx.shape[2:].numel()
    if incoming is None:
        return (None if grad_means is None else (grad_means / area).expand(ctx.shape),)
    numbers = area * 1.0, 0.0, 1 / area
    return (fused(incoming, gate, grad_means, None, numbers, None, incoming.dtype),)


_squeeze = Node("Squeeze", _squeeze_forward, _squeeze_backward)


@replayed
def squeeze(x: Tensor) -> tuple[Tensor, ...]:
    """For a dense (N, C, H, W): its means as (N, C, 1, 1); and receipts, if it wants a gradient."""
    if (setting := dispatcher.kernel_setting(x)) is None:
        return (x.mean((2, 3), keepdim=True),)
    return tuple(_squeeze(x, setting)) if operators.wants_gradient(x) else (_means(x, setting),)


def _excite_forward(
    ctx: Any, x: Tensor, gate: Tensor, residual: Tensor | None, *others: Any
) -> tuple[Tensor]:
    ctx.activation, ctx.setting = activation, setting = others[2:]
    options = *op.NO_NUMBERS, activation, x.dtype, activation is not None, setting
    y, mask = op.forward(x, gate, None, residual, None, *options)
    assert y is not None
    ctx.save_for_backward(x, gate, mask)
    ctx.channels_last = not x.is_contiguous()
    return (y,)


def _excite_backward(ctx: Any, grad_y: Tensor) -> Results:
    (x, gate, mask), incoming = ctx.saved_tensors, grad_y
    if operators.composes_backward():
        if mask is not None:
            opened = masks.unpacked(mask, empty_in_layout(mask, x.shape, ctx.channels_last))
            incoming = through_gate(opened, grad_y, ctx.activation)
        grad_gate: Tensor | None = (incoming.float() * x).sum((2, 3), True).to(gate.dtype)
    else:
        wanted = [False, True, False, mask is not None]
        options = ctx.activation, x.dtype, x.dtype, ctx.channels_last, wanted, ctx.setting
        tensors = grad_y, x, gate, None, None, None, mask
        _, grad_gate, _, gated = op.on_backward(*tensors, *op.NO_NUMBERS, *options)
        incoming = grad_y if gated is None else gated
    # The gate may be a parameter, which a hook steps before the squeeze's backward has run.
    return None, grad_gate, incoming if ctx.needs_input_grad[2] else None, incoming, gate.clone()


_excite = Node("Excite", _excite_forward, _excite_backward)


@replayed
def excite(
    x: Tensor, gate: Tensor, residual: Tensor | None, activation: str | None, *receipts: Tensor
) -> Tensor:
    """`activation(x * gate + residual)`, in one dtype, for an activation of the ReLU family.

    The receipts are those of x, and serve only once.
    """
    setting = dispatcher.kernel_setting(x)
    return _excite(x, gate, residual, *receipts, activation, setting)[0]
