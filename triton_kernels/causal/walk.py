"""How a program walks along sequences. cuda/causal/walk.cuh defines the words.

A tile has a program's seats by its channels. A CUDA thread's array is here a tuple of tiles.
"""

# Triton can neither unpack a tuple into another, nor take the annotation of one that grows.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import Pair
from hybridops.triton_kernels.common.sweep import read

Tiles = tuple[tl.tensor, ...]
# Each seat's sequence: the offset of position 0, the distance of positions, and the length.
Sequence = tuple[tl.tensor, ...]


@triton.jit
def take_seat(config: tl.constexpr) -> "Pair":
    """The program's number in its team, and its channels."""
    sets: tl.constexpr = (config.channels + config.lanes - 1) // config.lanes
    program = tl.program_id(0).to(config.Index)
    return program // sets, (program % sets * config.lanes + tl.arange(0, config.lanes))[None, :]


@triton.jit
def take_turn(
    turn: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    depth: tl.tensor,
    config: tl.constexpr,
) -> "Tiles":
    """Each seat's sample, its band's begin and end, and its length, which is 0 if it is idle."""
    band = (turn * config.seats + tl.arange(0, config.seats))[:, None]
    sample, begin = band // bands, band % bands * depth
    own_length = tl.where(sample < batch, length, 0)
    return sample, begin, tl.minimum(begin + depth, own_length), own_length


@triton.jit
def sequence(
    start: tl.tensor, row: tl.tensor, channel: tl.tensor, length: tl.tensor, config: tl.constexpr
) -> "Sequence":
    if config.channels_last:
        found = start + channel, row, length
    else:
        found = start + channel * row, 1, length
    return found


@triton.jit
def dense(
    sample: tl.tensor,
    channel: tl.tensor,
    length: tl.tensor,
    own_length: tl.tensor,
    config: tl.constexpr,
) -> "Sequence":
    row = config.channels if config.channels_last else length
    return sequence(sample * length * config.channels, row, channel, own_length, config)


@triton.jit
def load(
    tensor: tl.tensor, place: "Sequence", at: tl.tensor, channel: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    valid = (at >= 0) & (at < place[2]) & (channel < config.channels)
    return read(tensor, place[0] + at * place[1], valid, False)


@triton.jit
def in_state(
    sample: tl.tensor, at: tl.tensor, channel: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Where a state has a position below zero."""
    reach: tl.constexpr = config.width - 1
    return (sample * reach + at + reach) * config.channels + channel


@triton.jit
def id_at(ids: tl.tensor, sample: tl.tensor, at: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A position outside the sequence has the id -1."""
    inside = (at >= 0) & (at < length)
    if ids is None:
        found = tl.where(inside, 0, -1)
    else:
        found = tl.load(ids + (sample * length + at), inside, -1)
    return found


@triton.jit
def read_parameters(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, config: tl.constexpr
) -> "Tiles":
    """Each tap's weights, and then the bias."""
    exists = channel < config.channels
    found = ()
    for tap in tl.static_range(config.width):
        found += (read(weight, channel * config.width + tap, exists, False),)
    if bias is None:
        term = tl.zeros(channel.shape, tl.float32)
    else:
        term = read(bias, channel, exists, False)
    return found + (term,)


@triton.jit
def before_band(
    x: tl.tensor,
    initial: tl.tensor,
    ids: tl.tensor,
    place: "Sequence",
    sample: tl.tensor,
    begin: tl.tensor,
    channel: tl.tensor,
    config: tl.constexpr,
) -> "tuple[Tiles, Tiles]":
    """The values and the ids of a window that ends just before the band.

    No tap reads the first of them. It is there so that no window is empty.
    """
    window = (tl.zeros((config.seats, config.lanes), tl.float32),)
    window_ids = (tl.zeros((config.seats, 1), tl.int32),)
    for i in tl.static_range(1 - config.width, 0):
        at = begin + i
        values = load(x, place, at, channel, config)
        if initial is not None:
            early = (at < 0) & (place[2] > 0) & (channel < config.channels)
            values += read(initial, in_state(sample, at, channel, config), early, False)
            at = tl.maximum(at, 0)  # the states belong to the sequence that comes first
        window += (values,)
        window_ids += (id_at(ids, sample, at, place[2]),)
    return window, window_ids


@triton.jit
def counted(values: tl.tensor, window_ids: "Tiles", tap: int, config: tl.constexpr) -> tl.tensor:
    """Zero where a tap lies in another sequence than the window's last position."""
    if config.packed:
        values = tl.where(window_ids[tap] == window_ids[config.width - 1], values, 0.0)
    return values


@triton.jit
def convolve(
    parameters: "Tiles", window: "Tiles", window_ids: "Tiles", config: tl.constexpr
) -> tl.tensor:
    """What the activation is given at the window's last position."""
    total = parameters[config.width]
    for tap in tl.static_range(config.width):
        total = total + parameters[tap] * counted(window[tap], window_ids, tap, config)
    return total
