"""activation((x * scale * factor + shift + offset + residual * residual_scale) * gain).

sweep.py tells who owns what. Every tensor crosses memory once. Backward sums for the scale and the
shift as it writes the other gradients, and a second launch adds up what the programs have left.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate, backpropagate, gate, is_open
from hybridops.triton_kernels.common.reduce import Pair, span, store_pairs, sum_runs
from hybridops.triton_kernels.common.sweep import (
    Area,
    area_of,
    fold,
    locate,
    read,
    read_incoming,
    read_mask,
    spread,
    take_seat,
    write,
    write_mask,
    zero_tile,
)


@triton.jit
def or_else(number: tl.tensor, default: tl.constexpr) -> tl.tensor:
    return tl.full([], default, tl.float32) if number is None else number


@triton.jit
def load_factor(
    tensor: tl.tensor,
    default: tl.constexpr,
    sample_stride: tl.tensor,
    channel_stride: tl.tensor,
    where: "Area",
    config: tl.constexpr,
) -> tl.tensor:
    channel, present, parameters, group_size = where
    if tensor is None:
        values = tl.full(channel.shape, default, tl.float32)
    else:
        plane = channel if config.group == 1 else channel // group_size
        index = plane // parameters * sample_stride + plane % parameters * channel_stride
        values = tl.load(tensor + index, mask=present, other=0.0).to(tl.float32)
    return spread(values, config)


@triton.jit
def before_activation(
    x: tl.tensor, residual: tl.tensor, affine: "Area", place: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    value = x * affine[0] + affine[1]
    if residual is not None:
        value += read(residual, place, valid, False) * affine[3]
    return value * affine[2]


@triton.jit
def scale_shift_forward(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    residual_scale: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    factor: tl.tensor,
    offset: tl.tensor,
    gain: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    run: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    parameters: tl.tensor,
    group_size: tl.tensor,
    scale_sample: tl.tensor,
    scale_channel: tl.tensor,
    shift_sample: tl.tensor,
    shift_channel: tl.tensor,
    config: tl.constexpr,
) -> None:
    slab, member, _ = take_seat(channels, team, config)
    area, first, width = area_of(slab, member, channels, positions, run, part, config)
    channel = first + tl.arange(0, config.tile_channels)
    where, outer = (channel, channel < first + width, parameters, group_size), or_else(gain, 1.0)
    times = load_factor(scale, 1.0, scale_sample, scale_channel, where, config)
    plus = load_factor(shift, 0.0, shift_sample, shift_channel, where, config)
    weight = load_factor(residual_scale, 1.0, scale_sample, scale_channel, where, config)
    affine = times * or_else(factor, 1.0), plus + or_else(offset, 0.0), outer, weight
    for start in span(area[2], area[3], config.long_tile):
        place, valid = locate(area, start, config.long_tile, 1, config)
        value = before_activation(read(x, place, valid, False), residual, affine, place, valid)
        write(y, place, activate(value, config.activation), valid, config)
        if config.writes_mask:
            opened = is_open(value, config.activation)
            write_mask(mask, opened, area, start, config.long_tile, config)


@triton.jit
def write_gradients(
    grad_scale: tl.tensor, grad_shift: tl.tensor, index: tl.tensor, sums: "Pair", valid: tl.tensor
) -> None:
    if grad_shift is not None:
        tl.store(grad_shift + index, sums[0], mask=valid)
    if grad_scale is not None:
        tl.store(grad_scale + index, sums[1], mask=valid)


@triton.jit
def scale_shift_backward(
    grad_y: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    residual_scale: tl.tensor,
    mask: tl.tensor,
    grad_x: tl.tensor,
    grad_scale: tl.tensor,
    grad_shift: tl.tensor,
    grad_residual: tl.tensor,
    partials: tl.tensor,
    factor: tl.tensor,
    offset: tl.tensor,
    gain: tl.tensor,
    spatial: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    run: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    parameters: tl.tensor,
    group_size: tl.tensor,
    scale_sample: tl.tensor,
    scale_channel: tl.tensor,
    shift_sample: tl.tensor,
    shift_channel: tl.tensor,
    config: tl.constexpr,
) -> None:
    slab, member, _ = take_seat(channels, team, config)
    area, first, width = area_of(slab, member, channels, positions, run, part, config)
    channel = first + tl.arange(0, config.tile_channels)
    where, outer = (channel, channel < first + width, parameters, group_size), or_else(gain, 1.0)
    inner = or_else(factor, 1.0) * outer
    times = load_factor(scale, 1.0, scale_sample, scale_channel, where, config)
    plus = load_factor(shift, 0.0, shift_sample, shift_channel, where, config)
    weight = load_factor(residual_scale, 1.0, scale_sample, scale_channel, where, config)
    affine = times * or_else(factor, 1.0), plus + or_else(offset, 0.0), outer, weight
    plains, projections = zero_tile(config), zero_tile(config)
    for start in span(area[2], area[3], config.long_tile):
        place, valid = locate(area, start, config.long_tile, 1, config)
        gradient = read_incoming(grad_y, area, start, config.long_tile, spatial, False, config)
        if x is not None:
            value = read(x, place, valid, False)
        if config.slope == "mask":
            opened = read_mask(mask, area, start, config.long_tile, config)
            gradient = gate(opened, gradient, config.activation)
        elif config.slope == "output":
            gradient = backpropagate(value, gradient, config.activation)
        elif config.recomputes:
            before = before_activation(value, residual, affine, place, valid)
            # Beyond the edge, the made-up input may overflow the slope.
            gradient = tl.where(valid, backpropagate(before, gradient, config.activation), 0.0)
        if grad_x is not None:
            write(grad_x, place, gradient * (affine[0] * outer), valid, config)
        if grad_residual is not None:
            write(grad_residual, place, gradient * (weight * outer), valid, config)
        if grad_shift is not None:
            plains += fold(gradient, config)
        if grad_scale is not None:
            projections += fold(gradient * value, config)
    if config.stage == "reduce":
        plain = tl.sum(plains, config.position_axis) * outer
        projected = tl.sum(projections, config.position_axis) * inner
        if config.records:
            write_gradients(grad_scale, grad_shift, channel, (plain, projected), where[1])
        else:
            store_pairs(partials, channel * team + member, plain, projected, where[1])


@triton.jit
def scale_shift_sums(
    grad_scale: tl.tensor,
    grad_shift: tl.tensor,
    partials: tl.tensor,
    items: tl.tensor,
    run: tl.tensor,
    count: tl.tensor,
    config: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(config.Index) * config.items + tl.arange(0, config.items)
    sums = sum_runs(partials, item, items, run, count, config)
    write_gradients(grad_scale, grad_shift, item, sums, item < items)
