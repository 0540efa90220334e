"""Pins the strides that stock has, wherever something could depend on them.

That is at the outputs and at PyTorch's ops. Between the pins, the layout is ours to choose. A pin
goes on the tensor that owns the memory, so that the views of that come out as stock's too.

    y = x * 2                    y = x * 2
    z = mm(t(y), w)        ->    z = mm(t(pin(y)), w)
    return z                     return pin(z)
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, is_tensor, is_view, kind_of, root_of, value

# The views that can be taken of any strides, if need be after a copy.
_PLAIN_VIEWS = graphs.REARRANGEMENTS | {
    "expand",
    "slice",
    "select",
    "split",
    "split_with_sizes",
    "unbind",
}
# Convolutions get pins of their own.
_UNPINNED = {*_PLAIN_VIEWS, *graphs.CONVOLUTIONS, graphs.pin, "copy_"}


def insert_pin(place: Node, node: Node, like: torch.Tensor, is_binding: bool) -> Node:
    """One that `is_binding` is checked again when the program runs."""
    made = insert(place, graphs.pin, node, list(like.stride()), like=like)
    made.meta["is_binding"] = is_binding
    return made


def _depends_on_strides(node: Node) -> bool:
    """Whether its values do. Random numbers are drawn in the order of memory."""
    kind = kind_of(node)
    is_random = bool(node.meta.get("is_random"))
    return type(kind) is not str or "as_strided" in kind or is_random or is_view(node)


def _saved_by_stock(graph: Graph) -> set[Node]:
    """Our ops also keep their bias, from which they can recompute an activation."""
    later = (each for each in graph.nodes if each.meta.get("is_backward") and not is_view(each))
    read = ((node, each) for node in later for each in node.all_input_nodes)
    return {root_of(each) for node, each in read if each is not node.kwargs.get("bias")}


def pin_strides(graph: Graph, inputs: int, takes_any_strides: Callable[[Node], bool]) -> None:
    """It also notes which inputs and outputs stock keeps for backward."""
    saved, given = _saved_by_stock(graph), set(graph.find_nodes(op="placeholder")[:inputs])
    for each in given:
        each.meta["is_saved_by_stock"] = each in saved

    def pinning(place: Node, is_binding: bool, is_output: bool = False) -> Callable[[Node], Node]:
        made: dict[Node, Node] = {}

        def pinned(node: Any) -> Any:
            root = root_of(node)
            is_plain = (
                is_tensor(root)
                and value(root).layout == torch.strided
                and root.meta.get("is_sized", True)
            )
            if root in given or not is_plain or (is_output and root.op == "placeholder"):
                return node
            if node not in made and node is root:
                made[node] = insert_pin(place, node, value(node), is_binding)
                made[node].meta |= {"is_output": is_output, "is_saved_by_stock": node in saved}
            elif node not in made:
                arguments = pinned(node.args[0]), *node.args[1:]
                made[node] = insert(place, node.target, *arguments, like=value(node), **node.kwargs)
                made[node].meta["is_binding"] = node.meta.get("is_binding")  # if it is a pin
            return made[node]

        return pinned

    for node in tuple(graph.nodes):
        kind = kind_of(node)
        if node.op == "output":
            outputs: Any = node.args[0]
            node.args = (
                tuple(map_arg(each, pinning(node, True, is_output=True)) for each in outputs),
            )
        elif kind and not (kind in _UNPINNED or takes_any_strides(node)):
            pinned = pinning(node, _depends_on_strides(node))
            node.args, node.kwargs = map_arg((node.args, node.kwargs), pinned)
    graphs.erase_unused(*graph.nodes)


def separate_outputs(graph: Graph) -> None:
    """Gives memory of its own to each output that has lost it to another pass."""
    owners: set[Node] = set()
    for node in graph.find_nodes(op="call_function", target=graphs.pin):
        if node.meta.get("is_output"):
            source = node.args[0]
            while kind_of(source) in graphs.REARRANGEMENTS:
                source = source.args[0]
            if source in owners or source.op != "call_function" or is_view(source):
                source = graphs.insert_copy(node, node.args[0], sizes.order_of(value(node)))
                node.update_arg(0, source)
            owners.add(source)
