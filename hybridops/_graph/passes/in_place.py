"""Changes an input in place as stock did, where the graph first makes its next value apart.

next = index_copy(cache, 2, at, new)          index_copy_(cache, 2, at, new)
copy_(cache, next)                      ->
copy_(count, count + 1)                       add_to_each([count, ...], 1)
"""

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
