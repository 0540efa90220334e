"""Who owns what in an op on rows, and the sum over a row's team. rows.cuh defines the words.

A program takes its part of a few rows in tiles of [rows, elements]. Bounds are multiplied by the
vector length here, which tells the compiler that they allow wide accesses.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import Pair, only_if, span

# The rows, which of them exist, the member, and the first and the end element of each row's part.
Seat = tuple[tl.tensor, ...]


@triton.jit
def take_seat(
    rows: tl.tensor, length: tl.tensor, team: tl.tensor, part: tl.tensor, config: tl.constexpr
) -> "Seat":
    program = tl.program_id(0).to(config.Index)
    if config.reversed:
        program = tl.num_programs(0) - 1 - program
    height: tl.constexpr = config.threads // config.lanes
    row, member = program // team * height + tl.arange(0, height), program % team
    # A row that does not exist is an empty one at the end.
    start, stop = tl.minimum(row, rows) * length, tl.minimum(row + 1, rows) * length
    begin = (start + config.vector - 1) // config.vector + member * part
    end = tl.minimum(begin + part, stop // config.vector)
    return row, row < rows, member, begin * config.vector, end * config.vector


@triton.jit
def zero_tile(config: tl.constexpr) -> tl.tensor:
    width: tl.constexpr = config.lanes * config.vector * config.unroll
    return tl.zeros([config.threads // config.lanes, width], tl.float32)


@triton.jit
def locate(seat: "Seat", step: tl.tensor, config: tl.constexpr) -> "Pair":
    """The offsets and the validity of the tile that starts `step` vectors into each part."""
    place = step * config.vector + tl.arange(0, config.lanes * config.vector * config.unroll)
    offset = seat[3][:, None] + place[None, :]
    return offset, offset < seat[4][:, None]


@triton.jit
def locate_edges(seat: "Seat", length: tl.tensor, config: tl.constexpr) -> "Pair":
    """The same for the elements before a row's first whole vector, and after its last."""
    start = tl.where(seat[1], seat[0], 0)[:, None] * length
    stop, edge = start + length, tl.arange(0, 2 * config.vector)[None, :]
    head_end = tl.minimum((start + config.vector - 1) // config.vector * config.vector, stop)
    tail = tl.maximum(stop // config.vector * config.vector, head_end)
    in_head = edge < config.vector
    offset = tl.where(in_head, start + edge, tail + edge - config.vector)
    valid = offset < tl.where(in_head, head_end, stop)
    return offset, only_if(valid & seat[1][:, None], seat[2] == 0)


@triton.jit
def record(sums: tl.tensor, total: tl.tensor, seat: "Seat", team: tl.tensor) -> None:
    tl.store(sums + seat[0] * team + seat[2], total, mask=seat[1])


@triton.jit
def record_elbo(kl: tl.tensor, elbo: tl.tensor, total: tl.tensor, seat: "Seat") -> None:
    if elbo is not None:
        tl.store(elbo + seat[0], -(total + tl.load(kl + seat[0], mask=seat[1])), mask=seat[1])


@triton.jit
def rows_total(
    partials: tl.tensor,
    sums: tl.tensor,
    kl: tl.tensor,
    elbo: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    team: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> None:
    seat, terms = take_seat(rows, length, team, part, config), zero_tile(config)
    for step in span(tl.zeros([], config.Index), part, config.lanes * config.unroll):
        offset, valid = locate(seat, step, config)
        terms += tl.load(partials + offset, mask=valid, other=0.0)
    total = tl.sum(terms, 1)
    record(sums, total, seat, team)
    record_elbo(kl, elbo, total, seat)
