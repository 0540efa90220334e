"""Joins the elementwise calls and the reductions of a graph into as few kernels as it can.

    h = x + b
    y = gelu(view(h))     ->    y, s = fused(x, b)
    s = sum(y, [0])

Each call first joins those that it reads. Kernels that read the same large tensor join after that.
A kernel may run anywhere between its last input and the first reader of one of its results.
But it does not wait if its inputs would hold much memory meanwhile, as in a sum of many branches.
"""

import collections
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node, map_arg

from hybridops._base import graphs, sizes
from hybridops._base.graphs import is_tensor, is_view, kind_of, root_of, value
from hybridops._graph.fusion import calls
from hybridops._graph.fusion.kernel import Kernel, alone, is_product, joined, sources_of
from hybridops._graph.fusion.space import Mismatch, source_of
from hybridops._graph.passes.simplify import is_widening
from hybridops._ops.pointwise.op import launcher

# Kernels that only share an input join if they are within so many nodes of each other.
_NEAR = 48
# The inputs of a kernel that waits may add this share to the graph's peak, and so many bytes.
_GROWTH, _ALLOWANCE = 0.1, 8 << 20


def _is_made_on_demand(node: Node) -> bool:
    return (
        is_view(node) or kind_of(node) in (graphs.filled, calls.allocate) or node.op == "get_attr"
    )


def _widen_for_each_reader(graph: Graph) -> None:
    """A second kernel then reads the 16-bit tensor, and no float32 one is written for it."""

    def own_copy(node: Any, reader: Node) -> Node:
        source = node.args[0] if is_widening(node) else own_copy(node.args[0], reader)
        return graphs.insert(reader, node.target, source, *node.args[1:], like=value(node))

    for node in [*filter(calls.is_fusible, graph.nodes)]:
        for argument in calls.arguments_of(node):
            source = source_of(argument)
            readers = {*graphs.readers(source)} if is_widening(source) else ()
            if len(readers) > 1 and all(map(calls.is_fusible, readers)):
                node.replace_input_with(argument, own_copy(argument, node))
                graphs.erase_unused(argument)


def _joins_late(source: Node, reader: Node) -> bool:
    """A product would take the first steps of a norm that follows it, and cut that in two. A cast
    to float32 or an `abs` would add to what is written, if its own reader cannot come along.
    """
    return is_product(source) or is_widening(reader) or kind_of(reader) == "abs"


def _bytes(nodes: Iterable[Node]) -> int:
    owners = (e for e in nodes if is_tensor(e) and e.meta.get("is_sized", True) and not is_view(e))
    return sum(sizes.example_bytes(value(each)) for each in owners)


def _peak(graph: Graph) -> int:
    """In bytes, if nothing were fused. The inputs count as held throughout."""
    freed = collections.defaultdict(list)
    for node in (each for each in graph.nodes if each.op != "placeholder"):
        freed[max(graphs.readers(node), default=node)].append(node)
    changes = (step for node in graph.nodes for step in (_bytes([node]), -_bytes(freed[node])))
    return max(itertools.accumulate(changes))


class _Grouping:
    def __init__(self, graph: Graph) -> None:
        _widen_for_each_reader(graph)
        # When each node runs. The members of a kernel have the same time.
        self.times = {node: float(place) for place, node in enumerate(graph.nodes)}
        self.kernels: dict[Node, Kernel] = {}
        self._room = functools.cache(lambda: _GROWTH * _peak(graph))
        self._refused: set[tuple[Kernel, Kernel]] = set()
        for node in filter(calls.is_fusible, graph.nodes):
            with contextlib.suppress(Mismatch):
                self.kernels[node] = alone(node)
        while self._join_readers(False) or self._join_readers(True) or self._join_siblings():
            pass

    def _join_readers(self, are_late: bool) -> bool:
        every = ((source, node) for node in self.kernels for source in sources_of(node))
        pairs = (each for each in every if _joins_late(*each) == are_late)
        return any([self._join(*pair) for pair in pairs if pair[0] in self.kernels])  # noqa: C419

    def _join_siblings(self) -> bool:
        readers: dict[Node, list[Node]] = {}
        has_joined = False
        for node, kernel in tuple(self.kernels.items()):
            for source in filter(kernel.reads_whole, sources_of(node)):
                earlier = readers.setdefault(source, [])
                near = (e for e in earlier if abs(self.times[node] - self.times[e]) < _NEAR)
                has_joined |= any(self._join(each, node) for each in near)
                earlier.append(node)
        return has_joined

    def _holds_much(self, kernel: Kernel, until: float) -> bool:
        """If it waited until then, while other calls make tensors."""
        if until <= (now := self.times[kernel.members[0]]):
            return False
        read = {root_of(each) for node in kernel.members for each in calls.arguments_of(node)}
        made = (each for each in read - {*kernel.members} if each.op != "placeholder")
        held = (e for e in made if all(self.times[user] <= now for user in graphs.readers(e)))
        extra = _bytes(held) - _bytes(kernel.results) - _ALLOWANCE
        passed = (node for node, time in self.times.items() if now < time < until)
        others = (node for node in passed if node not in self.kernels)
        return extra > 0 and extra > self._room() and _bytes(others) > 0

    def _join(self, first: Node, second: Node) -> bool:
        pair = self.kernels[first], self.kernels[second]
        if pair[0] is pair[1] or pair in self._refused or first.meta.get("frees_its_source"):
            return False
        inside = {*pair[0].members, *pair[1].members}
        sources = {root_of(each) for node in inside for each in calls.arguments_of(node)} - inside
        readers = {each for node in inside for each in graphs.readers(node)} - inside
        earliest = max(
            (self.times[each] for each in sources if not _is_made_on_demand(each)), default=0.0
        )
        latest = min(map(self.times.__getitem__, readers), default=math.inf)
        time = max(self.times[first], self.times[second])
        time = time if time < latest else (max(earliest, latest - 1) + latest) / 2
        if not earliest < time < latest or any(self._holds_much(each, time) for each in pair):
            return False
        if (kernel := joined(*pair)) is None:
            self._refused.add(pair)
            return False
        self.kernels |= dict.fromkeys(inside, kernel)
        self.times |= dict.fromkeys(inside, time)
        return True


def written(graph: Graph) -> Iterator[Node]:
    """The fusible nodes that would be written to memory. This changes the graph."""
    kernels = _Grouping(graph).kernels
    return (node for node, kernel in kernels.items() if node in kernel.results)


def fuse(graph: Graph) -> Graph:
    grouping, fused, copies = _Grouping(graph), Graph(), dict[Node, Node]()

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = graphs.append_copy(fused, node, copy_of)
        return copies[node]

    for node in sorted(graph.nodes, key=grouping.times.__getitem__):
        if (kernel := grouping.kernels.get(node)) is None:
            if not _is_made_on_demand(node):
                copy_of(node)
        elif node is kernel.members[0]:
            fusion, shape, scalars, tensors = kernel.fusion()
            arguments = map_arg((value(node).get_device(), shape, scalars, *tensors), copy_of)
            call = graphs.append(fused, launcher(fusion), arguments, {"setting": None})
            call.meta["fusion"] = fusion
            call.meta["sources"] = [(e.meta.get("source"), str(kind_of(e))) for e in kernel.members]
            for place, each in enumerate(kernel.results):
                copies[each] = graphs.append(fused, operator.getitem, (call, place), {}, each.name)
                copies[each].meta["val"] = value(each)
    return fused
