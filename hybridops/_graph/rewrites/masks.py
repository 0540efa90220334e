"""Drops the masks of attention, in Dynamo's graph, that allow everything or are only causal.

A library builds one only while it is traced. With it, attention would run on a slow kernel, and
draw other numbers than stock does.
"""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from hybridops._base import sizes
from hybridops._graph.passes.partition import ancestors
from hybridops._graph.rewrites.nodes import example_of, keep_layout
from hybridops._runtime import torch_private

# In elements: the largest mask that is worked out during a capture.
_MOST = 1 << 26
# Functions and methods whose results follow from their arguments.
_PURE = {
    *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu", "cumsum", "diff"),
    *("add", "sub", "and", "or", "invert", "eq", "ne", "lt", "le", "gt", "ge", "logical_not"),
    *("getitem", "expand", "view", "reshape", "unsqueeze", "squeeze", "to", "bool"),
}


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


def _allows_everything(mask: Any) -> bool:
    """At any size, as `(arange(n) >= 0).expand(...)` does."""
    is_comparison = isinstance(mask := _source(mask), Node) and mask.target is operator.ge
    return is_comparison and mask.args[1] == 0 and _is_never_negative(mask.args[0])


def _is_constant(node: Node) -> bool:
    made: Any = example_of(node)
    if not (node.op.startswith("call") and isinstance(made, Tensor)):
        return False
    is_small = sizes.are_fixed(*made.shape) and sizes.example_count(made) <= _MOST
    is_pure = str(getattr(node.target, "__name__", node.target)).strip("_") in _PURE
    return is_pure and is_small and not torch_private.version_of(made)


def _is_causal(module: GraphModule, mask: Node, lengths: tuple[Any, ...]) -> bool:
    """One that depends on no input is worked out, and compared with the triangle."""
    steps = sorted(ancestors([mask]))
    if not all(map(_is_constant, steps)) or example_of(mask).dtype != torch.bool:
        return False
    interpreter = Interpreter(module)
    for node in steps:
        interpreter.env[node] = interpreter.run_node(node)
    found = interpreter.env[mask]
    is_whole = sizes.are_same(found.shape[-2:], lengths)
    return is_whole and bool((found == found.new_ones(lengths).tril()).all())


def drop_masks(module: GraphModule) -> None:
    graph, dropped, causal = module.graph, False, functools.cache(_is_causal)
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        options: Any = dict(zip(("query", "key"), node.args, strict=False)) | node.kwargs
        if not isinstance(mask := options.get("attn_mask"), Node):
            continue
        if not _allows_everything(mask):
            # Stock may pass this very mask, and another kernel would draw other numbers.
            is_plain = not (options.get("dropout_p") or options.get("is_causal"))
            given = (example_of(options[each]) for each in ("query", "key"))
            lengths = tuple(sizes.formula(each.shape[-2]) for each in given)
            if not (is_plain and causal(module, mask, lengths)):
                continue
            node.update_kwarg("is_causal", True)
        node.update_kwarg("attn_mask", None)
        keep_layout(node)
        dropped = True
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
            result = example_of(node)
            width = sizes.example(result.shape[-1])
            if torch_private.mask_changes_attention(width, result.dtype, result.device):
                return True
    return False
