"""Specialises backward on the gradients that arrive. Zeros in the place of the others would cost
time, and would turn the infinite slope of an unused result into NaN.

    ga = g1 * 2
    gb = g2 / sqrt(x)       ->    gx = g1 * 2        if g2 does not arrive
    gx = ga + gb
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import kind_of, value
from hybridops._graph.passes.assembly import assembled


def sources_of(graph: Graph, tangents: Sequence[Node]) -> dict[Node, frozenset[int]]:
    """For each node, the places of the tangents that it depends on."""
    found = {each: frozenset({place}) for place, each in enumerate(tangents)}
    for node in graph.nodes:
        found.setdefault(node, frozenset().union(*map(found.__getitem__, node.all_input_nodes)))
    return found


def _rest_of(node: Any, zeros: Collection[Node]) -> Node | None:
    """The term that is left of a sum, or of a product with an addend."""
    is_sum = kind_of(node) == "add" and not node.kwargs
    rest = node.args[node.args[0] in zeros] if is_sum else node.kwargs.get("addend")
    if not (graphs.is_tensor(rest) and graphs.is_tensor(node)) or rest in zeros:
        return None
    own, like = value(rest), value(node)
    is_whole = own.dtype == like.dtype and sizes.are_same(own.shape, like.shape)
    return rest if is_whole and sizes.lie_alike(own, like) else None


def specialize(graph: Graph, tangents: int, missing: Collection[int]) -> None:
    sources = sources_of(graph, graph.find_nodes(op="placeholder")[-tangents:])
    zeros = {node for node, own in sources.items() if own and own.issubset(missing)}
    # The pieces of a tensor that is needed must be written, also those that are zeros.
    for node in reversed(graph.nodes):
        if kind_of(node) is assembled and node not in zeros:
            zeros.difference_update(node.args)
    for node in tuple(graph.nodes):
        absent = [each for each in node.all_input_nodes if each in zeros]
        if node.op == "output":
            gradients: Any = node.args[0]
            node.args = ([None if each in zeros else each for each in gradients],)
        elif absent and node not in zeros:
            if rest := _rest_of(node, zeros):
                node.replace_all_uses_with(rest)
                continue
            for each in absent:
                node.replace_input_with(each, graphs.insert_filled(node, value(each), 0))
    graphs.erase_unused(*graph.nodes)
