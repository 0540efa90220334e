"""Finds one set of axes over which all the calls of a group can run, whatever views lie between.

Each dimension of each value is a run of the space's axes. A reshape only regroups those, a
permutation reorders the runs, and a value lacks the axes along which it is broadcast:

    h = x + b           x: (B * L, D)    [a0 a1] [a2]        b: (D,)    [a2]
    y = view(h) * m     y: (B, L, D)     [a0] [a1] [a2]      m: (L, 1)  [a1] []

Halves of a last dimension lack one axis of size two, and a `pair` of them has it again:

    a, b = y[..., :H], y[..., H:]       y: [a0] [a1] [p h]      a, b: [a0] [a1] [h]
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import is_tensor, kind_of, value
from hybridops._graph.fusion.calls import arguments_of, is_constant
from hybridops._ops.pointwise.expression import REDUCTIONS

_FOLLOWED = graphs.REARRANGEMENTS | {"expand"}


class Mismatch(Exception):
    """The calls have no such axes."""


class Axis:
    """Once it has `parts`, it stands for those: one that it is the same as, or two factors."""

    def __init__(self, size: Any, example: int) -> None:
        self.size, self.example = size, example
        self.parts: list[Axis] = []

    def split_off(self, inner: "Axis") -> "Axis | None":
        """The outer factor, if `inner` can be the inner one."""
        if isinstance(self.size, int) and isinstance(inner.size, int):
            size, is_whole = self.size // inner.size, self.size % inner.size == 0
        else:
            ratio: Any = self.size / inner.size
            size, is_whole = int(ratio) if ratio.is_Integer else ratio, ratio.is_integer
        if is_whole:
            self.parts = [Axis(size, self.example // inner.example), inner]
        return self.parts[0] if is_whole else None


Dimensions = list[list[Axis]]


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    return [leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis])]


def axes_in(dimensions: Dimensions) -> list[Axis]:
    return leaves(axis for each in dimensions for axis in each)


def _fresh(node: Any) -> Dimensions:
    shape = value(node).shape
    return [[] if sizes.is_one(n) else [Axis(sizes.formula(n), sizes.example(n))] for n in shape]


def _unify(first: Sequence[Axis], second: Sequence[Axis]) -> None:
    """Both are to count the same elements in the same order."""
    while (first := leaves(first)) and (second := leaves(second)):
        (*first, a), (*second, b) = first, second
        if a.size == b.size:
            a.parts = [] if a is b else [b]
        elif outer := a.split_off(b):
            first.append(outer)
        elif outer := b.split_off(a):
            second.append(outer)
        else:
            raise Mismatch
    if first or second:
        raise Mismatch


def source_of(node: Any) -> Node:
    """What it is a view of, as far as a space can follow."""
    while kind_of(node) in _FOLLOWED:
        node = node.args[0]
    assert isinstance(node, Node)
    return node


def lineage(node: Any) -> list[Node]:
    """Its source; and if that is a half, the source of the whole."""
    source = source_of(node)
    return [source] if graphs.side_of(source) is None else [source, source_of(source.args[0])]


def _regrouped(axes: list[Axis], like: Any) -> Dimensions | None:
    """As the dimensions of that tensor, if each of those is a run of them."""
    found: Dimensions = []
    for size in map(sizes.formula, like.shape):
        counts = (n for n in range(len(axes) + 1) if math.prod(e.size for e in axes[:n]) == size)
        if (count := next(counts, None)) is None:
            return None
        found, axes = [*found, axes[:count]], axes[count:]
    return found


def behind_views(node: Any, dimensions: Dimensions) -> tuple[Node, Dimensions]:
    """The same elements in what it is a view of. The host then need not make that view."""
    while kind_of(node) in graphs.REARRANGEMENTS:
        if kind_of(node) in graphs.PERMUTATIONS:
            order = graphs.permutation_of(node)
            before: Any = [dimensions[order.index(dim)] for dim in range(len(order))]
        elif (before := _regrouped(axes_in(dimensions), value(node.args[0]))) is None:
            break
        node, dimensions = node.args[0], before
    return node, dimensions


class Space:
    """That of the `members`, which are in the graph's order. Those that only read the same tensor
    are tied together by naming it among the `shared`.
    """

    def __init__(self, members: Sequence[Node], shared: Collection[Node] = ()) -> None:
        # Of each member's result. For a reduction, `taken` has those of its input.
        self.dimensions = {each: _fresh(each) for each in shared}
        self.taken: dict[Node, Dimensions] = {}
        # By a member and an argument that comes from memory: the node to read, and its dimensions.
        self.reads: dict[tuple[Node, Node], tuple[Node, Dimensions]] = {}
        self._members = set(members)
        self._pair: Axis | None = None
        for node in members:
            self._add(node)
        every = [
            *self.dimensions.values(),
            *self.taken.values(),
            *(e for _, e in self.reads.values()),
        ]
        self.axes = max(map(axes_in, every), key=len)
        for axes in map(axes_in, every):
            if len(set(axes)) < len(axes) or not set(axes) <= set(self.axes):
                raise Mismatch
        self.pair = frozenset(leaves([self._pair] if self._pair else []))
        if not self.pair.issubset(self.axes):  # the halves are those of a broadcast
            raise Mismatch

    def origin_of(self, argument: Node) -> tuple[Node, int | None]:
        """The value that it stands for here, and the side of that which it is."""
        nearest, *whole = lineage(argument)
        if nearest not in self.dimensions and whole and whole[0] in self.dimensions:
            return whole[0], graphs.side_of(nearest)
        return nearest, None

    def _paired(self, half: Dimensions) -> Dimensions:
        self._pair = self._pair or Axis(2, 2)
        return [*half[:-1], [self._pair, *half[-1]]]

    def _add(self, node: Node) -> None:
        is_reduction, is_pair = kind_of(node) in REDUCTIONS, kind_of(node) is graphs.pair
        own = _fresh(node.args[0] if is_reduction or is_pair else node)
        for argument in filter(is_tensor, arguments_of(node)):
            source = self.origin_of(argument)[0]
            if graphs.root_of(source) in self._members and source not in self._members:
                raise Mismatch
            given = self._through_views(argument) if source in self.dimensions else _fresh(argument)
            for ours, theirs in zip(reversed(own), reversed(given), strict=False):
                if theirs:
                    _unify(theirs, ours)
            if source not in self._members and not is_constant(source):
                is_shared = source in self.dimensions
                self.reads[node, argument] = (
                    (source, self.dimensions[source]) if is_shared else (argument, given)
                )
        if is_reduction:
            self.taken[node], summed = own, graphs.summed_dimensions(node)
            stays = value(node).dim() == len(own)
            own = [
                [] if dim in summed else each
                for dim, each in enumerate(own)
                if stays or dim not in summed
            ]
        self.dimensions[node] = self._paired(own) if is_pair else own

    def _through_views(self, node: Any) -> Dimensions:
        if node in self.dimensions:
            return self.dimensions[node]
        before, own = self._through_views(node.args[0]), _fresh(node)
        if kind_of(node) in graphs.PERMUTATIONS:
            return [before[each] for each in graphs.permutation_of(node)]
        if kind_of(node) in graphs.RESHAPES:
            _unify(axes_in(before), axes_in(own))
            return own
        if kind_of(node) == "slice":
            _unify(before[-1], self._paired(own)[-1])
            return [*before[:-1], own[-1]]
        before = [[]] * (len(own) - len(before)) + before
        return [theirs or ours for theirs, ours in zip(before, own, strict=True)]

    def lacked_by(self, node: Node) -> frozenset[Axis]:
        """A thread has both sides of a pair, so that axis does not count."""
        return frozenset(self.axes).difference(axes_in(self.dimensions[node]), self.pair)

    def has_pairs(self, dimensions: Dimensions) -> bool:
        return not self.pair.isdisjoint(axes_in(dimensions))

    def example_count(self, axes: Iterable[Axis] | None = None) -> int:
        return math.prod(each.example for each in (self.axes if axes is None else axes))
