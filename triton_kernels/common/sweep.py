"""Who owns what in a normalisation. cuda/common/sweep.cuh defines the words.

A program takes its part of a slab in tiles. A tile's last axis is the one that is contiguous in
memory: positions if the layout is planar, channels if not. Sizes are multiplied by the vector
length here, which tells the compiler that they allow wide accesses.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import Pair

# The first and the end channel, the first and the end position, the domain's offset, and the two
# strides: `channels` and `run`.
Area = tuple[tl.tensor, ...]


@triton.jit
def take_seat(channels: tl.tensor, team: tl.tensor, config: tl.constexpr) -> "Area":
    """The program's first slab, its place in its team, and the number of teams.

    Neighbouring programs take neighbouring memory. A launch that writes starts at the end, which L2
    may still hold from the launch before.
    """
    program = tl.program_id(0).to(config.Index)
    if config.stage != "reduce":
        program = tl.num_programs(0) - 1 - program
    teams = tl.num_programs(0) // team
    if config.planar:
        across = 1
    elif config.stage == "fused":
        across = teams
    else:
        across = (channels + config.width - 1) // config.width
    return program // across // team * across + program % across, program // across % team, teams


@triton.jit
def area_of(
    slab: tl.tensor,
    member: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    run: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> "tuple[Area, tl.tensor, tl.tensor]":
    """The area, its first channel counted through all domains, and how many channels it has."""
    if not config.planar:
        channels = channels // config.vector * config.vector
    slabs_per_domain = (channels + config.width - 1) // config.width
    domain = slab // slabs_per_domain
    first = slab % slabs_per_domain * config.width
    last = tl.minimum(first + config.width, channels)
    start = member * part * config.values_per_position
    end = tl.minimum(member * part + part, positions) * config.values_per_position
    origin = domain * positions * channels
    area = first, last, start, end, origin, channels, run * config.values_per_position
    return area, domain * channels + first, last - first


@triton.jit
def with_gap(area: "Area", gap: tl.tensor, config: tl.constexpr) -> "Area":
    """The same area in a tensor that leaves out so many vectors after each position, if any."""
    first, last, start, end, origin, channels, run = area
    if gap is not None:
        origin = origin // channels * (channels + gap * config.vector)
        channels += gap * config.vector
    return first, last, start, end, origin, channels, run


@triton.jit
def locate(
    area: "Area", start: tl.tensor, length: tl.constexpr, stride: tl.constexpr, config: tl.constexpr
) -> "Pair":
    """Offsets and validity for `length` positions, at every `stride`th place of the last axis."""
    first, last, _, end, origin, channels, run = area
    if config.planar:
        channel = (first + tl.arange(0, config.tile_channels))[:, None]
        position = (start + tl.arange(0, length // stride) * stride)[None, :]
        offset = channel * run + position
        if not config.one_run:
            offset += position // run * (run * (channels - 1))
    else:
        channel = (first + tl.arange(0, config.tile_channels // stride) * stride)[None, :]
        position = (start + tl.arange(0, length))[:, None]
        offset = origin + position * channels + channel
    return offset, (channel < last) & (position < end)


@triton.jit
def zero_tile(config: tl.constexpr) -> tl.tensor:
    channels = spread(tl.zeros([config.tile_channels], tl.float32), config)
    return channels + tl.expand_dims(
        tl.zeros([config.tile_positions], tl.float32), 1 - config.position_axis
    )


@triton.jit
def fold(long_tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Adds up the `unroll` tiles of a long one."""
    if config.planar:
        tiles = tl.reshape(long_tile, [config.tile_channels, config.unroll, config.tile_positions])
    else:
        tiles = tl.reshape(long_tile, [config.unroll, config.tile_positions, config.tile_channels])
    return tl.sum(tiles, config.position_axis)


@triton.jit
def visits(positions: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """How many of a part's first `positions` positions fall on each place of the tile."""
    place = (
        tl.arange(0, config.tile_positions)
        // config.values_per_position
        * config.values_per_position
    )
    count = (positions + (config.tile_positions - 1) - place) // config.tile_positions
    return tl.expand_dims(count.to(tl.float32), 1 - config.position_axis)


@triton.jit
def spread(per_channel: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(per_channel, config.position_axis)


@triton.jit
def to_channels(per_group: tl.tensor, config: tl.constexpr) -> tl.tensor:
    if config.group > 1:
        group = tl.minimum(
            tl.arange(0, config.tile_channels) // config.group, config.tile_groups - 1
        )
        per_group = tl.gather(per_group, group, 0)
    return per_group


@triton.jit
def read(
    tensor: tl.tensor, offset: tl.tensor, valid: tl.tensor, last_use: tl.constexpr
) -> tl.tensor:
    policy: tl.constexpr = "evict_first" if last_use else ""
    return tl.load(tensor + offset, mask=valid, other=0.0, eviction_policy=policy).to(tl.float32)


@triton.jit
def read_incoming(
    gradient: tl.tensor,
    area: "Area",
    start: tl.tensor,
    length: tl.constexpr,
    spatial: tl.tensor,
    last_use: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """In a `crossed` sweep the gradient alone is planar, with `spatial` positions in each plane."""
    offset, valid = locate(area, start, length, 1, config)
    if config.crossed:
        first, last, _, end, origin, channels, _ = area
        # None of these changes; they tell the compiler that wide accesses are allowed.
        start = start // config.vector * config.vector
        end = end // config.vector * config.vector
        spatial = spatial // config.vector * config.vector
        before = origin // channels // config.vector * config.vector
        channel = (first + tl.arange(0, config.tile_channels))[None, :]
        position = (start + tl.arange(0, length))[:, None]
        row = before + position
        offset = row // spatial * (spatial * (channels - 1)) + row + channel * spatial
        valid = (channel < last) & (position < end)
    return read(gradient, offset, valid, last_use)


@triton.jit
def write(
    tensor: tl.tensor, offset: tl.tensor, value: tl.tensor, valid: tl.tensor, config: tl.constexpr
) -> None:
    tl.store(tensor + offset, value, mask=valid, cache_modifier=".cs" if config.streaming else "")


@triton.jit
def flat(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, [tile.numel])


@triton.jit
def write_mask(
    mask: tl.tensor,
    opened: tl.tensor,
    area: "Area",
    start: tl.tensor,
    length: tl.constexpr,
    config: tl.constexpr,
) -> None:
    offset, valid = locate(area, start, length, 8, config)
    # Flat, because the compiler cannot see which axis of these bytes is the contiguous one.
    bits = tl.reshape(opened.to(tl.int32), [offset.numel, 8]) << tl.arange(0, 8)
    tl.store(mask + (flat(offset) >> 3), tl.sum(bits, 1).to(tl.uint8), mask=flat(valid))


@triton.jit
def read_mask(
    mask: tl.tensor, area: "Area", start: tl.tensor, length: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """One load serves a whole vector, since none straddles a byte."""
    offset, valid = locate(area, start, length, config.vector, config)
    bits = tl.load(mask + (flat(offset) >> 3), mask=flat(valid), other=0).to(tl.int32)
    bits = (bits >> (flat(offset) & 7).to(tl.int32))[:, None] & (1 << tl.arange(0, config.vector))
    return tl.reshape(bits != 0, [offset.shape[0], offset.shape[1] * config.vector])
