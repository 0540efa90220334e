"""The causal convolution of checked arguments, and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hybridops._base.plan import widest_in
from hybridops._base.tensors import contiguous, dtype_of, new_like
from hybridops._dispatch import dispatcher, flops, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.causal.problem import CausalProblem
from hybridops._ops.causal.reference import compose
from hybridops._ops.layout.op import arranged
from hybridops._runtime import torch_private

# A thread keeps its window in registers.
MAX_WIDTH = 64


def is_channels_last(x: Tensor) -> bool:
    """Whether the channels of a position are neighbours in memory."""
    return x.shape[1] > 1 and x.stride(1) == 1


def _readable(x: Tensor) -> Tensor:
    """Any slice will do whose channels or whose positions are neighbours."""
    return x if is_channels_last(x) or x.shape[2] == 1 or x.stride(2) == 1 else x.contiguous()


def empty_like(x: Tensor) -> Tensor:
    """A dense tensor with x's memory order."""
    _, channels, length = x.shape
    inner = (1, channels) if is_channels_last(x) else (length, 1)
    return x.new_empty_strided(x.shape, (channels * length, *inner))


def _run(
    direction: Literal["forward", "backward"],
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
    others: Results,
    activation: str | None,
    setting: str,
) -> None:
    x, weight, bias, initial, ids = inputs
    if torch_private.is_fake(x):
        return
    (batch, channels, length), last = x.shape, is_channels_last(x)
    strides = [x.stride(axis) * (x.shape[axis] > 1) for axis in (0, 2 if last else 1)]
    widest = 16 // x.element_size() if x.data_ptr() % 16 == 0 else 1
    unit = min(widest_in(each, widest) for each in (channels if last else length, *strides))
    memory = batch, channels, length, last, strides[0], strides[1], unit
    dtypes = x.dtype, weight.dtype, dtype_of(bias)
    options = activation, ids is not None, initial is not None
    problem = CausalProblem(direction, *memory, weight.shape[-1], *dtypes, *options)
    dispatcher.run(problem, setting, (x, *map(contiguous, inputs[1:]), *others))


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    ids: Tensor | None,
    activation: str | None,
    setting: str,
) -> Results:
    x = _readable(x)
    y = empty_like(x)
    _run("forward", (x, weight, bias, initial, ids), (y,), activation, setting)
    return (y,)


def _backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    ids: Tensor | None,
    activation: str | None,
    setting: str,
) -> Results:
    x = _readable(x)
    gradients = empty_like(x), *map(new_like, (weight, bias, initial))
    grad_y = arranged(grad_y, is_channels_last(x), setting)
    _run("backward", (x, weight, bias, initial, ids), (grad_y, *gradients), activation, setting)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    if operators.composes_backward():

        def whole(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
            bias, initial, ids = others
            return compose(x, weight.flatten(1), bias, initial, ids, ctx.options[0])

        return operators.differentiate(whole, ctx.saved_tensors, grad_y)
    return _causal.backward(grad_y, *ctx.saved_tensors, *ctx.options)


def _flops(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * weight.shape[-1]


def _backward_flops(grad_y: Tensor, x: Tensor, weight: Tensor, *_: Any, out_val: Any) -> int:
    return flops.of_depthwise_backward(grad_y, x, weight, input_bias=None)


_causal = operators.Operator("causal", (_forward, 1), (_backward, 4), _save, _gradients)
_causal.count_flops(_flops, _backward_flops)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    ids: Tensor | None,
    activation: str | None,
    setting: str,
) -> Tensor:
    """x is not empty. `initial` is (batch, width - 1, channels), and has x's dtype."""
    ids = None if ids is None else ids.to(torch.int32)
    tensors = x, weight, bias, initial
    return _causal(operators.wants_gradient(*tensors), *tensors, ids, activation, setting)


def gradients(
    grad_y: Tensor,
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    ids: Tensor | None,
    activation: str | None,
    setting: str | None,
) -> Results:
    """Those of x, the weight, the bias and `initial`, for a caller with an autograd Function."""
    x, weight = tensors[:2]
    if setting is None or x.numel() == 0 or weight.shape[-1] > MAX_WIDTH:
        leaves = [None if each is None else each.detach().requires_grad_() for each in tensors]
        whole = functools.partial(compose, ids=ids, activation=activation)
        return operators.differentiate(whole, leaves, grad_y)
    ids = None if ids is None else ids.to(torch.int32)
    return _causal.backward(grad_y, *tensors, ids, activation, setting)
