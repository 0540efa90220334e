"""The two kernels that run a printed expression. cuda/pointwise/tile.cuh defines the words.

A program's tile has the elements over in its rows, and those along in its columns. Every operand
crosses memory once, except in a row that is not `resident`. The printed `evaluate` computes all
values of a tile. Each pass calls it, and the compiler drops what that pass does not use.
"""

# Triton cannot take the annotation of a tuple that grows.
# mypy: disable-error-code="assignment"

from typing import Any

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import span
from hybridops.triton_kernels.pointwise.functions import extreme, larger, narrowed, smaller

Tiles = tuple[tl.tensor, ...]
# The sizes, the strides, and the numbers of patches along and over.
Space = tuple[Any, ...]


@triton.constexpr_function
def item(values: tuple[int, ...], place: int) -> int:
    return values[place]


@triton.constexpr_function
def moves(kinds: tuple[int, ...], first: int, count: int) -> bool:
    return any(kinds[i] for i in range(first, first + count))


@triton.jit
def _starts(tensors: "Tiles", shifts: "Tiles", config: tl.constexpr) -> "Tiles":
    """Those of the operands, of which some may be pairs or their second sides."""
    found = ()
    for k in tl.static_range(config.operands):
        start = tensors[k]
        if item(config.packed, k):
            start = start.to(
                tl.pointer_type(tl.int64 if start.dtype.element_ty.is_fp32() else tl.int32)
            )
        if item(config.shifted, k):
            start += shifts[k] // item(config.runs, k) * item(config.runs, k)
        found += (start,)
    return found


