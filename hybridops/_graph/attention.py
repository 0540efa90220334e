"""Lets attention run on the kernel of torch's that suits it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from hybridops._base import sizes
from hybridops._base.patterns import Lowering
from hybridops._ops.common.patterns import like_stock


def _attention(
    stock: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> Tensor | None:
    """cuDNN builds a plan for each length, so changing lengths get another kernel.

    But each kernel draws other numbers for a seed, so attention with dropout keeps stock's.
    """
    is_fixed = sizes.are_fixed(query.shape[-2], key.shape[-2])
    if is_fixed or dropout_p or not (query.is_cuda and cuda.cudnn_sdp_enabled()):
        return None
    arguments = query, key, value, attn_mask, 0.0, bool(is_causal)
    # Autocast has yet to cast them.
    cast = (
        x.to(stock.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments
    )
    given: list[Any] = [*cast, options.get("enable_gqa", False)]
    described = cuda.SDPAParams(*given)
    if not (cuda.can_use_flash_attention(described) or cuda.can_use_efficient_attention(described)):
        return None
    cuda.enable_cudnn_sdp(False)
    try:
        y = F.scaled_dot_product_attention(*arguments, **options)
    finally:
        cuda.enable_cudnn_sdp(True)
    return like_stock(y, stock.dtype, sizes.order_of(stock))


LOWERING = Lowering((F.scaled_dot_product_attention,), _attention)
