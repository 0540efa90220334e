"""Thin float32 products beside bfloat16 tensors, as LoRA has them, on tensor cores.

A small float32 factor is cut into two bfloat16 parts, whose sum has 16 of its bits. That is 256
times finer than the large tensor, which is then read or written as it is, without a float32 copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._ops.gemm.products import product
from hybridops._ops.pointwise import formulas, op
from hybridops._ops.pointwise.functions import f
from hybridops._ops.pointwise.values import Value
from hybridops._runtime.torch_private import is_fake


def _parts(x: Value, scale: float) -> Sequence[Value]:
    high = (x := x * scale).to(torch.bfloat16)
    return (high.paired_with(f.where(f.isinf(high), 0, x - high)),)


def _whole(parts: Value) -> Sequence[Value]:
    high = parts.side(0)
    return (f.where(f.isinf(high), high, high + parts.side(1)),)


def _split(
    x: Tensor, scale: float, setting: str, copies: int = 1, is_outer: bool = False
) -> Tensor:
    """Each row becomes its high and its low parts, so many times: as HLHL, or else as HHLL."""
    rows, width = x.shape
    y = x.new_empty((rows, 2 * copies * width), dtype=torch.bfloat16)
    expression, scalars = formulas.written(_parts, (x.dtype,), ((y.dtype, None),), scale)
    copy, part = (width, copies * width) if is_outer else (2 * width, width)
    strides = (x.stride(0), 0, x.stride(1), 0), (y.stride(0), copy, 1, part)
    op.run(expression, (rows, copies, width, 2), (x, y), strides, scalars, setting, paired=3)
    return y


def narrow_by_wide(
    left: Tensor, right: Tensor, *, scale: float, setting: str, **options: Any
) -> Tensor:
    """`scale * left @ right` in float32. One factor is bfloat16, and the other is thin."""
    y = left.new_empty((left.shape[0], right.shape[1]), dtype=torch.float32)
    if is_fake(y):
        return y
    large, thin, target = (left, right, y) if left.itemsize == 2 else (right.mT, left.mT, y.mT)
    parts = product(large, _split(thin, scale, setting), setting=setting, dtype=y.dtype, **options)
    expression, scalars = formulas.written(_whole, (y.dtype,), ((y.dtype, None),))
    strides = (*parts.stride(), target.shape[1]), (*target.stride(), 0)
    op.run(expression, (*target.shape, 2), (parts, y), strides, scalars, setting, paired=2)
    return y


def narrowed(left: Tensor, right: Tensor, *, scale: float, setting: str, **options: Any) -> Tensor:
    """`scale * left @ right` in bfloat16, with any addend, for float32 factors of little depth."""
    if is_fake(left):
        return left.new_empty((left.shape[0], right.shape[1]), dtype=torch.bfloat16)
    first, second = _split(left, scale, setting, 2), _split(right.mT, 1.0, setting, 2, True)
    return product(first, second.mT, setting=setting, **options)
