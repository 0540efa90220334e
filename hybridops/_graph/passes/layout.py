"""Drops every copy, works the strides out anew, and copies only where a pin or a view needs it.

So a layout that one of our kernels keeps goes on through the graph. Here x is channels-last:

    h = copy(group_norm(x), contiguous)           h = group_norm(x)
    y = convolution(pin(silu(h), last))     ->    y = convolution(silu(h))
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import is_tensor, kind_of, value
from hybridops._runtime.torch_private import share_memory


def _wanted_by_all(node: Node) -> Any:
    """The layout at which all of its users are pinned, if there is one."""
    pinned = [value(each) for each in node.users if kind_of(each) is graphs.pin]
    agree = len(pinned) == len(node.users) and all(sizes.lie_alike(e, pinned[0]) for e in pinned)
    return pinned[0] if pinned and agree else None


def choose_layouts(
    graph: Graph, mutated: Collection[Node], is_ours_to_lay_out: Callable[[Node], bool]
) -> None:
    """A copy of an input that is `mutated` holds its earlier values, and so stays."""
    stale: set[Node] = set()
    for node in tuple(graph.nodes):
        kind, before = kind_of(node), value(node)
        source: Any = node.args[0] if node.args else None
        if kind is graphs.copy and graphs.root_of(source) not in mutated:
            if not sizes.lie_alike(before, value(source)):
                stale.update(node.users)
            node.replace_all_uses_with(source)
        elif kind is graphs.pin:
            if not sizes.lie_alike(before, value(source)):
                node.update_arg(
                    0, source := graphs.insert_copy(node, source, sizes.order_of(before))
                )
            if not node.meta["is_binding"] and sizes.lie_alike(before, value(source)):
                node.replace_all_uses_with(source)
        elif is_ours_to_lay_out(node) and (wanted := _wanted_by_all(node)) is not None:
            node.meta["val"] = torch.empty_like(wanted)
        elif node in stale and kind not in (None, "copy_"):
            graphs.evaluate(node)
            if kind in graphs.RESHAPES and not share_memory(value(node), value(source)):
                node.update_arg(0, graphs.insert_copy(node, source, range(value(source).dim())))
                graphs.evaluate(node)
            if not (is_tensor(node) and sizes.lie_alike(before, value(node))):
                stale.update(node.users)
    graphs.erase_unused(*graph.nodes)
