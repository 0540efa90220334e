"""`glu` and `gated`: their checks, their composition, and their gradients.

Without a gate, the value holds both, as its halves along `dim`. `halves` is as in a GatedProblem.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    check_companion,
    check_input,
    empty_in_layout,
    in_layout,
    is_strided,
    leans_channels_last,
    runs_of,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import strides
from hybridops._ops.gated.problem import GatedProblem
from hybridops._ops.layout.op import arranged
from hybridops._runtime.replay import replayed
from hybridops._runtime.torch_private import is_fake


def _launch(
    direction: Literal["forward", "backward"],
    inputs: tuple[Tensor, Tensor | None],
    others: Results,
    options: tuple[int, int, str | None, str],
) -> None:
    (value, gate), (dim, halves, activation, setting) = inputs, options
    if is_fake(value):
        return
    channels_last = leans_channels_last(value)
    if gate is None:
        value = in_layout(value, channels_last)
        pitch = value.stride(dim) * value.shape[dim]
        sizes = value.numel() // pitch, pitch // 2, pitch, 16
    else:
        runs = runs_of(value, channels_last)
        if runs is None or runs != runs_of(gate, channels_last) or runs[1] < runs[0]:
            value, gate, runs = (
                in_layout(value, channels_last),
                in_layout(gate, channels_last),
                (0, 0),
            )
        length, pitch = runs if runs[0] else (value.numel(), value.numel())
        alignment = math.gcd(16, value.data_ptr(), gate.data_ptr())
        sizes = value.numel() // length, length, pitch, alignment
    problem = GatedProblem(direction, *sizes, halves, value.dtype, activation)
    dispatcher.run(problem, setting, (value, gate, *others))


def _forward(
    value: Tensor, gate: Tensor | None, dim: int, halves: int, activation: str | None, setting: str
) -> Results:
    shape = [n // 2 if gate is None and i == dim else n for i, n in enumerate(value.shape)]
    y = empty_in_layout(value, shape, leans_channels_last(value))
    _launch("forward", (value, gate), (y,), (dim, halves, activation, setting))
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
    others = arranged(grad_y, channels_last, setting), *found
    _launch("backward", (value, gate), others, (dim, halves, activation, setting))
    return found


def _compose(
    value: Tensor, gate: Tensor | None, dim: int, halves: int, activation: str | None
) -> Tensor:
    if gate is None:
        value, gate = value.tensor_split(2, dim)[::halves]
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


def _run(
    value: Tensor, gate: Tensor | None, dim: int, halves: int, activation: str | None
) -> Tensor:
    setting = dispatcher.kernel_setting(value, "x" if gate is None else "value")
    if setting is None or value.numel() == 0:
        return _compose(value, gate, dim, halves, activation)
    inputs = value, gate, dim, halves, activation, setting
    y = _gated(operators.wants_gradient(value, gate), *inputs)
    return strides.in_order_of(value if gate is not None else value.narrow(dim, 0, y.shape[dim]), y)


@replayed
def of_halves(x: Tensor, dim: int, halves: int, activation: Activation) -> Tensor:
    check_input(x)
    if x.dim() == 0:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    if x.size(dim) % 2:
        raise RuntimeError(
            f"Halving dimension must be even, but dimension {dim % x.dim()} is size {x.size(dim)}"
        )
    return _run(x, None, dim % x.dim(), halves, name_of(activation))


def glu(x: Tensor, dim: int = -1, *, activation: Activation = "sigmoid") -> Tensor:
    """Computes `first * activation(second)`, for the two halves of x along `dim`."""
    return of_halves(x, dim, 1, activation)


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
    return _run(value.to(dtype), gate.to(dtype), 0, 0, activation)
