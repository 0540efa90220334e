"""Drops the reshapes that fusion has left, as each costs the host half as much as a launch.

b = view(h, [8, 512, 16])
c = view(b, [4096, 16])        ->        y = product(h, w)
y = product(c, w)
"""

from typing import Any

from torch.fx import Graph

from hybridops._base import graphs, sizes
from hybridops._base.graphs import kind_of, only_user, value

VIEWS = "view", "_unsafe_view"


def shorten_reshapes(graph: Graph) -> None:
    for node in [each for each in graph.nodes if kind_of(each) in VIEWS]:
        source: Any = node.args[0]
        if kind_of(source) in VIEWS and only_user(source):
            node.update_arg(0, source.args[0])
            graph.erase_node(source)
        x, y = value(source := node.args[0]), value(node)
        is_idle = sizes.are_same((*x.shape, *x.stride()), (*y.shape, *y.stride()))
        if is_idle and not any(each.op == "output" for each in graphs.readers(node)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
