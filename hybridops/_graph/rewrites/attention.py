"""Lets attention run on the kernel of torch's that suits it, and without copies of its inputs."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.fx import GraphModule, Node

from hybridops._base import graphs, sizes
from hybridops._base.patterns import Lowering
from hybridops._graph.rewrites.nodes import example_of, keep_layout, word_of
from hybridops._ops.common.patterns import like_stock
from hybridops._runtime import torch_private

_ALL = slice(None)
_REPEATING = operator.getitem, "unsqueeze", "expand", "reshape", "flatten", "repeat_interleave"


def has_kernel(dtype: torch.dtype, *arguments: Any) -> bool:
    """Whether flash or memory-efficient attention takes these. Autocast has yet to cast them."""
    cast: list[Any] = [
        x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments
    ]
    described = cuda.SDPAParams(*cast)
    return cuda.can_use_flash_attention(described) or cuda.can_use_efficient_attention(described)


def for_changing_lengths(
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
    if not has_kernel(stock.dtype, *arguments, options.get("enable_gqa", False)):
        return None
    cuda.enable_cudnn_sdp(False)
    try:
        y = F.scaled_dot_product_attention(*arguments, **options)
    finally:
        cuda.enable_cudnn_sdp(True)
    return like_stock(y, stock.dtype, sizes.order_of(stock))


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Each head of the key and the value serves several of the query."""
    given = query, _repeated(key, query), _repeated(value, query)
    return F.scaled_dot_product_attention(*given, **options)


def _grouped(stock: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """For a single query, the heads of a group can be its rows. Every kernel takes that."""
    mask, is_causal = options.get("attn_mask"), bool(options.get("is_causal"))
    is_shared = mask is None or mask.dim() < 3 or sizes.is_one(mask.shape[-3])
    given = query, key, value
    if sizes.is_one(query.shape[2]) and is_shared and not is_causal:
        given = query[:, :, 0].unflatten(1, (key.shape[1], -1)), key, value
    elif not query.is_cuda or has_kernel(stock.dtype, *given, mask, 0.0, is_causal, True):
        options["enable_gqa"] = True
    else:
        given = query, _repeated(key, query), _repeated(value, query)
    y = for_changing_lengths(stock, *given, **options)
    y = F.scaled_dot_product_attention(*given, **options) if y is None else y
    shape = *query.shape[:-1], value.shape[-1]
    return like_stock(y.reshape(shape), stock.dtype, sizes.order_of(stock))


def _before_repeating(node: Any) -> Node | None:
    """The tensor of which it has each head several times in a row."""
    steps = [node]
    if node.target in ("repeat_interleave", torch.repeat_interleave):
        if (node.kwargs.get("dim"), *node.args[2:])[-1] not in (1, -3):
            return None
        if isinstance((node.kwargs.get("repeats"), *node.args[1:2])[-1], Node):
            return None
    elif node.target in ("reshape", "flatten") and node.args[0].target == "expand":
        steps += [node.args[0], widened := node.args[0].args[0]]
        is_indexed = widened.target is operator.getitem and widened.args[1] in (
            (_ALL, _ALL, None, _ALL, _ALL),
            (_ALL, _ALL, None),
        )
        if not (is_indexed or (widened.target == "unsqueeze" and widened.args[1:] == (2,))):
            return None
    else:
        return None
    before, after = (example_of(each) for each in (steps[-1].args[0], node))
    is_alike = before.dim() == after.dim() == 4 and sizes.are_fixed(before.shape[1], after.shape[1])
    others = ([x.shape[0], *x.shape[2:]] for x in (before, after))
    if not (is_alike and sizes.are_same(*others)) or torch_private.version_of(after):
        return None
    found: Node = steps[-1].args[0]
    return found


def _is_left_alone(source: Node, copy: Node, attention: Node) -> bool:
    """Whether nothing between the two could change the source in place."""
    memory, node = example_of(source), attention.prev
    while torch_private.version_of(memory) and node is not copy:
        given = (example_of(each) for each in node.all_input_nodes)
        is_read = any(torch.is_tensor(x) and torch_private.share_memory(x, memory) for x in given)
        if is_read and node.target not in _REPEATING:
            return False
        node = node.prev
    return True


def group_heads(module: GraphModule) -> None:
    """In Dynamo's graph. With dropout, another kernel might draw other numbers."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        if len(node.args) != 3 or node.kwargs.get("dropout_p") or node.kwargs.get("enable_gqa"):
            continue
        query, *repeated = graphs.arguments(node)
        sources = [each for each in map(_before_repeating, repeated) if each]
        if len(sources) < 2 or not all(map(_is_left_alone, sources, repeated, [node] * 2)):
            continue
        q, k, v, *copies = (example_of(each) for each in (query, *sources, *repeated))
        heads = {sizes.formula(each.shape[-3]) for each in (q, *copies) if each.dim() == 4}
        if q.dim() == 4 and len(heads) == 1 and sizes.are_same(k.shape[:2], v.shape[:2]):
            node.target, node.args = grouped_attention, (query, *sources)
    module.recompile()


def starts_aligned(node: Node) -> bool:
    """Whether it does in every call. No guard tells that of an input."""
    x, given = example_of((node, [*node.graph.find_nodes(op="placeholder")]))
    is_given = any(torch.is_tensor(e) and torch_private.share_memory(e, x) for e in given)
    return not is_given and sizes.in_eights(x.storage_offset())


def has_whole_vectors(x: Tensor) -> bool:
    """Every kernel reads such rows where they lie, and so none draws other numbers."""
    *steps, last = x.stride()
    return sizes.is_one(last) and all(sizes.in_eights(e) and sizes.example(e) for e in steps)


def _is_spare_copy(node: Any) -> bool:
    if word_of(node) != "contiguous" or not graphs.only_user(node):
        return False
    changes = any(map(torch_private.version_of, example_of((node, source := node.args[0]))))
    return not changes and has_whole_vectors(example_of(source)) and starts_aligned(source)


def drop_copies(module: GraphModule) -> None:
    """Code that makes the heads contiguous then has the result to copy too."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        copies = [*filter(_is_spare_copy, dict.fromkeys(graphs.arguments(node)[:3]))]
        for each in copies:
            each.replace_all_uses_with(each.args[0])
            module.graph.erase_node(each)
        if copies:
            keep_layout(node)
    module.recompile()


LOWERINGS = (
    Lowering((F.scaled_dot_product_attention,), for_changing_lengths),
    Lowering((grouped_attention,), _grouped),
)
