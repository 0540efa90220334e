"""Puts the gradients of a tensor's pieces side by side, where autograd pads each one and adds them.

ga = select_backward(a, [2, 8], 0, 0)
gb = select_backward(b, [2, 8], 0, 1)      ->    g = cat([a[None], b[None]])
g = ga + gb
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, is_tensor, kind_of, value
from hybridops._graph.fusion.calls import is_covered


class _Piece(NamedTuple):
    dim: int
    places: range
    term: Node


def _is_sum(node: Any) -> bool:
    if kind_of(node) != "add" or node.kwargs or not all(map(is_tensor, node.args)):
        return False
    like, terms = value(node), map(value, node.args)
    return all(e.dtype == like.dtype and sizes.are_same(e.shape, like.shape) for e in terms)


def _is_inner(node: Node) -> bool:
    """Whether it is a sum that only another one reads."""
    return _is_sum(node) and _is_sum(graphs.only_user(node))


def _terms(total: Node) -> list[Node]:
    found, waiting = [], [*graphs.arguments(total)]
    while waiting:
        if _is_inner(node := waiting.pop()):
            waiting += node.args
        else:
            found.append(node)
    return sorted(found)


def _piece(term: Any) -> _Piece | None:
    if kind_of(term) not in ("select_backward", "slice_backward") or not is_covered(term):
        return None
    dim, *where = term.args[2:]
    size: Any = sizes.formula(value(term).shape[dim])
    if not all(type(each) is int for each in (size, *where)):
        return None
    places = range(size)
    taken = places[slice(*where)] if where[1:] else range(at := places[where[0]], at + 1)
    return _Piece(dim % value(term).dim(), taken, term) if taken.step == 1 else None


def _apart(pieces: Sequence[_Piece]) -> list[_Piece]:
    """In their order, some that do not overlap, along the dimension that has most."""
    dims = [each.dim for each in pieces]
    dim, found = max(set(dims), key=dims.count), list[_Piece]()
    for each in sorted(pieces, key=lambda piece: piece.places.start):
        if each.dim == dim and (not found or found[-1].places.stop <= each.places.start):
            found.append(each)
    return found


def _joined(total: Node, pieces: Sequence[_Piece]) -> Node:
    like, dim, parts, reached = value(total), pieces[0].dim, list[Node](), 0

    def add_zeros(end: int) -> None:
        if reached < end:
            parts.append(graphs.insert_filled(total, like.narrow(dim, reached, end - reached), 0))

    for _, places, term in pieces:
        add_zeros(places.start)
        part, is_row = graphs.arguments(term)[0], kind_of(term) == "select_backward"
        parts.append(insert(total, aten.unsqueeze.default, part, dim) if is_row else part)
        reached = places.stop
    add_zeros(sizes.formula(like.shape[dim]))
    return insert(total, aten.cat.default, parts, dim)


def join_gradients(graph: Graph) -> None:
    for total in [each for each in graph.nodes if _is_sum(each) and not _is_inner(each)]:
        terms = _terms(total)
        pieces = [*filter(None, map(_piece, terms))]
        if pieces and len(pieces := _apart(pieces)) > 1:
            made = _joined(total, pieces)
            for each in pieces:
                terms.remove(each.term)
            for term in terms:
                made = insert(total, aten.add.Tensor, made, term)
            graphs.replace(total, made)
            graphs.erase_unused(total)
