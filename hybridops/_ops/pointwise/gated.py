"""`glu` and `gated`: their checks, their expressions, their composition and their gradients.

Without a gate, the value holds both, as its halves along `dim`. With `halves` of -1, the gate is
the first of those.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    check_companion,
    check_input,
    empty_in_layout,
    is_strided,
    leans_channels_last,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import strides
from hybridops._ops.pointwise import formulas
from hybridops._ops.pointwise.values import Value
from hybridops._runtime.replaying.replay import replayed
from hybridops._runtime.torch_private import is_fake


def _product(value: Value, gate: Value, activation: str | None) -> Sequence[Value]:
    return (value * formulas.activate(gate, activation),)


def _slopes(grad_y: Value, value: Value, gate: Value, activation: str | None) -> Sequence[Value]:
    of_gate = formulas.backpropagate(gate, grad_y * value, activation)
    return grad_y * formulas.activate(gate, activation), of_gate


def _both(value: Any, gate: Tensor | None, dim: int, halves: int) -> Sequence[Tensor]:
    return value.tensor_split(2, dim)[::halves] if gate is None else (value, gate)


def _forward(
    value: Tensor, gate: Tensor | None, dim: int, halves: int, activation: str | None, setting: str
) -> Results:
    inputs = _both(value, gate, dim, halves)
    y = empty_in_layout(value, inputs[0].shape, leans_channels_last(value))
    if not is_fake(value):
        formulas.compute(_product, inputs, (y,), activation, setting=setting)
    return (y,)


def _backward(
    grad_y: Tensor,
    value: Tensor,
    gate: Tensor | None,
    dim: int,
    halves: int,
    activation: str | None,
    setting: str,
) -> Results:
    channels_last = leans_channels_last(value)
    found = [t if t is None else empty_in_layout(t, t.shape, channels_last) for t in (value, gate)]
    if not is_fake(value):
        inputs = grad_y, *_both(value, gate, dim, halves)
        results = _both(found[0], found[1], dim, halves)
        formulas.compute(_slopes, inputs, results, activation, setting=setting)
    return found


def _compose(
    value: Tensor, gate: Tensor | None, dim: int, halves: int, activation: str | None
) -> Tensor:
    value, gate = _both(value, gate, dim, halves)
    return value * activate(gate, activation)


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    tensors = ctx.saved_tensors
    if not operators.composes_backward():
        return _gated.backward(grad_y, *tensors, *ctx.options)
    return operators.differentiate(lambda *both: _compose(*both, *ctx.options[:3]), tensors, grad_y)


_gated = operators.Operator("gated", (_forward, 1), (_backward, 2), _save, _gradients)


def _run(value: Tensor, gate: Tensor | None, dim: int, activation: str | None) -> Tensor:
    setting = dispatcher.kernel_setting(value, "x" if gate is None else "value")
    inputs = value, gate, dim, int(gate is None), activation
    if setting is None or value.numel() == 0:
        return _compose(*inputs)
    y = _gated(operators.wants_gradient(value, gate), *inputs, setting)
    return strides.in_order_of(value if gate is not None else value.narrow(dim, 0, y.shape[dim]), y)


@replayed
def glu(x: Tensor, dim: int = -1, *, activation: Activation = "sigmoid") -> Tensor:
    """Computes `first * activation(second)`, for the two halves of x along `dim`."""
    check_input(x)
    if x.dim() == 0:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    if x.size(dim) % 2:
        raise RuntimeError(
            f"Halving dimension must be even, but dimension {dim % x.dim()} is size {x.size(dim)}"
        )
    return _run(x, None, dim % x.dim(), name_of(activation))


@replayed
def gated(value: Tensor, gate: Tensor, *, activation: Activation) -> Tensor:
    """Computes `value * activation(gate)`, with torch's broadcasting and type promotion."""
    check_input(value, "value")
    check_companion("gate", gate, value, "value")
    # A tensor without dimensions yields its dtype to one that has some.
    deciding = [each.dtype for each in (value, gate) if each.dim()] or [value.dtype, gate.dtype]
    activation, dtype = name_of(activation), torch.promote_types(deciding[0], deciding[-1])
    gate = gate if is_strided(gate) else gate.to_dense()
    if value.shape != gate.shape:
        value, gate = (each.contiguous() for each in torch.broadcast_tensors(value, gate))
    return _run(value.to(dtype), gate.to(dtype), 0, activation)
