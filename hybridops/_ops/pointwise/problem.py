"""The Problem of an expression, and how its axes are put in order for the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hybridops._base.plan import Operand, coarsely, round_up, widest_in
from hybridops._ops.pointwise.expression import Expression

Sizes = tuple[int, ...]
# An operand with more than this share of the elements decides how the work is cut.
_LARGE = 1 / 8
# In elements: a table that L2 may lose between samples, and a piece that memory delivers well.
_TABLE, _PIECE = 1 << 20, 512


class PointwiseProblem(NamedTuple):
    """The expression at each point of a space, whose axes are in two lists, each innermost last.

    A reduction runs `along` the first list. A total runs `over` the second, except for so many of
    its last axes, which are `kept`. Each operand has `strides` for both lists, with 0 where it is
    broadcast. One that is `aligned` starts on a 16-byte boundary. If the expression has pairs,
    their axis is in neither list, and `gaps` has each operand's stride along it.
    """

    expression: Expression
    along: Sizes
    over: Sizes
    kept: int
    strides: tuple[Sizes, ...]
    aligned: tuple[bool, ...]
    # That of the operand which leads, for those who read a tuning entry.
    dtype: torch.dtype
    gaps: Sizes = ()

    @property
    def shape(self) -> Sizes:
        return *self.along, *self.over

    @property
    def scalars(self) -> tuple[str, ...]:
        return tuple(f"scalars_{i}" for i, _ in enumerate(self.expression.having("scalar")))

    @property
    def large(self) -> list[int]:
        """The places of those operands, the one that leads first."""
        return _large(self.shape, self.strides, self.expression.inputs)

    def bucket(self) -> dict[str, Any]:
        kinds = [[min(each, 2) for each in strides] for strides in self.strides]
        vectors = [widest_in(each[-1], 8) for each in (self.along, self.over)]
        sizes = coarsely(along=(along := math.prod(self.along)))
        if self.expression.phases:  # the threads of a row are fitted to its length
            step = max(sizes["along"] // 8, 1)
            sizes = {"along": round_up(along, step)}
        layout = {"strides": kinds, "vectors": vectors, "gaps": [min(e, 2) for e in self.gaps]}
        return sizes | coarsely(over=math.prod(self.over)) | layout

    def operands(self) -> dict[str, Operand | None]:
        found: dict[str, Operand | None] = {}
        inputs, shape = self.expression.inputs, self.shape
        for place, dtype in enumerate(self.expression.dtypes):
            last = sum((n - 1) * step for n, step in zip(shape, self.strides[place], strict=True))
            last += self.gaps[place] if self.gaps else 0
            operand = Operand(dtype, last + 1, wide=self.aligned[place])
            found[f"tensors_{place}"] = (
                operand if place < inputs else operand._replace(role="output")
            )
        return found


def _count(shape: Sequence[int], strides: Sequence[int]) -> int:
    return math.prod(size for size, step in zip(shape, strides, strict=True) if step)


def _large(shape: Sequence[int], strides: Sequence[Sequence[int]], inputs: int) -> list[int]:
    """The largest comes first, and among equals a result, because scattered writes cost most."""
    counts = [_count(shape, each) for each in strides]
    places = [place for place, count in enumerate(counts) if count > _LARGE * max(counts)]
    return sorted(places, key=lambda place: (-counts[place], place < inputs))


def _rereads_a_table(
    shape: Sequence[int], strides: Sequence[Sequence[int]], axes: Sequence[int]
) -> bool:
    """Whether all samples share a large operand, such as an embedding of their positions."""
    if len(axes) < 3 or math.prod(shape[axis] for axis in axes[2:]) < _PIECE:
        return False
    shared = (each for each in strides if each[axes[1]] and not each[axes[0]])
    return any(_count(shape, each) >= _TABLE for each in shared)


def arrange(
    expression: Expression,
    shape: Sequence[int],
    strides: Sequence[Sequence[int]],
    reduced: Sequence[int],
    summed: Sequence[int],
    aligned: Sequence[bool],
    paired: int | None = None,
) -> PointwiseProblem:
    """From axes in any order: those of the reductions are `reduced`, those of the totals `summed`.

    They are sorted as the leading operand has them in memory. Neighbours become one axis where
    every operand allows it.
    """
    gaps = () if paired is None else tuple(each[paired] for each in strides)
    shape = [1 if axis == paired else size for axis, size in enumerate(shape)]
    large = _large(shape, strides, expression.inputs)

    def depth(axis: int) -> list[float]:
        return [-strides[place][axis] or -math.inf for place in large]

    axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=depth)
    if not (reduced or summed) and _rereads_a_table(shape, strides, axes):
        axes[:2] = axes[1], axes[0]
    # Another operand may lie the other way round. The kernels read that in squares.
    inner = (axis for place in large for axis in axes if strides[place][axis] == 1)
    crossing = next((axis for axis in inner if axis != axes[-1]), None)
    if expression.phases:
        along = [axis for axis in axes if axis in reduced]
    elif expression.has_totals:
        along = [axis for axis in axes if axis not in summed]
    else:
        along = axes if crossing is None else axes[axes.index(crossing) + 1 :]
    over = [axis for axis in axes if axis not in along]
    kept = [axis for axis in over if expression.has_totals and axis not in summed]
    lists = along, [axis for axis in over if axis not in kept], kept
    for each in lists:
        if crossing in each and axes[-1] not in each:
            each.append(each.pop(each.index(crossing)))

    def joined(axes: Sequence[int]) -> list[tuple[int, Sizes]]:
        found: list[tuple[int, Sizes]] = []
        for axis in axes:
            size, steps = shape[axis], tuple(each[axis] for each in strides)
            if found and found[-1][1] == tuple(size * step for step in steps):
                size *= found.pop()[0]
            found.append((size, steps))
        return found

    first, second, third = map(joined, lists)
    nothing = [(1, (0,) * len(strides))]
    first, second = first or nothing, (second or nothing) + third
    sizes, steps = zip(*first, *second, strict=True)
    return PointwiseProblem(
        expression,
        sizes[: len(first)],
        sizes[len(first) :],
        len(third),
        tuple(zip(*steps, strict=True)),
        tuple(aligned),
        expression.dtypes[large[0]],
        gaps,
    )
