"""What one kernel can do for a group of calls, and its expression."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import kind_of, value
from hybridops._graph.fusion import calls
from hybridops._graph.fusion.space import (
    Axis,
    Dimensions,
    Mismatch,
    Space,
    axes_in,
    behind_views,
    leaves,
    lineage,
)
from hybridops._ops.pointwise.expression import REDUCTIONS, Result
from hybridops._ops.pointwise.functions import FUNCTIONS
from hybridops._ops.pointwise.op import Axes, Fusion
from hybridops._ops.pointwise.schedule import LONGEST_ROW_WITH_TOTALS
from hybridops._ops.pointwise.values import Builder, Value

# More would run out of registers.
_MAX_OPERANDS, _MAX_CALLS = 20, 128
# In elements. For so few, a launch costs more than any work in it.
_SMALL = 1 << 17
# A block takes whole rows. So many fill the GPU, if each is one piece of memory, and if it is not.
_ENOUGH_ROWS = {True: 128, False: 8192}
# What is worth repeating for each element that a small value is broadcast to, and how much of it.
_CHEAP, _MAX_REPEATED = (graphs.cast, graphs.copy, "add", "sub", "rsub", "mul", "neg"), 8
_OF_TWO = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def _readers(node: Node) -> set[Node]:
    return set(graphs.readers(node))


def is_product(node: Node) -> bool:
    """Whether it is the sum in a product of a matrix and a vector."""
    return bool(node.meta.get("is_product"))


def sources_of(node: Node) -> list[Node]:
    return [e for each in calls.arguments_of(node) if graphs.is_tensor(each) for e in lineage(each)]


class Kernel:
    """Raises Mismatch unless one kernel can compute all these `members`, and it pays.

    A product, and a reduction that a member reads, run along the `rows`. Any other reduction is one
    of the `totals`.
    """

    def __init__(self, members: Sequence[Node], shared: Collection[Node] = ()) -> None:
        if len(members) > _MAX_CALLS:
            raise Mismatch
        self.members, self.shared, self.space = members, shared, Space(members, shared)
        self._inside = inside = set(members)
        self.results = [each for each in members if not _readers(each) <= inside]
        reads = {(e, *map(tuple, map(leaves, dims))): dims for e, dims in self.space.reads.values()}
        operands = *reads.values(), *(self.space.dimensions[each] for each in self.results)
        if len(operands) + sum(map(self.space.has_pairs, operands)) > _MAX_OPERANDS:
            raise Mismatch
        lacked = {each: self.space.lacked_by(each) for each in members}
        reductions = self.space.taken
        along = {lacked[e] for e in reductions if _readers(e) & inside or is_product(e)}
        self.totals = [each for each in reductions if lacked[each] not in along]
        over = {lacked[each] for each in self.totals}
        every = set(self.space.axes) - self.space.pair
        is_whole = all(every.issubset(axes_in(each)) for each in reductions.values())
        if len(along) > 1 or len(over) > 1 or not is_whole:
            raise Mismatch
        self.rows, self.summed = (next(iter(each), frozenset[Axis]()) for each in (along, over))
        if along:
            self._check_rows(next(each for each in reductions if lacked[each] in along))
        self._check_repeats(
            [e for e in members if lacked[e] and lacked[e] != self.rows and e not in reductions]
        )

    def reads_whole(self, source: Node) -> bool:
        """Whether that is in memory, and has an element for each point of the space."""
        is_large = sizes.example_count(value(source)) == self.space.example_count()
        return is_large and source not in self._inside

    @functools.cached_property
    def whole_sources(self) -> set[Node]:
        return {
            each for node in self.members for each in sources_of(node) if self.reads_whole(each)
        }

    def _check_rows(self, reduction: Node) -> None:
        count = self.space.example_count()
        length = self.space.example_count(self.rows | self.space.pair)
        x = value(reduction.args[0])
        inner = [dim for dim in sizes.order_of(x) if not sizes.is_one(x.shape[dim])][-1:]
        is_one_piece = set(inner) <= set(graphs.summed_dimensions(reduction))
        if count > _SMALL and count // length < _ENOUGH_ROWS[is_one_piece]:
            raise Mismatch
        is_held = (
            all(isinstance(each.size, int) for each in self.rows)
            and length <= LONGEST_ROW_WITH_TOTALS
        )
        if self.totals and (self.rows & self.summed or not is_held):
            raise Mismatch

    def _check_repeats(self, small: Sequence[Node]) -> None:
        """These are computed anew for each element that they are broadcast to."""
        is_cheap = len(small) <= _MAX_REPEATED and all(kind_of(each) in _CHEAP for each in small)
        if set(small) & set(self.results) or not (is_cheap or self.space.example_count() <= _SMALL):
            raise Mismatch

    @functools.cached_property
    def _exact(self) -> set[Node]:
        """The members that a step depends on. They are rounded as stock rounds them."""
        found: set[Node] = set()
        for node in reversed(self.members):
            if calls.is_step(node) or (node in found and kind_of(node) not in REDUCTIONS):
                found.update(sources_of(node))
        return found

    def _places(self, axes: Collection[Axis]) -> tuple[int, ...]:
        return tuple(sorted(map(self.space.axes.index, axes)))

    def _axes(self, dimensions: Dimensions) -> Axes:
        return tuple(tuple(map(self.space.axes.index, leaves(each))) for each in dimensions)

    def _merges_sides(self, reduction: Node) -> bool:
        before, after = self.space.taken[reduction], self.space.dimensions[reduction]
        return self.space.has_pairs(before) and not self.space.has_pairs(after)

    def _compute(self, node: Node, builder: Builder, values: dict[Node, Value]) -> Value:
        def read(argument: Node) -> Value:
            source, side = self.space.origin_of(argument)
            dtype = value(source).dtype
            if source in values:
                found = values[source]
            elif calls.is_constant(source):
                found = builder.number(source.args[2], dtype).to(dtype)
            else:
                tensor, dimensions = behind_views(*self.space.reads[node, argument])
                found = builder.input((tensor, self._axes(dimensions)), dtype)
            return found if side is None else found.side(side)

        kind, dtype = kind_of(node), value(node).dtype
        builder.is_rough = dtype.itemsize == 2 and not (node in self._exact or calls.is_step(node))
        found = calls.express(node, builder, read)
        if kind in REDUCTIONS and self._merges_sides(node):
            found = builder.apply(_OF_TWO[kind], found.side(0), found.side(1))
        if kind in REDUCTIONS and node not in self.totals:
            found = builder.add(kind, torch.float32, found)
        # Whoever reads a value from memory gets it rounded, and so must those who read it here.
        is_rounded = kind is graphs.cast or node in self._exact or node in self.results
        return found.to(dtype) if is_rounded and _readers(node) & self._inside else found

    def fusion(self) -> tuple[Fusion, list[Any], list[Any], list[Node]]:
        """With its arguments: the sizes of its axes, its scalars and its tensors."""
        builder, values = Builder(FUNCTIONS), dict[Node, Value]()
        for node in self.members:
            values[node] = self._compute(node, builder, values)
        results = [
            Result(
                values[each].place,
                value(each).dtype,
                kind_of(each) if each in self.totals else None,
            )
            for each in self.results
        ]
        targets: list[Any] = [each.args[1] for each in self.results if kind_of(each) is calls.write]
        fusion = Fusion(
            builder.expression(results),
            (
                *(axes for _, axes in builder.inputs),
                *(self._axes(self.space.dimensions[e]) for e in self.results),
            ),
            tuple(
                None if kind_of(each) is calls.write else sizes.order_of(value(each))
                for each in self.results
            ),
            self._places(self.rows),
            self._places(self.summed),
            next(iter(self._places(self.space.pair)), None),
        )
        shape = [each.size for each in self.space.axes]
        return fusion, shape, builder.scalars, [*(node for node, _ in builder.inputs), *targets]


def _halved(members: Sequence[Node]) -> set[Node]:
    """What they read halves of, if they make pairs. Every second element would be slow to read."""
    if not any(kind_of(each) is graphs.pair for each in members):
        return set()
    given = (e for each in members for e in calls.arguments_of(each) if graphs.is_tensor(e))
    return {whole for each in given for whole in lineage(each)[1:]}


def alone(node: Node) -> Kernel:
    with contextlib.suppress(Mismatch):
        return Kernel([node], sorted(_halved([node])))
    return Kernel([node])


def joined(first: Kernel, second: Kernel) -> Kernel | None:
    """If it can, it reads once what both of them read."""
    members = sorted({*first.members, *second.members})
    shared = {*first.shared, *second.shared}.difference(members)
    common = (first.whole_sources & second.whole_sources) - shared
    halved = _halved(members) - shared - set(members)
    tries = [common | halved, common, set()]
    if first.space.taken and second.space.taken:  # these may run along a small tensor of both
        ours, theirs = (
            {e for node in k.members for e in sources_of(node)} for k in (first, second)
        )
        tries.append((ours & theirs).difference(members))
    for each in dict.fromkeys(map(frozenset, tries)):
        with contextlib.suppress(Mismatch):
            return Kernel(members, sorted(shared | each))
    return None
