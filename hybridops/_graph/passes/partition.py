"""Splits the graph of both directions in two, and chooses what forward saves for backward.

Elementwise values may be computed again, inside the kernel that reads them. A minimum cut finds the
fewest bytes from which that is possible. Here backward keeps x and b, and neither h nor its slope:

    h = x + b                       forward:   y = gelu(x + b)
    y = gelu(h)               ->
    gx = gelu_backward(gy, h)       backward:  gx = gelu_backward(gy, x + b)

What lies inside a checkpoint is computed again whatever it is. The product in a large gate, as in
SwiGLU, is even written again, because backward has both of its factors anyway.
"""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import networkx
import torch
from torch.fx import Graph, Node, map_arg

from hybridops._base import graphs, sizes
from hybridops._base.graphs import (
    aten,
    has_effect,
    insert,
    is_tensor,
    is_view,
    kind_of,
    nodes_in,
    root_of,
    value,
)
from hybridops._graph.fusion.calls import is_elementwise
from hybridops._graph.fusion.groups import written

# More than any model's tensors have bytes.
_DEAR = 1 << 50
# In elements.
_LARGE_GATE = 1 << 22


class Parts(NamedTuple):
    """Forward gives its outputs, and then what it saves. Backward takes that, and the tangents."""

    forward: Graph
    backward: Graph


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """These too."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def extract(inputs: Sequence[Node], steps: Iterable[Node], outputs: Any) -> Graph:
    """A graph that takes these steps in order. Whatever else one needs comes just before it."""
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"origin": node, "val": value(node)}
        copies[node].meta["is_sized"] = node.meta.get("is_sized", True)
    for step in (*steps, *nodes_in(outputs)):
        missing, waiting = set(), [step]
        while waiting:
            if (node := waiting.pop()) not in copies and node not in missing:
                missing.add(node)
                waiting += node.all_input_nodes
        for node in sorted(missing):
            copies[node] = graphs.append_copy(graph, node, copies.__getitem__)
            copies[node].meta["origin"] = node
    graphs.append_output(graph, map_arg(outputs, copies.__getitem__))
    return graph


def _split_off_masks(graph: Graph) -> None:
    """A ReLU's gradient needs only a boolean of its result, which may be saved in its place."""
    for node in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        gradient, y, threshold = node.args
        if is_elementwise(node) and sizes.are_same(value(y).shape, value(gradient).shape):
            # bfloat16 has float32's range, so such a copy, which may be saved anyway, will do.
            casts = (e for e in y.users if e.target is graphs.cast and e.args[1] == torch.bfloat16)
            is_relu = kind_of(y) == "relu" and value(y).dtype == torch.float32 and threshold == 0
            y = next((each for each in casts if is_relu and each < node), y)
            closed = insert(node, aten.le.Scalar, y, threshold)
            closed.meta["is_backward"] = False
            masked = insert(node, aten.masked_fill.Scalar, gradient, closed, 0, like=value(node))
            node.replace_all_uses_with(masked)
            graph.erase_node(node)


def _is_in_checkpoint(node: Node) -> bool:
    """The results of one are saved, or the next would have to repeat it too."""
    if not (region := node.meta.get("checkpoint")) or has_effect(node):
        return False
    readers = (each for each in graphs.readers(node) if not each.meta.get("is_backward"))
    is_result = any(each.meta.get("checkpoint") != region for each in readers)
    return not (is_result and is_tensor(node)) and not any(
        has_effect(each) and not is_tensor(each) for each in node.all_input_nodes
    )


def _is_gate(node: Node) -> bool:
    """Whether it is the product of two large tensors, and only matrix products read it."""
    if kind_of(node) != "mul" or node.meta.get("is_backward") or not is_elementwise(node):
        return False
    like, readers = value(node), graphs.readers(node)
    are_whole = all(is_tensor(e) and sizes.are_same(value(e).shape, like.shape) for e in node.args)
    is_large = sizes.example_count(like) >= _LARGE_GATE
    return are_whole and is_large and all(_is_product(each) for each in readers)


def _is_product(node: Node) -> bool:
    return kind_of(node) in ("mm", "addmm") or bool(node.meta.get("multiplies"))


def _await_gates(backward: Graph) -> None:
    """A weight's gradient waits, so that one kernel makes a gate's product and its gradients."""
    for node in [e for e in backward.nodes if e.op == "call_function" and _is_gate(e)]:
        others = (each for factor in node.all_input_nodes for each in graphs.readers(factor))
        last = max(filter(is_elementwise, others))
        for reader in [*graphs.readers(node)]:
            graphs.delay(reader, last)


