"""Drops every copy, works the strides out anew, and copies only where a pin or a view needs it.

So a layout that one of our kernels keeps goes on through the graph. Here x is channels-last:

    h = copy(group_norm(x), contiguous)           h = group_norm(x)
    y = convolution(pin(silu(h), last))     ->    y = convolution(silu(h))
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hybridops._base import graphs, sizes
from hybridops._base.graphs import is_tensor, kind_of, value
from hybridops._base.tensors import empty_in_layout
from hybridops._graph.fusion.calls import is_elementwise
from hybridops._runtime.torch_private import share_memory

# In calls.
_LONG = 64


def _wanted_by_all(node: Node) -> Any:
    """The layout at which all of its users are pinned, if there is one."""
    pinned = [value(each) for each in node.users if kind_of(each) is graphs.pin]
    agree = len(pinned) == len(node.users) and all(sizes.lie_alike(e, pinned[0]) for e in pinned)
    return pinned[0] if pinned and agree else None


def _made_from_rows(graph: Graph) -> set[Node]:
    """The sums along a last dimension, and what is computed from them element by element."""
    found: set[Node] = set()
    for node in graph.nodes:
        if kind_of(node) == "sum":
            if graphs.summed_dimensions(node) == (value(node.args[0]).dim() - 1,):
                found.add(node)
        elif not found.isdisjoint(node.all_input_nodes) and is_elementwise(node):
            found.add(node)
    return found


def _gathers_rows(copy: Node) -> bool:
    last = (value(copy).dim() - 1,)
    return sizes.order_of(value(copy))[-1:] == last != sizes.order_of(value(copy.args[0]))[-1:]


def _outliving(graph: Graph) -> set[Node]:
    """The copies of a part that forward still reads long after the whole could have been freed."""
    places = {e: i for i, e in enumerate(graph.nodes) if not e.meta.get("is_backward")}

    def outlives(copy: Node) -> bool:
        whole = graphs.root_of(copy.args[0])
        is_part = sizes.example_count(value(copy)) < sizes.example_count(value(whole))
        own, others = ([places.get(e, 0) for e in graphs.readers(x)] for x in (copy, whole))
        return is_part and whole.op != "placeholder" and max(own, default=0) > max(others) + _LONG

    return {each for each in places if kind_of(each) is graphs.copy and outlives(each)}


def _leads(node: Any, like: Tensor) -> bool:
    """Whether it has a layout to pass on to a result of that shape."""
    if not (is_tensor(node) and sizes.are_same(value(node).shape, like.shape)):
        return False
    steps = zip(like.shape, value(node).stride(), strict=True)
    return all(sizes.is_one(size) or sizes.example(step) for size, step in steps)


def _of_its_neighbours(node: Node, depth: int = 4) -> Any:
    """The layout that its elementwise users have from elsewhere, if there is one."""
    like = value(node)
    for user in node.users:
        if kind_of(user) is graphs.pin:
            return value(user)
        if is_elementwise(user) and sizes.are_same(value(user).shape, like.shape):
            others = (e for e in user.all_input_nodes if e is not node and _leads(e, like))
            if other := next(others, None):
                return value(other)
            if depth and (found := _of_its_neighbours(user, depth - 1)) is not None:
                return found
    return None


def _preferred(node: Node, is_ours_to_lay_out: Callable[[Node], bool]) -> Sequence[int] | None:
    """For a call whose arguments do not settle its layout, the order that saves a copy."""
    if is_ours_to_lay_out(node):
        wanted = _wanted_by_all(node)
        return _read_as_rows(node) if wanted is None else sizes.order_of(wanted)
    is_free = is_elementwise(node) and not any(_leads(e, value(node)) for e in node.all_input_nodes)
    wanted = _of_its_neighbours(node) if is_free else None
    return None if wanted is None else sizes.order_of(wanted)


def _read_as_rows(node: Node) -> Sequence[int] | None:
    """The order in which it is copied, if it is only permuted and then copied."""
    order: Sequence[int] = range(value(node).dim())
    while kind_of(user := graphs.only_user(node)) in graphs.PERMUTATIONS and user:
        node, order = user, [order[each] for each in graphs.permutation_of(user)]
    is_copied = kind_of(user) is graphs.copy
    return [order[each] for each in graphs.arguments(user)[1]] if is_copied else None


def _reforecast(node: Node) -> None:
    graphs.evaluate(node)
    source: Any = node.args[0] if kind_of(node) in graphs.RESHAPES else None
    if source and not share_memory(value(node), value(source)):
        node.update_arg(0, graphs.insert_copy(node, source, range(value(source).dim())))
        graphs.evaluate(node)


def _channels_last(like: Any) -> Any:
    return like if like is None or like.dim() < 3 else empty_in_layout(like, like.shape, True)


def choose_layouts(
    graph: Graph, mutated: Collection[Node], is_ours_to_lay_out: Callable[[Node], bool]
) -> None:
    """A copy of an input that is `mutated` holds its earlier values, and so stays. So does one
    that saves memory, and one that makes the rows of a norm or a softmax contiguous, because more
    of those tend to follow.
    """
    stale, by_rows, saving = set[Node](), _made_from_rows(graph), _outliving(graph)
    for node in tuple(graph.nodes):
        kind, before = kind_of(node), value(node)
        source: Any = node.args[0] if node.args else None
        if kind is graphs.copy:
            node.meta["frees_its_source"] = node in saving
            is_needed = node in saving or graphs.root_of(source) in mutated
            if not (is_needed or (node in by_rows and _gathers_rows(node))):
                stale.update(() if sizes.lie_alike(before, value(source)) else node.users)
                node.replace_all_uses_with(source)
            continue
        if kind is graphs.pin:
            if not sizes.lie_alike(before, value(source)):
                source = graphs.insert_copy(node, source, sizes.order_of(before))
                node.update_arg(0, source)
            if not node.meta["is_binding"] and sizes.lie_alike(before, value(source)):
                node.replace_all_uses_with(source)
            continue
        if node.meta.get("is_turned"):
            node.meta["val"] = map_aggregate(before, _channels_last)
        elif order := _preferred(node, is_ours_to_lay_out):
            node.meta["val"] = graphs.in_order(before, order)
        elif node in stale and kind not in (None, "copy_"):
            _reforecast(node)
        if value(node) is not before and not (
            is_tensor(node) and sizes.lie_alike(before, value(node))
        ):
            stale.update(node.users)
    graphs.erase_unused(*graph.nodes)
