"""The kernels for a window that does not fit in registers. They are built to be right, not fast.

A program takes a tile of positions by channels, and reads one shifted tile for each tap.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate
from hybridops.triton_kernels.common.reduce import Pair, span
from hybridops.triton_kernels.common.sweep import Area, read
from hybridops.triton_kernels.depthwise2d.walk import affine_of, take_seat


@triton.jit
def positions(tile: tl.tensor, sizes: "Area", config: tl.constexpr) -> "Area":
    """Their samples, rows and columns. The last two have a sign."""
    position = (tile * config.seats + tl.arange(0, config.seats))[:, None]
    _, height, width = sizes
    rows = position // width
    return rows // height, (rows % height).to(tl.int32), (position % width).to(tl.int32)


@triton.jit
def locate(where: "Area", channel: tl.tensor, sizes: "Area", config: tl.constexpr) -> "Pair":
    """The offsets of these positions and channels, and which of them exist."""
    sample, row, column = where
    batch, height, width = sizes
    channels: tl.constexpr = config.channels
    inside = (
        (row >= 0) & (row < height.to(tl.int32)) & (column >= 0) & (column < width.to(tl.int32))
    )
    position = row.to(config.Index) * width + column.to(config.Index)
    if config.channels_last:
        place = (sample * height * width + position) * channels + channel
    else:
        place = (sample * channels + channel) * (height * width) + position
    return place, inside & (sample < batch) & (channel < channels)


@triton.jit
def distances(tap: tl.tensor, top: tl.tensor, config: tl.constexpr) -> "Pair":
    """From a stride's multiple to what the tap lies on."""
    down = tap // config.taps_across * config.dilation_down - top.to(tl.int32)
    return down, tap % config.taps_across * config.dilation_across - config.left


@triton.jit
def read_input(
    x: tl.tensor, input_bias: tl.tensor, located: "Pair", channel: tl.tensor, channels: tl.constexpr
) -> tl.tensor:
    value = read(x, located[0], located[1], False)
    if input_bias is not None:
        value += tl.where(located[1], read(input_bias, channel, channel < channels, False), 0.0)
    return value


@triton.jit
def depthwise2d_any_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    input_bias: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    eps: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    output_height: tl.tensor,
    output_width: tl.tensor,
    top: tl.tensor,
    config: tl.constexpr,
) -> None:
    taps: tl.constexpr = config.taps_down * config.taps_across
    channels: tl.constexpr = config.channels
    of_x, of_y = (batch, height, width), (batch, output_height, output_width)
    tile, channel = take_seat(config)
    sample, row, column = positions(tile, of_y, config)
    total = tl.zeros([config.seats, config.lanes], tl.float32)
    for tap in span(tl.zeros([], tl.int32), taps, 1):
        down, across = distances(tap, top, config)
        under = sample, row * config.stride_down + down, column * config.stride_across + across
        value = read_input(x, input_bias, locate(under, channel, of_x, config), channel, channels)
        total += value * read(weight, channel * taps + tap, channel < channels, False)
    place, valid = locate((sample, row, column), channel, of_y, config)
    factor, term = affine_of(bias, mean, variance, gain, offset, eps, channel, config)
    tl.store(y + place, activate(total * factor + term, config.activation), mask=valid)


@triton.jit
def added(sums: tl.tensor, index: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The sums, with those of a tile's positions added in one row."""
    return sums + tl.where(
        tl.arange(0, sums.shape[0])[:, None] == index, tl.sum(tile, 0)[None, :], 0.0
    )


@triton.jit
def depthwise2d_any_backward(
    x: tl.tensor,
    weight: tl.tensor,
    input_bias: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    grad_bias: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    output_height: tl.tensor,
    output_width: tl.tensor,
    top: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    taps: tl.constexpr = config.taps_down * config.taps_across
    channels: tl.constexpr = config.channels
    of_x, of_y = (batch, height, width), (batch, output_height, output_width)
    member, channel = take_seat(config)
    sums = tl.zeros([config.sums, config.lanes], tl.float32)
    for tile in span(member, tl.cdiv(batch * height * width, config.seats), team):
        sample, row, column = positions(tile, of_x, config)
        located = locate((sample, row, column), channel, of_x, config)
        value = read_input(x, input_bias, located, channel, channels)
        total = tl.zeros([config.seats, config.lanes], tl.float32)
        for tap in span(tl.zeros([], tl.int32), taps, 1):
            down, across = distances(tap, top, config)
            rows, columns = row - down, column - across
            over = sample, rows // config.stride_down, columns // config.stride_across
            place, valid = locate(over, channel, of_y, config)
            valid &= (rows % config.stride_down == 0) & (columns % config.stride_across == 0)
            gradient = read(grad_y, place, valid, False)
            total += gradient * read(weight, channel * taps + tap, channel < channels, False)
            sums = added(sums, tap, tl.where(valid, gradient * value, 0.0))
        tl.store(grad_x + located[0], total, mask=located[1])
        sums = added(sums, taps + 1, total)
    if grad_bias is not None:
        for tile in span(member, tl.cdiv(batch * output_height * output_width, config.seats), team):
            place, valid = locate(positions(tile, of_y, config), channel, of_y, config)
            sums = added(sums, taps, read(grad_y, place, valid, False))
    index = tl.arange(0, config.sums)[:, None]
    target = partials + (member * (taps + 2) + index) * channels + channel
    tl.store(target, sums, mask=(index < taps + 2) & (channel < channels))
