"""Lets attention run on the kernel of torch's that suits it."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.fx import GraphModule, Node

from hybridops._base import sizes
from hybridops._base.patterns import Lowering
from hybridops._ops.common.patterns import like_stock
from hybridops._runtime import torch_private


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


def _source(node: Any) -> Any:
    """What it has all its elements from."""
    while isinstance(node, Node) and node.target in (
        operator.getitem,
        "expand",
        "view",
        "unsqueeze",
    ):
        node = node.args[0]
    return node


def _is_never_negative(node: Any) -> bool:
    if not isinstance(node := _source(node), Node):
        return type(node) is int and node >= 0
    if node.target is operator.add:
        return all(map(_is_never_negative, node.args))
    return node.target is torch.arange and len(node.args) == 1 and node.kwargs.keys() <= {"device"}


def drop_empty_masks(module: GraphModule) -> None:
    """In Dynamo's graph, those that allow everything, as `(arange(n) >= 0).expand(...)` does.

    A library builds one only while it is traced. With it, attention would run on a slow kernel, and
    draw other numbers than stock does.
    """
    graph, dropped = module.graph, False
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        mask = _source(node.kwargs.get("attn_mask"))
        is_comparison = isinstance(mask, Node) and mask.target is operator.ge
        if is_comparison and mask.args[1] == 0 and _is_never_negative(mask.args[0]):
            node.update_kwarg("attn_mask", None)
            traced, dropped = node.meta["example_value"], True
            with graph.inserting_after(node):
                same = graph.call_function(like_stock, (node, traced.dtype, sizes.order_of(traced)))
            same.meta["example_value"] = traced
            node.replace_all_uses_with(same, lambda user, same=same: user is not same)
    if dropped:
        module.recompile()


def may_draw_otherwise(module: GraphModule) -> bool:
    """Whether stock might pass no mask to an attention with dropout, and so get another kernel.

    Code that knows that it is traced builds a mask even if that turns out to allow everything.
    """
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        mask = _source(node.kwargs.get("attn_mask"))
        is_built = isinstance(mask, Node) and mask.meta.get("knows_of_tracing")
        if is_built and mask.op != "placeholder" and node.kwargs.get("dropout_p"):
            result = node.meta["example_value"]
            width = sizes.example(result.shape[-1])
            if torch_private.mask_changes_attention(width, result.dtype, result.device):
                return True
    return False