@triton.jit
def _offsets(
    element: tl.tensor,
    space: "Space",
    k: tl.constexpr,
    is_over: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """Those of operand k, for elements by their numbers in one list; and which of them exist."""
    first: tl.constexpr = config.rank_along if is_over else 0
    count: tl.constexpr = config.rank - first if is_over else config.rank_along
    side: tl.constexpr = config.height if is_over else config.width
    layout: tl.constexpr = item(config.layouts, k) * config.rank
    run: tl.constexpr = item(config.runs, k)
    # Beside reductions, a weight is loaded for each row, which saves a change of Triton's layout.
    is_whole: tl.constexpr = is_over and (k >= config.inputs or config.last_phase > 0)
    if moves(config.kinds, layout + first, count) or is_whole:
        rest, found = element // side, tl.zeros_like(element)
        exists = rest < space[2 + is_over]
        for axis in tl.static_range(first + count - 1, first - 1, -1):
            own = rest
            if axis > first:
                own, rest = rest % space[0][axis], rest // space[0][axis]
            if axis == first + count - 1:
                own = own * side + element % side
            if item(config.kinds, layout + axis) == 1:
                found += own
            elif item(config.kinds, layout + axis) == 2:
                # This changes nothing. It tells the compiler that wide accesses are allowed.
                found += own * (space[1][layout + axis] // run * run)
    else:
        found, exists = tl.zeros((1,), config.Index), tl.full((1,), 1, tl.int1)
    return found, exists


@triton.jit
def _locate(
    tensors: "Tiles",
    along: tl.tensor,
    over: tl.tensor,
    space: "Space",
    k: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """Adding the columns last lets the parts of a row share one address."""
    columns, in_row = _offsets(along, space, k, 0, config)
    rows, in_column = _offsets(over, space, k, 1, config)
    return tensors[k] + rows[:, None] + columns[None, :], in_column[:, None] & in_row[None, :]


@triton.jit
def _load(
    tensors: "Tiles", along: tl.tensor, over: tl.tensor, space: "Space", config: tl.constexpr
) -> "Tiles":
    """An element that does not exist is 1, which can divide."""
    found = ()
    for k in tl.static_range(config.inputs):
        places, exists = _locate(tensors, along, over, space, k, config)
        found += (tl.load(places, exists, other=1),)
    return found


@triton.jit
def _neutral(shape: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    """The kinds are those of REDUCTIONS in expression.py, from 1 on."""
    return tl.full(
        shape, 0.0 if kind < 2 else float("-inf") if kind == 2 else float("inf"), tl.float32
    )


@triton.jit
def _taken_in(sums: tl.tensor, term: tl.tensor, exists: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == 1:
        more = sums + term
    elif kind == 2:
        more = larger(sums, term)
    else:
        more = smaller(sums, term)
    return tl.where(exists, more, sums)


@triton.jit
def _merged(sums: tl.tensor, axis: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    return tl.sum(sums, axis, keep_dims=True) if kind == 1 else extreme(sums, axis, kind == 2)


@triton.jit
def _no_totals(shape: tl.constexpr, config: tl.constexpr) -> "Tiles":
    found = ()
    for k in tl.static_range(config.inputs, config.operands):
        found += (_neutral(shape if item(config.totals, k) else (1, 1), item(config.totals, k)),)
    return found


@triton.jit
def _write(
    results: "Tiles",
    totals: "Tiles",
    tensors: "Tiles",
    along: tl.tensor,
    over: tl.tensor,
    space: "Space",
    config: tl.constexpr,
) -> "Tiles":
    """Stores the results, and returns the totals with this tile's share."""
    exists = (over // config.height < space[3])[:, None]
    found = ()
    for k in tl.static_range(config.inputs, config.operands):
        value, total = results[k - config.inputs], totals[k - config.inputs]
        if item(config.totals, k):
            total = _taken_in(total, value, exists, item(config.totals, k))
        else:
            places, is_inside = _locate(tensors, along, over, space, k, config)
            value = narrowed(value, tensors[k].dtype.element_ty)
            tl.store(places, value, is_inside)
        found += (total,)
    return found


@triton.jit
def _store_totals(
    totals: "Tiles",
    tensors: "Tiles",
    along: tl.tensor,
    member: tl.tensor,
    pitch: tl.tensor,
    space: "Space",
    config: tl.constexpr,
) -> None:
    """Seats that `keep` different places cannot merge, so each leaves its own partial totals."""
    for k in tl.static_range(config.inputs, config.operands):
        if item(config.totals, k):
            total = totals[k - config.inputs]
            offsets, exists = _offsets(along, space, k, 0, config)
            if config.keeps:
                slot = (member * config.seats + tl.arange(0, config.seats))[:, None]
                offsets = slot * pitch + offsets[None, :]
                exists = exists[None, :] & (slot < space[3])
            else:
                total = _merged(total, 0, item(config.totals, k))
                offsets, exists = member * pitch + offsets[None, :], exists[None, :]
            tl.store(tensors[k] + offsets, narrowed(total, tensors[k].dtype.element_ty), exists)


@triton.jit
def pointwise_map(
    tensors: "Tiles",
    scalars: "Tiles",
    sizes: "Tiles",
    strides: "Tiles",
    shifts: "Tiles",
    along: tl.tensor,
    over: tl.tensor,
    across: tl.tensor,
    team: tl.tensor,
    pitch: tl.tensor,
    evaluate: tl.constexpr,
    config: tl.constexpr,
) -> None:
    columns: tl.constexpr = config.lanes * config.span * config.width
    rows: tl.constexpr = config.seats * config.depth * config.height
    tensors = _starts(tensors, shifts, config)
    space, program = (sizes, strides, along, over), tl.program_id(0).to(config.Index)
    if config.leads_along:
        tile, member = program % across, program // across
    else:
        tile, member = program // team, program % team
    column, totals = tile * columns + tl.arange(0, columns), _no_totals((rows, columns), config)
    if config.has_totals:
        for turn in span(member, tl.cdiv(over, config.seats * config.depth), team):
            row = turn * rows + tl.arange(0, rows)
            results = evaluate(_load(tensors, column, row, space, config), scalars, ())
            totals = _write(results, totals, tensors, column, row, space, config)
        _store_totals(totals, tensors, column, member, pitch, space, config)
    else:
        row = member * rows + tl.arange(0, rows)
        results = evaluate(_load(tensors, column, row, space, config), scalars, ())
        _write(results, totals, tensors, column, row, space, config)


@triton.jit
def _reduce(
    parts: "Space",
    scalars: "Tiles",
    known: "Tiles",
    sums: "Tiles",
    chunk: tl.tensor,
    space: "Space",
    evaluate: tl.constexpr,
    phase: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """Returns the sums with this chunk's share."""
    for part in tl.static_range(config.parts):
        values, before, sums = evaluate(parts[part], scalars, known), sums, ()
        exists = (_columns(chunk, part, config) // config.width < space[2])[None, :]
        if config.is_snug and part < config.parts - 1:
            exists = tl.full((1, 1), 1, tl.int1)
        for n in tl.static_range(config.reduction_count):
            own = before[n]
            if item(config.phases, n) == phase:
                term = values[config.operands - config.inputs + n]
                own = _taken_in(own, term, exists, item(config.reductions, n))
            sums += (own,)
    return sums


@triton.jit
def _columns(chunk: tl.tensor, part: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """A row is cut into chunks, and each of those into `parts` tiles."""
    columns: tl.constexpr = config.lanes * config.span * config.width // config.parts
    return tl.arange(0, columns).to(config.Index) + (chunk * config.parts + part) * columns


@triton.jit
def _load_parts(
    tensors: "Tiles", chunk: tl.tensor, row: tl.tensor, space: "Space", config: tl.constexpr
) -> "Space":
    found = ()
    for part in tl.static_range(config.parts):
        found += (_load(tensors, _columns(chunk, part, config), row, space, config),)
    return found


@triton.jit
def _pass_over_rows(
    totals: "Space",
    tensors: "Tiles",
    scalars: "Tiles",
    turn: tl.tensor,
    space: "Space",
    evaluate: tl.constexpr,
    config: tl.constexpr,
) -> "Space":
    """`totals` has those of each part."""
    columns: tl.constexpr = config.lanes * config.span * config.width // config.parts
    rows: tl.constexpr = config.seats * config.depth * config.height
    row = turn * rows + tl.arange(0, rows)
    chunks, known = tl.cdiv(space[2], config.lanes * config.span), ()
    for n in tl.static_range(config.reduction_count):
        known += (_neutral((1, 1), item(config.reductions, n)),)
    if config.resident:
        inputs = _load_parts(tensors, 0, row, space, config)
    for phase in tl.static_range(config.last_phase):
        sums = ()
        for n in tl.static_range(config.reduction_count):
            sums += (_neutral((rows, columns), item(config.reductions, n)),)
        if config.resident:
            sums = _reduce(inputs, scalars, known, sums, 0, space, evaluate, phase, config)
        else:
            for chunk in span(chunks * 0, chunks, 1):
                own = _load_parts(tensors, chunk, row, space, config)
                sums = _reduce(own, scalars, known, sums, chunk, space, evaluate, phase, config)
        earlier, known = known, ()
        for n in tl.static_range(config.reduction_count):
            if item(config.phases, n) == phase:
                known += (_merged(sums[n], 1, item(config.reductions, n)),)
            else:
                known += (earlier[n],)
    if config.resident:
        before, totals = totals, ()
        for part in tl.static_range(config.parts):
            results, column = evaluate(inputs[part], scalars, known), _columns(0, part, config)
            totals += (_write(results, before[part], tensors, column, row, space, config),)
    else:
        for chunk in span(chunks * 0, chunks, 1):
            own = _load_parts(tensors, chunk, row, space, config)
            for part in tl.static_range(config.parts):
                results, column = evaluate(own[part], scalars, known), _columns(chunk, part, config)
                _write(results, totals[part], tensors, column, row, space, config)
    return totals


@triton.jit
def pointwise_rows(
    tensors: "Tiles",
    scalars: "Tiles",
    sizes: "Tiles",
    strides: "Tiles",
    shifts: "Tiles",
    along: tl.tensor,
    over: tl.tensor,
    across: tl.tensor,
    team: tl.tensor,
    pitch: tl.tensor,
    evaluate: tl.constexpr,
    config: tl.constexpr,
) -> None:
    columns: tl.constexpr = config.lanes * config.span * config.width // config.parts
    rows: tl.constexpr = config.seats * config.depth * config.height
    tensors = _starts(tensors, shifts, config)
    space, member, totals = (sizes, strides, along, over), tl.program_id(0).to(config.Index), ()
    for _ in tl.static_range(config.parts):
        totals += (_no_totals((rows, columns), config),)
    if config.has_totals:
        for turn in span(member, tl.cdiv(over, config.seats * config.depth), team):
            totals = _pass_over_rows(totals, tensors, scalars, turn, space, evaluate, config)
        for part in tl.static_range(config.parts):
            column = _columns(0, part, config)
            _store_totals(totals[part], tensors, column, member, pitch, space, config)
    else:
        _pass_over_rows(totals, tensors, scalars, member, space, evaluate, config)
