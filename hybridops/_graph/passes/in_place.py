"""Changes a tensor in place as stock did, where the graph first makes its next value apart.

next = index_copy(cache, 2, at, new)          index_copy_(cache, 2, at, new)
copy_(cache, next)                      ->
copy_(count, count + 1)                       add_to_each([count, ...], 1)
y = select_scatter(x * 2, row, 0, 3)          y = put_row(x * 2, row, 0, 3)
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import graphs
from hybridops._base.graphs import aten, insert, kind_of, value
from hybridops._runtime.torch_private import add_to_each

_SCATTERS = "index_put", "index_copy", "index_add", "scatter", "scatter_add"


def _is_kept(node: Node) -> bool:
    """Whether its memory outlasts the call."""
    return any(each.op == "output" for each in graphs.readers(node))


def update_in_place(graph: Graph) -> None:
    counters: dict[int, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        state, fresh = node.args[:2]
        if (
            set(state.users) != {node, fresh}
            or node.users
            or fresh.args[:1] != (state,)
            or _is_kept(fresh)
        ):
            continue
        others = graphs.nodes_in((fresh.args[1:], fresh.kwargs))
        is_count = kind_of(fresh) == "add" and type(fresh.args[1]) is int and not fresh.kwargs
        if is_count and len(fresh.users) == 1 and value(state).dim() == 0:
            counters.setdefault(fresh.args[1], []).append(state)
        elif kind_of(fresh) in _SCATTERS and state not in others:
            name, _, overload = fresh.target.__name__.partition(".")
            fresh.target = getattr(getattr(aten, f"{name}_"), overload)
            fresh.meta |= {"has_effect": True, "val": value(state)}
        else:
            continue
        graph.erase_node(node)
        graphs.erase_unused(fresh)
    for step, states in counters.items():
        insert(graph.output_node(), add_to_each, states, step, like=()).meta["has_effect"] = True


def put_row(whole: Tensor, row: Tensor, *where: Any) -> Tensor:
    whole.select(*where).copy_(row)
    return whole


def put_slice(whole: Tensor, part: Tensor, *where: Any) -> Tensor:
    aten.slice.Tensor(whole, *where).copy_(part)
    return whole


_PUTS = {"select_scatter": put_row, "slice_scatter": put_slice}


def _has_fresh_memory(node: Any) -> bool:
    call = node.args[0] if node.target is operator.getitem else node
    if type(kind_of(call)) is str:
        return not (graphs.is_view(call) or graphs.has_effect(call))
    return "fusion" in call.meta or kind_of(call) in (graphs.filled, *_PUTS.values())


def scatter_in_place(graph: Graph) -> None:
    """A loop that fills a tensor would copy all of it at each step. The order must be final."""
    for node in [each for each in graph.nodes if kind_of(each) in _PUTS and not each.kwargs]:
        whole, part = graphs.arguments(node)[:2]
        while kind_of(whole) in graphs.REARRANGEMENTS:
            whole = whole.args[0]
        is_free = max(graphs.readers(whole)) is node and graphs.root_of(part) is not whole
        if is_free and _has_fresh_memory(whole):
            node.target = _PUTS[kind_of(node)]
