"""Folds a BatchNorm into a weight. For checked tensors that no gradient or tracer follows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridops._base.tensors import dense, dtype_of
from hybridops._ops.pointwise import formulas, op
from hybridops._ops.pointwise.functions import f
from hybridops._ops.pointwise.values import Value
from hybridops._runtime.replaying.replay import replayed

# The running mean and variance, the weight, the bias, and eps.
Norm = tuple[Tensor, Tensor, Tensor, Tensor, float]


def _folded(
    weight: Value,
    mean: Value,
    variance: Value,
    gain: Value,
    offset: Value,
    term: Value | None,
    eps: float,
) -> Sequence[Value]:
    factor = gain * f.rsqrt(variance + eps)
    bias = offset - mean * factor
    return weight * factor, bias if term is None else bias + term


@replayed
def fold(
    weight: Tensor, norm: Norm, term: Tensor | None, dtype: torch.dtype, setting: str
) -> tuple[Tensor, Tensor]:
    """The new weight and the new bias. That includes any `term`."""
    weight, channels = dense(weight), weight.shape[0]
    results = torch.empty_like(weight, dtype=dtype), weight.new_empty(channels, dtype=dtype)
    inputs, length = (weight, *norm[:4], term), weight.numel() // channels
    dtypes = tuple(map(dtype_of, inputs)), ((dtype, None),) * 2
    expression, scalars = formulas.written(_folded, *dtypes, norm[4])
    operands = [each for each in (*inputs, *results) if each is not None]
    strides = [(length, 1) if each.dim() > 1 else (each.stride(0), 0) for each in operands]
    op.run(expression, (channels, length), operands, strides, scalars, setting)
    return results
