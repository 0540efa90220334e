"""Lets an op that is called directly write its arithmetic as an expression."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hybridops._base import activations
from hybridops._ops.pointwise import op
from hybridops._ops.pointwise.expression import Expression, Result
from hybridops._ops.pointwise.functions import FUNCTIONS, f
from hybridops._ops.pointwise.values import Builder, Value

# It takes a value for each input, and then the options. It gives a value for each result.
Formula = Callable[..., Sequence[Value]]


def activate(x: Value, activation: str | None) -> Value:
    if activation is None:
        return x
    if activation == "relu6":
        return f.hardtanh(x, 0, 6)
    if activation.startswith("leaky_relu"):
        return f.leaky_relu(x, activations.leak(activation))
    if activation.startswith("gelu"):
        return f.gelu(x, activation[5:] or "none")
    if activation == "quick_gelu":
        return x * f.sigmoid(activations.QUICK_GELU_FACTOR * x)
    return x.builder.apply(activation, x)


def backpropagate(x: Value, gradient: Value, activation: str | None) -> Value:
    """The gradient at the activation's input x."""
    if activation is None:
        return gradient
    if activation == "relu":
        return f.threshold_backward(gradient, x, 0)
    if activation == "relu6":
        return f.hardtanh_backward(gradient, x, 0, 6)
    if activation.startswith("leaky_relu"):
        return f.leaky_relu_backward(gradient, x, activations.leak(activation), False)
    if activation.startswith("gelu"):
        return f.gelu_backward(gradient, x, activation[5:] or "none")
    if activation == "quick_gelu":
        return f.silu_backward(gradient, activations.QUICK_GELU_FACTOR * x)
    saved = activate(x, activation) if activation in ("tanh", "sigmoid") else x
    return x.builder.apply(f"{activation}_backward", gradient, saved)


@functools.lru_cache(maxsize=1024)
def _written(
    formula: Formula, count: int, dtype: torch.dtype, *options: object
) -> tuple[Expression, list[float]]:
    builder = Builder(FUNCTIONS)
    builder.is_rough = dtype.itemsize == 2
    values = formula(*(builder.input(place, dtype) for place in range(count)), *options)
    return builder.expression([Result(each.place, dtype) for each in values]), builder.scalars


def compute(
    formula: Formula,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    *options: object,
    setting: str,
) -> None:
    """One launch fills the results. All tensors have one shape and dtype, but any strides."""
    expression, scalars = _written(formula, len(inputs), inputs[0].dtype, *options)
    operands = *inputs, *results
    strides = [each.stride() for each in operands]
    op.run(expression, inputs[0].shape, operands, strides, scalars, setting)
