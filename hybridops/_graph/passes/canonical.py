"""Gives each thing one spelling, so that the later passes know few.

n = sym_size(x, 0)
y = _to_copy(detach(x), dtype=float32)        y = cast(x, float32)
z = view(clone(y), [n, -1])             ->    z = reshape(copy(y), [s0, -1])
w = ones_like(z)                              w = filled([s0, 8], 1)
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, kind_of, value
from hybridops._dispatch.operators import REGISTERED
from hybridops._graph.symbols import SYMBOLIC, Symbols
from hybridops._runtime.torch_private import without_dispatch_modes


def _literal(tensor: Node) -> Any:
    """The number in a tensor that the code makes of one, as `x[0] = 1` does. Or else the node."""
    constant = tensor.meta.get("constant")
    if constant is None or constant.numel() != 1 or constant.is_complex():
        return tensor
    with without_dispatch_modes():
        return constant.item()


# For each op that makes a constant: its value, from its arguments.
_CONSTANTS: dict[str, Callable[[Sequence[Any]], Any]] = {
    "lift_fresh_copy": lambda a: _literal(a[0]),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], lambda _: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda _: 1),
    **dict.fromkeys(["full", "full_like", "new_full", "fill", "scalar_tensor"], lambda a: a[-1]),
}
# For each op that puts a slice into a larger tensor: the place of that among its arguments.
_OF_A_SLICE = {"slice_backward": 0, "slice_scatter": 1}


def _draw_booleans(like: Tensor, order: Sequence[int], chance: float) -> Tensor:
    """ATen's functional form draws in another order than `bernoulli_`, for which it stands."""
    return graphs.in_order(like, order).bernoulli_(chance)


def _fold_size(node: Node) -> None:
    def folded(argument: Node) -> Any:
        return value(node) if argument is node else argument

    for user in tuple(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), folded)


def _is_on_its_device(node: Node, source: Any) -> bool:
    is_plain = not node.kwargs.get("pin_memory") and value(node).layout == torch.strided
    return (
        is_plain
        and value(source).layout == torch.strided
        and value(source).device == value(node).device
    )


def _as_copy(node: Node, source: Any) -> Node:
    """`source` in the shape, the dtype and the layout of `node`."""
    like = value(node)
    if not sizes.are_same(value(source).shape, like.shape):
        source = insert(node, aten.expand.default, source, list(like.shape))
    if value(source).dtype != like.dtype:
        source = insert(node, graphs.cast, source, like.dtype)
    return graphs.insert_copy(node, source, sizes.order_of(like))


def _is_whole(part: Node, node: Node) -> bool:
    return sizes.are_same(value(part).shape, value(node).shape) and _is_on_its_device(node, part)


def _respelled(node: Node) -> Any:
    """What takes its place, if anything."""
    kind, args = kind_of(node), graphs.arguments(node)
    if kind in ("detach", "alias"):
        return args[0]
    if kind in ("clone", "_to_copy") and _is_on_its_device(node, args[0]):
        is_lazy = value(args[0]).is_neg() or value(args[0]).is_conj()
        return None if is_lazy else _as_copy(node, args[0])
    if (
        kind == "copy"
        and value(args[1]).dim() <= value(node).dim()
        and _is_on_its_device(node, args[1])
    ):
        return _as_copy(node, args[1])
    if kind == "stack" and _is_on_its_device(node, node):
        tensors, dim = args[0], (*args, 0)[1]
        parts = [insert(node, aten.unsqueeze.default, each, dim) for each in tensors]
        return insert(node, aten.cat.default, parts, dim, like=value(node))
    if node.target in (aten.max.default, aten.min.default):
        return insert(node, getattr(aten, f"a{kind}").default, args[0], like=value(node))
    if kind == "constant_pad_nd" and not any(map(sizes.formula, args[1])):
        return _as_copy(node, args[0])
    if kind in _OF_A_SLICE and _is_whole(part := args[_OF_A_SLICE[kind]], node):
        return _as_copy(node, part)
    if kind in _CONSTANTS and _is_on_its_device(node, node):
        number = _CONSTANTS[kind](args)
        if kind_of(number) is graphs.filled and value(number).dtype == value(node).dtype:
            number = number.args[2]
        return None if isinstance(number, Node) else graphs.insert_filled(node, value(node), number)
    if kind is operator.getitem and kind_of(source := args[0]) == "_foreach_mul":
        listed, factor = source.args
        return listed[args[1]] if type(factor) is int and factor == 1 else None
    return None


def _continue_cats(graph: Graph) -> None:
    """cat([a, b, c]) becomes cat([ab, c]), if an earlier ab = cat([a, b]) is there."""
    earlier: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        (*others, last), dim = graphs.arguments(node)[0], node.args[1:]
        kind = dim, value(node).dtype, node.meta.get("checkpoint"), node.meta.get("is_backward")
        if start := earlier.get((kind, *others)):
            node.update_arg(0, [start, last])
        earlier[kind, *others, last] = node


def _call_directly(node: Node) -> None:
    """A program calls the function behind one of our ops, which names its arguments and always
    gives a tuple.
    """
    op, users = REGISTERED[node.target], [*node.users]
    node.target, node.args, node.kwargs = (
        op.function,
        (),
        dict(zip(op.names, node.args, strict=True)),
    )
    if graphs.is_tensor(node):
        node.meta["val"] = (value(node),)
        only = insert(node.next, operator.getitem, node, 0)
        only.meta |= node.meta | {"val": value(only)}
        for user in users:
            user.replace_input_with(node, only)


def canonicalize(graph: Graph, symbols: Symbols) -> None:
    for node in tuple(graph.nodes):
        made = value(node)
        node.meta["is_sized"] = symbols.tell(made)
        if isinstance(made, SYMBOLIC) and node.meta["is_sized"]:
            _fold_size(node)
        elif node.target is aten.bernoulli.p and not node.kwargs:
            node.target, node.args = (
                _draw_booleans,
                (node.args[0], sizes.order_of(made), node.args[1]),
            )
        elif node.op == "call_function" and node.target in REGISTERED:
            _call_directly(node)
        elif node.meta["is_sized"] and (same := _respelled(node)):
            node.replace_all_uses_with(same)
    graphs.erase_unused(*graph.nodes)
    _continue_cats(graph)