def _cut(
    wanted: list[Node],
    late: set[Node],
    in_memory: set[Node],
    exposed: Collection[Node],
    parameters: Collection[Node],
) -> list[Node]:
    """What to save, so that the `late` nodes can have the `wanted` values."""

    def is_repeated(node: Node) -> bool:
        """A parameter in another layout would take memory that stock does not."""
        source = node.args[0] if kind_of(node) is graphs.copy else None
        return (source in parameters and source not in exposed) or _is_in_checkpoint(node)

    def is_repeatable(node: Node) -> bool:
        if is_view(node) or kind_of(node) is graphs.filled or node.op == "get_attr":
            return True
        # An equality, as in the gradient of a maximum, needs the very bits that forward had.
        readers = (
            each for each in graphs.readers(node) if each in late or each.meta.get("is_backward")
        )
        is_read_in_place = all(
            (is_elementwise(e) and kind_of(e) != "eq") or kind_of(e) == "sum" for e in readers
        )
        is_free = is_elementwise(node) and node not in in_memory and is_read_in_place
        return is_free or is_repeated(node) or _is_gate(node)

    def cost(node: Node) -> dict[str, int]:
        """Each byte is read. It may also have to be written first, or copied."""
        if is_view(node) or isinstance(value(node), tuple | list) or node.op == "get_attr":
            return {}
        size = sizes.example_bytes(value(node)) if is_tensor(node) else 0
        is_there = node in in_memory or not is_elementwise(node)
        crossings = 3 if node in exposed else 1 if is_there else 2
        return {"capacity": _DEAR if is_repeated(node) else 1 + size * crossings}

    network = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    waiting = list(wanted)
    network.add_edges_from(((each, "out"), "backward") for each in waiting)
    seen: set[Node] = set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            network.add_edge((node, "in"), (node, "out"), **cost(node))
            sources = node.all_input_nodes if is_repeatable(node) else None
            starts = ["forward"] if sources is None else [(each, "out") for each in sources]
            network.add_edges_from((each, (node, "in")) for each in starts)
            waiting += sources or ()
    before, after = networkx.minimum_cut(network, "forward", "backward")[1]
    return sorted(each for each in seen if (each, "in") in before and (each, "out") in after)


def partition(
    graph: Graph,
    inputs: int,
    mutated: Collection[Node],
    steady: Collection[Node],
    parameters: Collection[Node],
) -> Parts:
    """The inputs that are `steady` will not change before backward."""
    _split_off_masks(graph)
    placeholders = graph.find_nodes(op="placeholder")
    given, tangents = placeholders[:inputs], placeholders[inputs:]
    outputs, gradients = graphs.outputs_of(graph)
    needed = ancestors([*filter(has_effect, graph.nodes), *nodes_in(outputs), *given])
    steps = [each for each in graph.nodes if each in needed]
    if not tangents:
        return Parts(extract(given, steps, (outputs, [])), extract([], [], []))

    # What needs no tangent could be computed in forward, if it is cheap.
    early = set(needed)
    for node in graph.nodes:
        is_cheap = is_view(node) or is_elementwise(node) or node.target is operator.getitem
        if is_cheap and early.issuperset(node.all_input_nodes):
            early.add(node)
    late = ancestors(nodes_in(gradients)) - early
    # A cast that fusion has added for one reader has no origin.
    results = written(extract(given, steps, outputs))
    in_memory = {each.meta["origin"] for each in results if "origin" in each.meta}
    # The user may change these in place, as stock does not keep them.
    pins = filter(lambda each: each.meta.get("is_output"), needed)
    exposed = {root_of(each) for each in (*given, *pins) if not each.meta["is_saved_by_stock"]}
    exposed = exposed.difference(steady).union(mutated)

    wanted = [each for node in sorted(late) for each in node.all_input_nodes] + nodes_in(gradients)
    saved = _cut([each for each in wanted if each in early], late, in_memory, exposed, parameters)
    backward = extract([*saved, *tangents], sorted(late), gradients)

    _await_gates(backward)

    kept, unchanged = list(saved), set(given).difference(mutated)
    for place, node in enumerate(saved):
        if node in exposed and is_tensor(node):
            start = node.next if node.op != "placeholder" else placeholders[-1].next
            kept[place] = graphs.insert_copy(start, node, sizes.order_of(value(node)))
            kept[place].meta["source"] = None  # no line of the user's asks for it
    # Whatever is saved is computed before any input changes. The casts of inputs come first of all.
    needed = ancestors([*needed, *kept])
    first = {each for each in kept if kind_of(each) is graphs.cast and each.args[0] in unchanged}
    steps = sorted(needed, key=lambda each: (kind_of(each) == "copy_", each not in first, each))
    return Parts(extract(given, steps, (outputs, kept)), backward)
