"""Who owns what in a 2-D depthwise convolution. cuda/depthwise2d/walk.cuh defines the words.

A tile has a program's seats by its channels. A CUDA thread's array is here a tuple of tiles.
"""

# Triton can neither unpack a tuple into another, nor take the annotation of one that grows.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import Pair, span
from hybridops.triton_kernels.common.sweep import read

Tiles = tuple[tl.tensor, ...]
# Neighbouring columns of each seat's plane: the offset of the first in row 0, its number, the
# plane's width, and the first and the number of the rows that the seat may touch.
Columns = tuple[tl.tensor, ...]


@triton.jit
def take_seat(config: tl.constexpr) -> "Pair":
    """The program's number in its team, and its channels."""
    sets: tl.constexpr = (config.channels + config.lanes - 1) // config.lanes
    program = tl.program_id(0).to(config.Index)
    return program // sets, (program % sets * config.lanes + tl.arange(0, config.lanes))[None, :]


@triton.jit
def take_turn(
    turn: tl.tensor, of_sample: tl.tensor, strips: tl.tensor, config: tl.constexpr
) -> "Tiles":
    """Each seat's sample, band and strip. No band goes on into another sample."""
    own = (turn * config.seats + tl.arange(0, config.seats))[:, None]
    return (
        own // strips // of_sample,
        (own // strips % of_sample).to(tl.int32),
        (own % strips).to(tl.int32),
    )


@triton.jit
def parameter(tensor: tl.tensor, channel: tl.tensor, config: tl.constexpr) -> tl.tensor:
    if tensor is None:
        values = tl.zeros(channel.shape, tl.float32)
    else:
        values = read(tensor, channel, channel < config.channels, False)
    return values


@triton.jit
def affine_of(
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    eps: tl.tensor,
    channel: tl.tensor,
    config: tl.constexpr,
) -> "Pair":
    """The bias and any norm after it come to a factor for the weights, and a term to add."""
    factor, term = tl.full(channel.shape, 1.0, tl.float32), parameter(bias, channel, config)
    if mean is not None:
        factor = parameter(gain, channel, config) * tl.rsqrt(
            parameter(variance, channel, config) + eps
        )
        term = (term - parameter(mean, channel, config)) * factor + parameter(
            offset, channel, config
        )
    return factor, term


@triton.jit
def read_weights(
    weight: tl.tensor, factor: tl.tensor, channel: tl.tensor, config: tl.constexpr
) -> "Tiles":
    """The time to compile soars with the number of loads, so a loop moves the tuple along."""
    taps: tl.constexpr = config.taps_down * config.taps_across
    found = repeated(tl.zeros(channel.shape, tl.float32), taps)
    for tap in span(tl.zeros([], tl.int32), taps, 1):
        value = read(weight, channel * taps + tap, channel < config.channels, False)
        found = found[1:] + (value * factor,)
    return found


@triton.jit
def repeated(tile: tl.tensor, count: tl.constexpr) -> "Tiles":
    found = ()
    for _ in tl.static_range(count):
        found += (tile,)
    return found


@triton.jit
def columns_of(
    where: "Tiles", sizes: "Tiles", low: tl.tensor, high: tl.tensor, config: tl.constexpr
) -> "Columns":
    """`where` has the samples, the channels and the first columns. `sizes` is (N, H, W)."""
    sample, channel, column = where
    batch, height, width = sizes
    wide = column.to(config.Index)
    if config.channels_last:
        start = (sample * height * width + wide) * config.channels + channel
    else:
        start = (sample * config.channels + channel) * (height * width) + wide
    high = tl.where(sample < batch, tl.minimum(high, height.to(tl.int32)), 0)
    if config.channels % config.lanes:
        high = tl.where(channel < config.channels, high, 0)
    low = tl.maximum(low, 0)
    return start, column, width, low, tl.maximum(high - low, 0).to(tl.uint32)


@triton.jit
def has(columns: "Columns", row: tl.tensor, i: tl.constexpr) -> tl.tensor:
    """Which seats have their `i`-th column in this row. A negative number wraps round."""
    _, column, width, low, rows = columns
    return ((column + i).to(tl.uint32) < width) & ((row - low).to(tl.uint32) < rows)


@triton.jit
def address(
    tensor: tl.tensor, columns: "Columns", row: tl.tensor, i: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """That of the `i`-th column, whose distance from the first costs no instruction."""
    step: tl.constexpr = config.channels if config.channels_last else 1
    return tensor + (columns[0] + row.to(config.Index) * columns[2] * step) + i * step


@triton.jit
def read_rows(
    tensor: tl.tensor,
    columns: "Columns",
    first: tl.tensor,
    rows: tl.constexpr,
    count: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """So many rows by `count` columns, in the tensor's dtype."""
    found = ()
    for row in tl.static_range(rows):
        for i in tl.static_range(count):
            source = address(tensor, columns, first + row, i, config)
            found += (tl.load(source, mask=has(columns, first + row, i), other=0.0),)
    return found


@triton.jit
def widened(
    loaded: "Tiles",
    input_bias: tl.tensor,
    columns: "Columns",
    first: tl.tensor,
    count: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """What `read_rows` gave, in float32. The input bias, if any, goes only where x is."""
    found = ()
    for row in tl.static_range(len(loaded) // count):
        for i in tl.static_range(count):
            value = loaded[row * count + i].to(tl.float32)
            if config.biases_input:
                value += tl.where(has(columns, first + row, i), input_bias, 0.0)
            found += (value,)
    return found
