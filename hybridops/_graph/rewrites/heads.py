"""Finds, in Dynamo's graph, a linear layer whose many logits go to a cross-entropy.

    logits = linear(h, w)
    loss = cross_entropy(logits.float().view(-1, n), labels)    ->    loss = head_loss(h, w, labels)

That call runs between two programs. If nothing else reads the logits, they are never made. If they
are made, a new program starts with them, because a CUDA graph would have to copy them out.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from hybridops._base import graphs, sizes
from hybridops._graph.rewrites import cuts
from hybridops._graph.rewrites.nodes import example_of, factor_of, insert, is_scaling, word_of
from hybridops._ops.common.patterns import is_readable
from hybridops._ops.entropy import patterns
from hybridops._ops.entropy.head import head_loss, turned_head_loss
from hybridops._runtime import torch_private

# In logits. Fewer take little memory, and stay inside the program.
_LEAST = 1 << 25
# Before a head. Fewer would not gain by a CUDA graph.
_FEWEST_LAYERS = 8
_CASTS = "float", "to", "contiguous"
_RESHAPES = "view", "reshape", "flatten"
_TRANSPOSES = "transpose", "permute"


def _rows_taken(node: Any) -> tuple[Any, ...] | None:
    """The index, if it is a plain slice that leaves the classes whole."""
    index, rank = node.args[1], example_of(node.args[0]).dim()
    index = index if isinstance(index, tuple) else (index,)
    ends = [end for e in index if isinstance(e, slice) for end in (e.start, e.stop, e.step)]
    is_plain = all(each is ... or isinstance(each, slice) for each in index)
    if not (is_plain and all(each is None or type(each) is int for each in ends)):
        return None
    if ... not in index and len(index) < rank:
        return index
    return index[:-1] if index[-1] == slice(None) else index if index[-1] is ... else None


def _walk_back(logits: Any) -> tuple[list[Node], tuple[Any, ...], float | None] | None:
    """The calls from the loss to the layer; the rows that they take; and their soft cap."""
    steps, rows, cap = [], (...,), None
    made = example_of(logits)
    if made.dim() == 3 and word_of(logits) in _TRANSPOSES:
        if not sizes.are_same(made.mT.stride(), example_of(logits.args[0]).stride()):
            return None
        steps, logits = [logits], logits.args[0]
    elif made.dim() != 2:
        return None
    while (word := word_of(logits)) not in ("linear", "matmul"):
        if (
            not word
            or not logits.args
            or not isinstance(before := example_of(logits.args[0]), Tensor)
        ):
            return None
        own, step = example_of(logits), [logits]
        if word == "getitem" and rows == (...,) and (taken := _rows_taken(logits)) is not None:
            rows = taken
        elif word == "mul" and cap is None and (found := _soft_cap(logits)):
            step, cap = found
        elif word in _CASTS:
            if own.device != before.device or own.dtype not in (before.dtype, torch.float32):
                return None
        elif word not in _RESHAPES or rows != (...,) or own.dtype != before.dtype:
            return None
        if not sizes.are_same(own.shape[-1:], before.shape[-1:]):
            return None
        steps, logits = steps + step, step[-1].args[0]
    return [*steps, logits], rows, cap


def _soft_cap(product: Any) -> tuple[list[Node], float] | None:
    """`tanh(x / cap) * cap`"""
    curve, cap = product.args
    if word_of(curve) != "tanh" or not curve.args or word_of(ratio := curve.args[0]) != "truediv":
        return None
    is_cap = type(cap) in (int, float) and 0 < cap < torch.inf and ratio.args[1] == cap
    return ([product, curve, ratio], cap) if is_cap else None


def _layer_of(node: Any) -> Sequence[Any] | None:
    """Its input, weight and bias. The weight of a `matmul` is yet to be transposed."""
    layer = (*node.args, None)[:3]
    x, weight, bias = example_of(layer)
    if node.kwargs or not (is_readable(x, weight, bias) and x.dim() > 1 and weight.dim() == 2):
        return None
    return layer if bias is None or sizes.are_same(bias.shape, weight.shape[:1]) else None


def _stays_as_it_is(steps: Sequence[Node], layer: Sequence[Any], loss: Node) -> bool:
    """Whether nothing changes a step in place, and nothing touches the layer on the way."""
    read = [x for x in example_of(layer) if x is not None]
    node = steps[-1].next
    while node is not loss:
        given = (x for x in example_of(node.all_input_nodes) if isinstance(x, Tensor))
        if any(torch_private.share_memory(x, each) for x in given for each in read):
            return False
        node = node.next
    return not any(torch_private.version_of(example_of(each)) for each in steps)


def _is_cap_read_later(shared: Node, steps: Sequence[Node], loss: Node) -> bool:
    """Whether it is a soft cap right after the layer, which others read only after the loss."""
    is_cap = shared in steps[-4:-3] and word_of(steps[-2]) == "truediv"
    return is_cap and sum(each <= loss for each in shared.users) == 1


def _call_instead(old: Sequence[Node], function: Any, args: Any, module: str) -> None:
    """The first of the `old` values is the loss."""
    graph = old[0].graph
    with graph.inserting_before(old[0]):
        call = graph.call_function(function, args)
        call.meta = old[0].meta | {"example_value": tuple(example_of(old)), "module": module}
        call.meta["runs_eagerly"] = "linear_cross_entropy"
        for place, each in enumerate(old):
            new = graph.call_function(operator.getitem, (call, place))
            each.replace_all_uses_with(
                new, lambda user: user > call and user not in old, propagate_meta=True
            )


def _replace(loss: Any) -> bool:
    parts = patterns.parts_of(*loss.args, **loss.kwargs)
    if not (parts and patterns.is_covered(*example_of(parts[:3]))):
        return False
    logits, target, weight, options = parts
    if not (found := _walk_back(logits)) or not (layer := _layer_of(head := found[0][-1])):
        return False
    (steps, rows, cap), made, result = found, example_of(head), example_of(loss)
    shared = [each for each in steps if len(each.users) > 1]
    capped = [each for each in shared if _is_cap_read_later(each, steps, loss)]
    is_alone = not shared or (result.requires_grad and shared in ([head], capped))
    is_large = sizes.example_count(made) >= _LEAST and made.requires_grad == result.requires_grad
    if not (is_alone and is_large and _stays_as_it_is(steps, layer, loss)):
        return False
    if cuts.is_inside_a_context(loss):
        return False
    # A graph keeps tuples, but not their classes.
    form = (*options._replace(softcap=cap),), rows, made.dtype, result.dtype, bool(capped)
    function = turned_head_loss if word_of(head) == "matmul" else head_loss
    args = layer, head if shared else None, target, weight, form
    _call_instead([loss, *capped], function, args, head.meta.get("module", ""))
    for each in (loss, *steps[: len(steps) - bool(shared)]):
        each.graph.erase_node(each)
    return True


def _head_of(module: GraphModule) -> Any:
    """The last linear layer, if it makes many logits from a far smaller input."""
    layers = [each for each in module.graph.nodes if word_of(each) == "linear"]
    if not layers or layers[-1].kwargs or cuts.is_inside_a_context(head := layers[-1]):
        return None
    x, logits = (sizes.example_count(example_of(each)) for each in (head.args[0], head))
    return head if logits >= max(_LEAST, 8 * x) else None


def _scale_early(head: Any) -> None:
    """Scaled logits would otherwise be held twice. Float16 has too little range for this."""
    scaling, has_bias = head.next, (*head.args, None)[2] is not None
    is_scaled = graphs.only_user(head) is scaling and is_scaling(scaling)
    dtypes = {x.dtype for x in example_of((head, head.args[0]))}
    is_cap = word_of(graphs.only_user(scaling)) == "tanh"
    if is_scaled and not (has_bias or is_cap) and torch.float16 not in dtypes:
        head.update_arg(0, insert(head, operator.mul, head.args[0], factor_of(scaling)))
        head.meta["example_value"] = example_of(scaling)
        scaling.replace_all_uses_with(head)
        head.graph.erase_node(scaling)


def fuse_heads(module: GraphModule) -> None:
    if head := _head_of(module):
        _scale_early(head)
        count = sum(word_of(each) == "linear" for each in module.graph.nodes)
        head.meta["starts_a_piece"] = count > _FEWEST_LAYERS
    losses = module.graph.find_nodes(op="call_function", target=F.cross_entropy)
    if any([*map(_replace, losses)]) or head:
        module.recompile()
