"""Where many layers work the same formula out of their small weights, does that once for all.

a = w1 * rsqrt(v1 + eps)            all = cat([w1, w2]) * rsqrt(cat([v1, v2]) + eps)
b = w2 * rsqrt(v2 + eps)      ->    a, b = all[:64], all[64:]
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from networkx.utils import UnionFind
from torch.fx import Graph, Node, map_arg

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, is_tensor, kind_of, value
from hybridops._graph.fusion.calls import is_elementwise

# A formula of fewer calls mostly joins the kernel that reads it. Each `cat` takes a launch too.
_FEWEST_CALLS, _FEWEST_LAYERS = 4, 8
# In elements of a weight.
_MOST = 1 << 14


def _reshaped(node: Any) -> Any:
    while kind_of(node) in graphs.RESHAPES:
        node = node.args[0]
    return node


def _formulas(graph: Graph, weights: Collection[Node]) -> list[list[Node]]:
    """The calls of each, in their order. They read nothing but weights, all of one shape."""

    def is_weight(node: Node) -> bool:
        x = value(source := _reshaped(node))
        is_fixed = source in weights and is_tensor(source) and sizes.are_fixed(*x.shape)
        return is_fixed and x.is_contiguous() and x.numel() in range(8, _MOST + 1, 8)

    joined: Any = UnionFind()
    for node in graph.nodes:
        given = node.all_input_nodes
        if not (given and all(each in joined.parents or is_weight(each) for each in given)):
            continue
        is_early = not (node.meta.get("checkpoint") or node.meta.get("is_backward"))
        is_plain = is_early and kind_of(node) is not graphs.copy and is_elementwise(node)
        if is_plain and all(value(each).shape == value(node).shape for each in given):
            joined.union(node, *(each for each in given if each in joined.parents))
    return sorted(map(sorted, joined.to_sets()))


def _operands(formula: Sequence[Node]) -> list[Node]:
    """Its weights, and then its calls."""
    read = (each for node in formula for each in node.all_input_nodes if each not in formula)
    return [*dict.fromkeys(read), *formula]


def _spelling(formula: Sequence[Node]) -> str:
    operands = _operands(formula)
    calls = [
        (e.target, map_arg((e.args, e.kwargs), lambda n: [operands.index(n)])) for e in formula
    ]
    return repr((calls, [(value(each).dtype, value(each).device) for each in operands]))


def _stack(formulas: Sequence[Sequence[Node]]) -> None:
    place, stacked = formulas[0][0], dict[Node, Node]()
    for layers in zip(*map(_operands, formulas), strict=True):
        first: Any = layers[0]
        if first not in formulas[0]:
            flat = [insert(place, aten.view.default, _reshaped(each), [-1]) for each in layers]
            stacked[first] = insert(place, aten.cat.default, flat)
            continue
        args, kwargs = map_arg((first.args, first.kwargs), stacked.__getitem__)
        whole, start = stacked.setdefault(first, insert(place, first.target, *args, **kwargs)), 0
        for formula, node in zip(formulas, layers, strict=True):
            shape = [*value(node).shape]
            part = insert(
                node, aten.slice.Tensor, whole, 0, start, start := start + math.prod(shape)
            )
            own = insert(node, aten.view.default, part, shape)
            for user in [each for each in node.users if each not in formula]:
                user.replace_input_with(node, own)


def stack_formulas(graph: Graph, mutated: Collection[Node]) -> None:
    alike: dict[str, list[list[Node]]] = {}
    for formula in _formulas(graph, {*graph.find_nodes(op="placeholder")}.difference(mutated)):
        if len(formula) >= _FEWEST_CALLS:
            alike.setdefault(_spelling(formula), []).append(formula)
    for formulas in alike.values():
        if len(formulas) >= _FEWEST_LAYERS:
            _stack(formulas)
    graphs.erase_unused(*graph.nodes)
