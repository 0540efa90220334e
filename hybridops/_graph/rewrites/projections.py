"""Joins, in Dynamo's graph, the small layers that make attention's inputs from one tensor.

    q = linear(x, a)            w = cat([a, b, ...])
    k = linear(x, b)     ->     qk = linear(x, w[: 2 * n])
                                q, k = qk[..., :n], qk[..., n:]

The weights are copied at every call, those of several layers in one launch. With gradients, joining
those too would cost about what this saves.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from hybridops._base import graphs, sizes
from hybridops._graph.rewrites.nodes import example_of, insert, word_of
from hybridops._graph.rewrites.written_attention import written_attention
from hybridops._ops.common.patterns import is_readable
from hybridops._runtime import torch_private

# In elements of one weight, and of all that are copied together; in rows; in multiplications.
_LARGEST, _MOST_COPIED, _FEWEST_ROWS, _MOST_WORK = 1 << 20, 1 << 23, 64, 1 << 33

Layers = Sequence[Any]


def _is_small(layer: Any) -> bool:
    given = layer.args
    x, weight, *_ = tensors = example_of(given)
    y, own = example_of(layer), [each for each in given[1:] if each is not None]
    are_inputs = all(each.op == "placeholder" and graphs.only_user(each) for each in own)
    if not (are_inputs and is_readable(*tensors) and weight.dim() == 2) or y.requires_grad:
        return False
    is_narrow = y.itemsize == 2 and all(each.dtype == y.dtype for each in (x, *example_of(own)))
    if not (is_narrow and sizes.are_fixed(*weight.shape)) or torch_private.version_of(x):
        return False
    rows, count = sizes.example_count(y) // len(weight), sizes.example_count(weight)
    has_vectors = len(weight) % 8 == 0 and all(
        example_of(e).shape == weight.shape[:1] for e in own[1:]
    )
    return has_vectors and count <= _LARGEST and _FEWEST_ROWS <= rows <= _MOST_WORK // count


def _layer_behind(node: Any) -> Node | None:
    """If its result is only split into heads, so that its strides reach nothing but attention."""
    while word_of(node) in ("transpose", "permute") and graphs.only_user(node):
        node = node.args[0]
    if word_of(node) not in ("view", "reshape", "unflatten") or not graphs.only_user(node):
        return None
    layer = node.args[0]
    if word_of(layer) != "linear" or layer.kwargs or not graphs.only_user(layer):
        return None
    before, after = example_of((layer, node))
    is_split = sizes.are_same(before.shape[:-1], after.shape[:-2]) and before.dtype == after.dtype
    return layer if is_split and _is_small(layer) else None


def _bias(layer: Node) -> Any:
    return (*layer.args, None)[2]


def _groups(module: GraphModule) -> Iterator[Layers]:
    for node in module.graph.nodes:
        if node.target in (F.scaled_dot_product_attention, written_attention):
            found: dict[Any, list[Node]] = {}
            for layer in sorted({*filter(None, map(_layer_behind, node.args[:3]))}):
                found.setdefault((layer.args[0], _bias(layer) is None), []).append(layer)
            yield from (each for each in found.values() if len(each) > 1)


def _join(batch: Sequence[Layers]) -> None:
    every = [layer for group in batch for layer in group]
    terms = [[each.args[1] for each in every], [*map(_bias, every)]]
    wholes, end = [insert(min(every), torch.cat, e) for e in terms if e[0] is not None], 0
    for group in batch:
        widths = [len(example_of(each.args[1])) for each in group]
        rows = slice(end, end := end + sum(widths))
        own = (insert(group[0], operator.getitem, each, rows) for each in wholes)
        joined, start = insert(group[0], F.linear, group[0].args[0], *own), 0
        for layer, width in zip(group, widths, strict=True):
            columns = ..., slice(start, start := start + width)
            layer.target, layer.args = operator.getitem, (joined, columns)


def join_projections(module: GraphModule) -> None:
    batches: dict[Any, list[list[Layers]]] = {}
    for group in _groups(module):
        weight = example_of(group[0].args[1])
        # One that wants a gradient is read without one, and so the copy must be made there too.
        wants = any(x.requires_grad for e in group for x in example_of(e.all_input_nodes[1:]))
        kind = weight.shape[1], weight.dtype, weight.device, _bias(group[0]) is None, wants
        alike = batches.setdefault(kind, [[]])
        weights = (example_of(each.args[1]) for own in (*alike[-1], group) for each in own)
        if sum(each.numel() for each in weights) > _MOST_COPIED:
            alike.append([])
        alike[-1].append(group)
    for batch in (each for alike in batches.values() for each in alike):
        _join(batch)
    if batches:
        module.recompile()
