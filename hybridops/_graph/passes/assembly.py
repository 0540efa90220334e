"""Lets the kernels that make the pieces of a `cat`, a `pad` or a `roll` write them into place.

a, b = g * 2, g * 3           whole = allocate([8])
y = cat([a, b])         ->    a, b = write(g * 2, whole[:4]), write(g * 3, whole[4:])
                              y = assembled(whole, a, b)

A piece that is itself assembled lies inside the whole, if its other readers can take it there. So
all layers of a DenseNet's block read one tensor.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, kind_of, value, window
from hybridops._base.tensors import gap_of
from hybridops._graph.fusion.calls import allocate, is_covered, is_fusible, write

# Each piece may take a launch, where PyTorch takes one or two for all. In bytes for each piece.
_LEAST = 1 << 19


class _Piece(NamedTuple):
    """`source` is a node or a number. Of a node, it is the part that starts at `inside`."""

    source: Any
    start: Sequence[Any]
    shape: Sequence[Any]
    inside: Sequence[Any] | None = None


def assembled(whole: Tensor, *_: Tensor) -> Tensor:
    return whole


def _with(numbers: Sequence[Any], dim: int, number: Any) -> list[Any]:
    return [*numbers[:dim], number, *numbers[dim + 1 :]]


def _of_cat(like: Tensor, tensors: Sequence[Node], dim: int = 0) -> Iterator[_Piece] | None:
    if any(value(each).dim() != like.dim() for each in tensors):
        return None
    dim %= like.dim()
    starts = itertools.accumulate((value(each).shape[dim] for each in tensors), initial=0)
    pairs = zip(tensors, starts, strict=False)
    return (_Piece(each, _with([0] * like.dim(), dim, at), value(each).shape) for each, at in pairs)


def _framed(like: Tensor, x: Node, start: Sequence[Any], number: Any) -> Iterator[_Piece]:
    """x at this place, and the number all round it."""
    inner, corner, shape = value(x).shape, [0] * like.dim(), list(like.shape)
    yield _Piece(x, start, inner)
    for dim, (at, size) in enumerate(zip(start, inner, strict=True)):
        yield _Piece(number, list(corner), _with(shape, dim, at))
        yield _Piece(
            number, _with(corner, dim, at + size), _with(shape, dim, shape[dim] - at - size)
        )
        corner[dim], shape[dim] = at, size


def _of_pad(
    like: Tensor, x: Node, widths: Sequence[Any], number: Any = 0
) -> Iterator[_Piece] | None:
    if isinstance(number, Node) or any(type(each) is not int or each < 0 for each in widths):
        return None
    return _framed(like, x, [0] * (like.dim() - len(widths) // 2) + [*widths[-2::-2]], number)


def _of_slice_gradient(
    like: Tensor, g: Node, _: Any, dim: int, start: Any, end: Any, step: Any
) -> Iterator[_Piece] | None:
    size = sizes.formula(like.shape[dim])
    if type(start) is not int or sizes.formula(step) != 1 or (start and type(size) is not int):
        return None
    at = slice(start, None).indices(size)[0] if start else 0
    return _framed(like, g, _with([0] * like.dim(), dim % like.dim(), at), 0)


def _of_roll(
    like: Tensor, x: Node, shifts: Sequence[Any], dims: Sequence[int] = ()
) -> Iterator[_Piece] | None:
    moved = {dim % like.dim(): shift for dim, shift in zip(dims, shifts, strict=False)}
    numbers = *shifts, *(sizes.formula(like.shape[dim]) for dim in moved)
    if len(moved) != len(shifts) or any(type(each) is not int for each in numbers):
        return None

    def parts(dim: int) -> list[tuple[Any, Any, Any]]:
        """Where each goes, its length, and where it comes from."""
        size = sizes.formula(like.shape[dim]) if dim in moved else like.shape[dim]
        shift = moved[dim] % size if dim in moved else 0
        return [(shift, size - shift, 0)] + [(0, shift, size - shift)] * (shift > 0)

    corners = itertools.product(*map(parts, range(like.dim())))
    return (_Piece(x, *zip(*each, strict=True)) for each in corners)


_PIECES: dict[str, Callable[..., Iterator[_Piece] | None]] = {
    "cat": _of_cat,
    "constant_pad_nd": _of_pad,
    "slice_backward": _of_slice_gradient,
    "roll": _of_roll,
}


def _pieces(node: Node) -> list[_Piece] | None:
    """Those that have elements, if it pays to write them one by one."""
    if kind_of(node) not in _PIECES or not is_covered(node, reads_empty=True) or node.kwargs:
        return None
    if (found := _PIECES[kind_of(node)](value(node), *node.args)) is None:
        return None
    pieces = [each for each in found if 0 not in map(sizes.formula, each.shape)]
    return (
        pieces
        if len(pieces) <= 2 or sizes.example_bytes(value(node)) >= _LEAST * len(pieces)
        else None
    )


def can_assemble(node: Node) -> bool:
    return _pieces(node) is not None


class _Whole(NamedTuple):
    """The `readers` take a slice of it in place. The user may change one that `is_returned`."""

    node: Node
    readers: Collection[Any]
    is_returned: bool

    def can_hold(self, part: Any, outer: Node, like: Tensor) -> bool:
        """Whether the part may be assembled right there, where it would be `like` this."""
        if not (isinstance(part, Node) and value(part).dtype == like.dtype and can_assemble(part)):
            return False

        def reads_it_there(user: Node) -> bool:
            if user.op == "output":  # it is saved for backward
                return not self.is_returned
            is_ours = kind_of(user) in self.readers and user.kwargs["x"] is part and gap_of(like)
            return bool(is_ours or is_fusible(user))

        is_once = graphs.nodes_in(outer.args).count(part) == 1
        return is_once and all(each is outer or reads_it_there(each) for each in part.users)


def _assemble(node: Node, home: _Whole, origin: Sequence[Any]) -> Node:
    """Writes its pieces into the whole, and leaves its users with a view of that."""
    written, whole = [], home.node
    for source, start, shape, inside in _pieces(node) or ():
        start = [a + b for a, b in zip(origin, start, strict=True)]
        target = insert(node, window, whole, start, list(shape))
        if not inside and home.can_hold(source, node, value(target)):
            written.append(_assemble(source, home, start))
            graphs.erase_unused(target)
            continue
        if not isinstance(source, Node):
            source = graphs.insert_filled(node, value(target), source)
        elif inside:
            source = insert(node, window, source, list(inside), list(shape))
        written.append(insert(node, write, source, target, like=value(target)))
    view = done = insert(node, assembled, whole, *written, like=value(whole))
    if not sizes.are_same(value(node).shape, value(whole).shape):
        view = insert(node, window, done, list(origin), list(value(node).shape))
    node.replace_all_uses_with(view)
    graphs.erase_unused(node)
    return done


def write_in_place(graph: Graph, readers: Collection[Any]) -> None:
    """The `readers` are the functions that read a slice of channels in place."""
    pins = graph.find_nodes(op="call_function", target=graphs.pin)
    returned = {graphs.root_of(each) for each in pins if each.meta.get("is_output")}
    # The outermost comes first, and takes in those that it is made of.
    for node in reversed([*graph.nodes]):
        if node.users and can_assemble(node):
            like = value(node)
            options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
            whole = insert(node, allocate, list(like.shape), sizes.order_of(like), **options)
            _assemble(node, _Whole(whole, readers, node in returned), [0] * like.dim())
            min(whole.users).prepend(whole)
