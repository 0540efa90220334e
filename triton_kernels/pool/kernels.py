"""BatchNorm with max pooling: each window's winner, and the way back from it.

A program has a slab of channels and one part of the cells, in tiles of [cells, channels]. Cells
tile the input without overlap, so that every value is counted, or written, once. The input crosses
memory once in either kernel. The CUDA kernel tells when the winner is known before the statistics.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate
from hybridops.triton_kernels.common.reduce import Pair, merge_moments, only_if, span, store_pairs
from hybridops.triton_kernels.common.sweep import Area, read


@triton.jit
def take_seat(
    channels: tl.tensor, cells: tl.tensor, part: tl.tensor, team: tl.tensor, config: tl.constexpr
) -> "Area":
    """The program's place in its team, its channels and which exist, its first and end cell."""
    program, slabs = tl.program_id(0).to(config.Index), tl.num_programs(0) // team
    member, first = program // slabs, program % slabs * config.width
    channel = first + tl.arange(0, config.tile_channels)
    present = channel < tl.minimum(first + config.width, channels // config.vector * config.vector)
    return member, channel, present, member * part, tl.minimum(member * part + part, cells)


@triton.jit
def cells_from(
    start: tl.tensor, end: tl.tensor, rows: tl.tensor, columns: tl.tensor, config: tl.constexpr
) -> "Area":
    """The sample, the row and the column of a tile's cells, and which of them exist."""
    cell = start + tl.arange(0, config.tile_cells)
    return cell // columns // rows, cell // columns % rows, cell % columns, cell < end


@triton.jit
def tap_of(number: tl.tensor, config: tl.constexpr) -> "Pair":
    """The row and the column of a place that is counted row by row."""
    number += tl.zeros([], tl.int32)
    return number // config.taps_across, number % config.taps_across


@triton.jit
def locate(
    sample: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    valid: tl.tensor,
    channel: tl.tensor,
    present: tl.tensor,
    shape: "Area",
    config: tl.constexpr,
) -> "Pair":
    channels, height, width = shape
    if config.planar:
        offset = ((sample * channels * height + row) * width + column)[:, None] + (
            channel * height * width
        )[None, :]
    else:
        pixel = (sample * height + row) * width + column
        offset = (pixel * (channels // config.vector) * config.vector)[:, None] + channel[None, :]
    inside = valid & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return offset, inside[:, None] & present[None, :]


@triton.jit
def pool_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    statistics: tl.tensor,
    winners: tl.tensor,
    taps: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    eps: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pooled_height: tl.tensor,
    pooled_width: tl.tensor,
    cell_rows: tl.tensor,
    cell_columns: tl.tensor,
    cells: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    """A cell is one stride in each direction, and its window starts `padding` before it."""
    member, channel, present, first, end = take_seat(channels, cells, part, team, config)
    scale = tl.load(weight + channel, mask=present, other=0.0)
    sign = ((scale > 0.0).to(tl.float32) - (scale < 0.0).to(tl.float32))[None, :]
    if not config.measures:
        if config.frozen:
            center = tl.load(running_mean + channel, mask=present).to(tl.float32)
            if shift is not None:
                center -= tl.load(shift + channel, mask=present)
            rstd = tl.rsqrt(tl.load(running_var + channel, mask=present).to(tl.float32) + eps)
            store_pairs(statistics, channel, center, rstd, only_if(present, member == 0))
        else:
            center = tl.load(statistics + 2 * channel, mask=present)
            rstd = tl.load(statistics + 2 * channel + 1, mask=present)
        affine = (
            center[None, :],
            (scale * rstd)[None, :],
            tl.load(bias + channel, mask=present)[None, :],
        )

    zeros = tl.zeros([config.tile_cells, config.tile_channels], tl.float32)
    count, mean, squares = zeros, zeros, zeros
    for start in span(first, end, config.tile_cells):
        sample, row, column, valid = cells_from(start, end, cell_rows, cell_columns, config)
        top = row * config.stride_y - config.padding_y
        left = column * config.stride_x - config.padding_x
        total, best, winner, chosen = zeros, zeros, zeros, zeros.to(tl.int32) - 1
        for turn in range(config.rounds):
            for i in tl.static_range(config.taps_per_round):
                down, across = tap_of(turn + i, config)
                offset, inside = locate(
                    sample,
                    top + down,
                    left + across,
                    valid,
                    channel,
                    present,
                    (channels, height, width),
                    config,
                )
                value = read(x, offset, inside, False)
                if config.measures:
                    own = (down >= config.padding_y) & (down < config.padding_y + config.stride_y)
                    own &= (across >= config.padding_x) & (
                        across < config.padding_x + config.stride_x
                    )
                    counts_here = only_if(inside, own)
                    mean = tl.where(counts_here & (count == 0.0), value, mean)
                    distance = tl.where(counts_here, value - mean, 0.0)
                    total += distance
                    squares += distance * distance
                    count += counts_here.to(tl.float32)
                if config.selects:
                    key = value * sign if config.monotonic else activated(value, affine, config)
                    # As in PyTorch: the first of equals, and the last NaN.
                    wins = inside & ((chosen < 0) | (key > best) | (key != key))
                    wins = only_if(wins, (down < config.window_y) & (across < config.window_x))
                    best, winner = tl.where(wins, key, best), tl.where(wins, value, winner)
                    chosen = tl.where(wins, down * config.window_x + across, chosen)
        if config.measures:
            step = total * (1.0 / tl.maximum(count, 1.0))
            mean += step
            squares -= total * step
        if config.selects:
            place, wanted = locate(
                sample,
                row,
                column,
                valid,
                channel,
                present,
                (channels, pooled_height, pooled_width),
                config,
            )
            if y is not None:
                tl.store(y + place, activated(winner, affine, config), mask=wanted)
            if winners is not None:
                tl.store(winners + place, winner, mask=wanted)
            if taps is not None:
                tl.store(taps + place, chosen, mask=wanted)

    if config.measures:
        values = tl.sum(count, 0)
        part_mean, part_squares = merge_moments(count, mean, squares, tl.maximum(values, 1.0), 0)
        store_pairs(partials, channel * team + member, part_mean, part_squares, present)
        tl.store(counts + member + channel, values, mask=channel == 0)


@triton.jit
def activated(x: tl.tensor, affine: "Area", config: tl.constexpr) -> tl.tensor:
    return activate((x - affine[0]) * affine[1] + affine[2], config.activation)


@triton.jit
def pool_backward(
    x: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    taps: tl.tensor,
    direct: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_x: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pooled_height: tl.tensor,
    pooled_width: tl.tensor,
    cells: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    """A cell is a single value, which gathers from the windows that chose it."""
    _, channel, present, first, end = take_seat(channels, cells, part, team, config)
    mean = tl.load(statistics + 2 * channel, mask=present)
    rstd = tl.load(statistics + 2 * channel + 1, mask=present)
    factor = tl.load(weight + channel, mask=present) * rstd / cells
    level = tl.load(grad_bias + channel, mask=present) * factor
    tilt = tl.load(grad_weight + channel, mask=present) * factor * rstd

    for start in span(first, end, config.tile_cells):
        sample, row, column, valid = cells_from(start, end, height, width, config)
        offset, inside = locate(
            sample, row, column, valid, channel, present, (channels, height, width), config
        )
        gradient = tl.zeros([config.tile_cells, config.tile_channels], tl.float32)
        if not config.frozen:
            gradient -= (
                level[None, :] + (read(x, offset, inside, True) - mean[None, :]) * tilt[None, :]
            )
        for turn in range(config.rounds):
            for i in tl.static_range(config.taps_per_round):
                up, back = tap_of(turn + i, config)
                window_row = (row + config.padding_y) // config.stride_y - up
                window_column = (column + config.padding_x) // config.stride_x - back
                down = row + config.padding_y - window_row * config.stride_y
                across = column + config.padding_x - window_column * config.stride_x
                reaches = valid & (down < config.window_y) & (across < config.window_x)
                place, exists = locate(
                    sample,
                    window_row,
                    window_column,
                    reaches,
                    channel,
                    present,
                    (channels, pooled_height, pooled_width),
                    config,
                )
                tap = (down * config.window_x + across)[:, None]
                chose = tl.load(taps + place, mask=exists).to(tl.int32) == tap
                gradient += tl.where(chose, read(direct, place, exists, False), 0.0)
        tl.store(grad_x + offset, gradient, mask=inside)
