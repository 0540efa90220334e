"""Pads a product whose rows do not fill whole vectors, as with a vocabulary of 50,257 words.

cuBLASLt has only old kernels for those, which take three to seven times as long. A wider pitch
alone does not help.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hybridops._base.plan import round_up
from hybridops._ops.pointwise.copies import copy, padded

# In multiplications: what the copy of an element costs, if a size is odd and if all are even.
_COPY_COSTS = 110, 400
# In elements: what the launches cost, and the most that one piece of the result should have.
_LAUNCHES, _PIECE = 1 << 22, 1 << 26

Sizes = tuple[int, int, int]


def is_turned(matrix: Tensor) -> bool:
    return not matrix.is_contiguous() and matrix.mT.is_contiguous()


def sizes_for(left: Tensor, right: Tensor, has_gaps: bool) -> Sizes | None:
    """The rows, the depth and the columns to pad to, if that gains."""
    (rows, depth), columns, vector = left.shape, right.shape[1], 16 // left.itemsize
    has_runs = (turns := is_turned(left)), not turns or is_turned(right), True
    rests = [
        n % vector if has else 0 for n, has in zip((rows, depth, columns), has_runs, strict=True)
    ]
    if not any(rests):
        return None
    copied = _LAUNCHES + rows * depth * bool(rests[0] or rests[1])
    copied += depth * columns * bool(rests[1] or rests[2])
    copied += rows * columns * bool(rests[2] and not has_gaps)
    if rows * depth * columns < copied * _COPY_COSTS[not any(each % 2 for each in rests)]:
        return None
    a, b, c = (
        round_up(n, vector) if e else n for n, e in zip((rows, depth, columns), rests, strict=True)
    )
    return a, b, c


def _matrix(x: Tensor, rows: int, columns: int, setting: str) -> Tensor:
    if is_turned(x):
        return padded(x.mT, (columns, rows), setting).mT
    return padded(x, (rows, columns), setting)


def multiply(
    plain: Callable[..., Tensor],
    left: Tensor,
    right: Tensor,
    sizes: Sizes,
    has_gaps: bool,
    setting: str,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """By the `plain` product. Unless the result `has_gaps`, it is made in pieces to save memory."""
    (rows, depth, columns), shape = sizes, (left.shape[0], right.shape[1])
    left, right = _matrix(left, rows, depth, setting), _matrix(right, depth, columns, setting)
    bias = None if bias is None else padded(bias, (columns,), setting)
    if has_gaps or columns == shape[1]:
        return plain(left, right, bias=bias)[: shape[0], : shape[1]]
    result = left.new_empty(shape, dtype=dtype)
    step = rows if is_turned(left) else round_up(_PIECE // columns + 1, 256)
    for piece, target in zip(left.split(step), result.split(step), strict=True):
        copy(plain(piece, right, bias=bias)[: len(target), : shape[1]], target, setting)
    return result
