"""`interpolate` by whole factors in a nearest mode, as our op. A cast to 16 bits comes first."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hybridops._base import sizes
from hybridops._base.patterns import Lowering
from hybridops._ops.common.patterns import cast_first, is_readable, like_stock, suggested_order
from hybridops._ops.upsample.op import upsample, upsample_nearest, whole_factors

# Up to this factor, torch's float32 arithmetic finds the same source for every element.
_MAX_FACTOR = 40


def _interpolate(
    stock: Tensor,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *_: Any,
    **__: Any,
) -> Tensor | None:
    """It only copies, so autocast's cast to float32 may as well come after it."""
    if mode not in ("nearest", "nearest-exact") or not is_readable(input, stock):
        return None
    pairs = [*zip(input.shape[2:], stock.shape[2:], strict=True)]
    factors = [sizes.example(b) // sizes.example(a) for a, b in pairs]
    is_whole = all(
        sizes.formula(b) == k * sizes.formula(a) for k, (a, b) in zip(factors, pairs, strict=True)
    )
    if size is None:
        is_whole = whole_factors(scale_factor, len(pairs)) == factors
    if not is_whole or max(factors) > _MAX_FACTOR:
        return None
    return like_stock(upsample_nearest(input, factors), stock.dtype, suggested_order(input))


PATTERNS = (cast_first(upsample.forward.function),)
LOWERINGS = (Lowering((F.interpolate,), _interpolate),)
