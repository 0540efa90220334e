"""Lets an op that is called directly write its arithmetic as an expression."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hybridops._base import activations
from hybridops._base.tensors import dtype_of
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
def written(
    formula: Formula,
    inputs: tuple[torch.dtype | None, ...],
    results: tuple[tuple[torch.dtype, str | None], ...],
    *options: object,
) -> tuple[Expression, list[float]]:
    """Each result has a dtype, and any reduction that makes it a total."""
    builder = Builder(FUNCTIONS)
    builder.is_rough = results[0][0].itemsize == 2
    values = formula(*(e and builder.input(place, e) for place, e in enumerate(inputs)), *options)
    made = [Result(value.place, *each) for value, each in zip(values, results, strict=True)]
    return builder.expression(made), builder.scalars


def compute(
    formula: Formula,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    *options: object,
    setting: str,
) -> None:
    """One launch fills the results. All tensors have one shape or none, and any strides."""
    dtypes = tuple(each.dtype for each in inputs), tuple((each.dtype, None) for each in results)
    (expression, scalars), operands = written(formula, *dtypes, *options), (*inputs, *results)
    strides = [each.stride() or (0,) * inputs[0].dim() for each in operands]
    op.run(expression, inputs[0].shape, operands, strides, scalars, setting)


def compute_pairs(
    formula: Formula,
    inputs: Sequence[Tensor | None],
    results: Sequence[Tensor],
    interleaved: bool,
    *options: object,
    setting: str,
) -> None:
    """The same for a last dimension of pairs, which are neighbours or half of it apart.

    A reduction runs along that dimension. The other tensors broadcast against the first, so a
    smaller result is a sum.
    """
    operands = [each for each in (*inputs, *results) if each is not None]
    *outer, width = operands[0].shape

    def strides_of(x: Tensor) -> list[int]:
        *own, last = (0 if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True))
        inner = (2 * last, last) if interleaved else (last, width // 2 * last)
        return [*[0] * (len(outer) - len(own)), *own, *inner]

    strides, rank = [*map(strides_of, operands)], len(outer)
    lacked = [
        [i for i in range(rank) if outer[i] > 1 and not e[i]] for e in strides[-len(results) :]
    ]
    kinds = tuple((x.dtype, "sum" if e else None) for x, e in zip(results, lacked, strict=True))
    expression, scalars = written(formula, tuple(map(dtype_of, inputs)), kinds, *options)
    roles = [rank], max(lacked), rank + 1
    op.run(expression, (*outer, width // 2, 2), operands, strides, scalars, setting, *roles)
