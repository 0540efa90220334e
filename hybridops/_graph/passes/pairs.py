"""Gives one spelling to taking a last dimension apart in two, and to putting it together again.

An expression can do both, so a rotary embedding is one kernel however it is written.

    a, b = x[..., 0::2], x[..., 1::2]         v = view(x, [..., -1, 2])
    y = stack([-b, a], -1)              ->    y = pair(-v[..., 1:], v[..., :1])
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, is_tensor, kind_of, value
from hybridops._graph.fusion.calls import is_covered, is_elementwise

# In calls: how far back two pieces may have their common source.
_NEAR = 12
_TAKING = {"slice_backward": "slice", "slice_scatter": "slice"}
_TAKING |= {"select_backward": "select", "select_scatter": "select"}


def _cut(kind: Any, whole: Tensor, dim: Any = 0, *where: Any) -> tuple[int, bool] | None:
    """If such a call takes half of the last dimension: which, and whether the two alternate."""
    size: Any = sizes.formula(whole.shape[-1]) if whole.dim() else None
    is_even = type(size) is int and size % 2 == 0 and dim in (-1, whole.dim() - 1)
    if not (is_even and where and all(type(each) is int or each is None for each in where)):
        return None
    places = range(size)
    if kind == "select":
        return (places[where[0]], True) if size == 2 else None
    taken = places[slice(*where, *[None] * (3 - len(where)))]
    halves = places[: size // 2], places[size // 2 :], places[::2], places[1::2]
    return (halves.index(taken) % 2, halves.index(taken) > 1) if taken in halves else None


def _has_two_rows(x: Tensor, dim: int) -> bool:
    """Whether that is its last dimension but one, and has a size of two."""
    is_there = x.dim() > 1 and dim in (-2, x.dim() - 2)
    return is_there and sizes.formula(x.shape[-2]) == 2 and sizes.are_fixed(x.shape[-1])


def _half(place: Node, x: Node, side: int, alternates: bool) -> Node:
    """If the halves alternate, it has a last dimension of size 1."""
    *outer, size = value(x).shape
    if alternates:
        x, size = insert(place, aten.view.default, x, [*outer, size // 2, 2]), 2
    return insert(place, aten.slice.Tensor, x, -1, side * size // 2, (side + 1) * size // 2)


def _shaped(place: Node, x: Node, like: Tensor) -> Node:
    is_so = sizes.are_same(value(x).shape, like.shape)
    return x if is_so else insert(place, aten.view.default, x, [*like.shape])


def _taken(node: Any) -> Node | None:
    """A half, if the call takes one in another spelling."""
    call, kind = node, kind_of(node)
    where: tuple[Any, ...]
    if kind is operator.getitem:
        call, number = node.args
        if kind_of(call) not in ("split", "split_with_sizes", "unbind") or len(value(call)) != 2:
            return None
        kind, where = "select", ((*call.args[1:], 0)[0], number)
        if kind_of(call) != "unbind":
            size = sizes.formula(value(call)[0].shape[-1])
            kind, where = "slice", ((*call.args[2:], 0)[0], *((None, size), (size, None))[number])
    elif kind in ("slice", "select") and graphs.side_of(node) is None:
        where = node.args[1:]
    else:
        return None
    whole = call.args[0]
    if kind == "select" and _has_two_rows(x := value(whole), where[0]):
        if type(where[1]) is not int or not sizes.are_same(
            [x.stride(-2)], [x.shape[-1] * x.stride(-1)]
        ):
            return None
        return _half(node, _shaped(node, whole, x.flatten(-2)), where[1] % 2, False)
    cut = _cut(kind, value(whole), *where)
    return cut and _shaped(node, _half(node, whole, *cut), value(node))


def _put(node: Any) -> Node | None:
    """A pair, if the call puts one half into a tensor or beside zeros."""
    (first, second, *where), like = node.args, value(node)
    is_dense = sizes.lie_alike(like, graphs.in_order(like, sizes.order_of(like)))
    if not (is_dense and (cut := _cut(_TAKING[kind_of(node)], like, *where))):
        return None
    half = like.new_empty([*like.shape[:-1], like.shape[-1] // 2, *[1] * cut[1]])
    own = _shaped(node, second if is_tensor(second) else first, half)
    if is_tensor(second) and kind_of(first) not in ("empty", "empty_like", "new_empty"):
        other = _half(node, first, 1 - cut[0], cut[1])
    else:
        other = graphs.insert_filled(node, half, 0)
    if value(own).dtype != like.dtype:
        return None
    return _shaped(node, insert(node, graphs.pair, *(own, other)[:: 1 - 2 * cut[0]]), like)


def _made_from(piece: Node) -> set[Node]:
    """The tensors of at least its size from which elementwise calls and views lead to it."""
    found = latest = {piece}
    for _ in range(_NEAR):
        open_ones = (each for each in latest if graphs.is_view(each) or is_elementwise(each))
        given = {each for node in open_ones for each in node.all_input_nodes if is_tensor(each)}
        least = sizes.example_count(value(piece))
        latest = {each for each in given - found if sizes.example_count(value(each)) >= least}
        found = found | latest
    return found


def _joined(node: Any) -> Node | None:
    """A pair, for a `cat` of halves that one kernel can make. Others are better written apart."""
    like, pieces, dim = value(node), node.args[0], (*node.args, 0)[1]
    is_last = dim in (-1, like.dim() - 1) and sizes.are_fixed(like.shape[-1])
    if len(pieces) != 2 or not (is_last or _has_two_rows(like, dim)):
        return None
    first, second = map(value, pieces)
    if not (sizes.are_same(first.shape, second.shape) and first.dtype == second.dtype):
        return None
    ours, theirs = map(_made_from, pieces)
    inner = (each for each in ours | theirs if kind_of(each) is graphs.pair)
    if not ours & theirs or any(sizes.are_same(value(e).shape, first.shape) for e in inner):
        return None
    return _shaped(node, insert(node, graphs.pair, *pieces, like=like if is_last else None), like)


def _parts(place: Node, z: Any) -> Sequence[Node]:
    """The real and the imaginary one."""

    def times(a: Node, b: Node) -> Node:
        return insert(place, aten.mul.Tensor, a, b)

    if kind_of(z) in (graphs.copy, "clone", "_conj"):
        real, imaginary = _parts(place, z.args[0])
        is_negated = kind_of(z) == "_conj"
        return real, insert(place, aten.neg.default, imaginary) if is_negated else imaginary
    if _is_product(z):
        (a, b), (c, d) = (_parts(place, each) for each in z.args)
        real = insert(place, aten.sub.Tensor, times(a, c), times(b, d))
        return real, insert(place, aten.add.Tensor, times(a, d), times(b, c))
    is_view = kind_of(z) == "view_as_complex"
    both = z.args[0] if is_view else insert(place, aten.view_as_real.default, z)
    return [_half(place, both, side, False) for side in (0, 1)]


def _is_product(z: Any) -> bool:
    def is_plain(x: Any) -> bool:
        if kind_of(x) in (graphs.copy, "clone", "_conj"):
            return is_plain(x.args[0])
        return is_tensor(x) and value(x).dtype == torch.complex64 and not value(x).is_conj()

    is_alone = kind_of(z) == "mul" and graphs.only_user(z)
    return bool(
        is_alone and all(is_plain(e) and value(e).device == value(z).device for e in z.args)
    )


def _multiplied(node: Any) -> Node | None:
    """A product of complex numbers, in real ones."""
    if not _is_product(node.args[0]):
        return None
    return insert(node, graphs.pair, *_parts(node, node.args[0]), like=value(node))


def _respelled(node: Node) -> Node | None:
    if (kind := kind_of(node)) == "view_as_real":
        return _multiplied(node)
    if not is_covered(node) or node.kwargs:
        return None
    return _joined(node) if kind == "cat" else _put(node) if kind in _TAKING else _taken(node)


def pair_halves(graph: Graph) -> None:
    for node in tuple(graph.nodes):
        if same := _respelled(node):
            graphs.replace(node, same)
    graphs.erase_unused(*graph.nodes)
