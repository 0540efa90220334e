"""BatchNorm and GroupNorm with a residual and an activation. sweep.py tells who owns what.

Where a program `holds` its part in registers, forward crosses memory twice. Otherwise the input is
read twice: three crossings forward, five backward, and one more each way with a residual. The
second read goes backwards, so that it starts in L2.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate, backpropagate, gate, is_open
from hybridops.triton_kernels.common.reduce import (
    Pair,
    load_pairs,
    meet_at,
    merge_moments,
    merge_partial_moments,
    only_if,
    span,
    store_pairs,
    sum_runs,
)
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
    to_channels,
    visits,
    with_gap,
    write,
    write_mask,
    zero_tile,
)


@triton.jit
def size_of(group_size: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """A `config.group` of 0 serves groups of any size, in the split form."""
    return config.group if config.group > 0 else group_size


@triton.jit
def group_of(channel: tl.tensor, counts: "Pair", config: tl.constexpr) -> tl.tensor:
    """`counts` are the length of the weight, and the size of a group."""
    return channel % counts[0] if config.unfolded else channel // size_of(counts[1], config)


@triton.jit
def parameter_or(
    default: tl.constexpr,
    tensor: tl.tensor,
    channel: tl.tensor,
    valid: tl.tensor,
    counts: "Pair",
    config: tl.constexpr,
) -> tl.tensor:
    if tensor is None:
        result = tl.full(channel.shape, default, tl.float32)
    else:
        index = channel % counts[0] if config.per_sample else group_of(channel, counts, config)
        result = tl.load(tensor + index, mask=valid, other=0.0).to(tl.float32)
    return result


@triton.jit
def factor_or(
    default: tl.constexpr,
    tensor: tl.tensor,
    per_sample: tl.constexpr,
    channel: tl.tensor,
    valid: tl.tensor,
    counts: "Pair",
    config: tl.constexpr,
) -> tl.tensor:
    """For the bias before the norm, or the scale or the shift after it."""
    if per_sample:
        result = tl.load(tensor + channel, mask=valid, other=0.0).to(tl.float32)
    else:
        result = parameter_or(default, tensor, channel, valid, counts, config)
    return result


@triton.jit
def load_affine(
    tensors: "Area", scale: tl.tensor, shift: tl.tensor, config: tl.constexpr
) -> "Pair":
    """The weight and the bias, with the scale and the shift after the norm made part of them."""
    weight, bias, channel, valid, counts = tensors
    if scale is not None:
        factor = factor_or(1.0, scale, config.scale_per_sample, channel, valid, counts, config)
        weight, bias = weight * factor, bias * factor
    if shift is not None:
        bias += factor_or(0.0, shift, config.shift_per_sample, channel, valid, counts, config)
    return weight, bias


@triton.jit
def load_prologue(
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
    config: tl.constexpr,
) -> "Area":
    """The mean, scale, bias and rstd of a BatchNorm that the input has yet to pass, if any."""
    if config.has_prologue:
        mean = spread(tl.load(statistics + 2 * index, mask=valid, other=0.0), config)
        rstd = spread(tl.load(statistics + 2 * index + 1, mask=valid, other=0.0), config)
        scale = spread(tl.load(weight + index, mask=valid, other=0.0), config) * rstd
        result = mean, scale, spread(tl.load(bias + index, mask=valid, other=0.0), config), rstd
    else:
        result = index, index, index, index  # never read
    return result


@triton.jit
def through(prologue: "Area", x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    if config.has_prologue:
        x = activate((x - prologue[0]) * prologue[1] + prologue[2], config.prologue_activation)
    return x


@triton.jit
def reduce_moments(x: tl.tensor, prologue: "Area", area: "Area", config: tl.constexpr) -> "Pair":
    """Welford's update, `unroll` tiles at a time, in each place of the tile by itself."""
    first, end = area[2], area[3]
    # The first batch measures from a sample; an outlier there costs that batch's few bits.
    offset, valid = locate(area, first, config.tile_positions, 1, config)
    mean = through(prologue, read(x, offset, valid, False), config)
    squares = tl.where(
        valid, 0.0, read(x, offset, valid, False)
    )  # zeros, but in the layout of the loads
    for start in span(first, end, config.long_tile, num_stages=config.stages):
        tiles = ()  # type: tuple[Pair, ...]
        for i in tl.static_range(config.unroll):
            offsets, inside = locate(
                area, start + i * config.tile_positions, config.tile_positions, 1, config
            )
            tiles += ((read(x, offsets, inside, False), inside),)
        total = zero_tile(config)
        for i in tl.static_range(config.unroll):
            distance = tl.where(tiles[i][1], through(prologue, tiles[i][0], config) - mean, 0.0)
            total += distance
            squares += distance * distance
        count = visits(tl.minimum(start + config.long_tile, end) - first, config)
        step = total * (1.0 / tl.maximum(count, 1.0))
        mean += step
        squares -= total * step
    count = visits(end - first, config) + zero_tile(config)
    return merge_moments(count, mean, squares, (end - first).to(tl.float32), config.position_axis)


@triton.jit
def held_moments(held: tl.tensor, valid: tl.tensor, area: "Area", config: tl.constexpr) -> "Pair":
    """Two passes over a part that lies in registers; the second also corrects the mean."""
    values = (area[3] - area[2]).to(tl.float32)
    rough = tl.sum(tl.where(valid, held, 0.0), config.position_axis) / values
    distance = tl.where(valid, held - spread(rough, config), 0.0)
    excess = tl.sum(distance, config.position_axis)
    squares = tl.sum(distance * distance, config.position_axis) - excess * (excess / values)
    return rough + excess / values, tl.where(squares < 0.0, 0.0, squares)


@triton.jit
def load_running(
    running_mean: tl.tensor, running_var: tl.tensor, group: tl.tensor, valid: tl.tensor
) -> "Pair":
    """Early, so that nothing waits for it."""
    if running_mean is None:
        old = group, group  # never read
    else:
        old = tl.load(running_mean + group, mask=valid), tl.load(running_var + group, mask=valid)
    return old


@triton.jit
def record_moments(
    group: tl.tensor,
    valid: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    values: tl.tensor,
    statistics: tl.tensor,
    old: "Pair",
    next_mean: tl.tensor,
    next_var: tl.tensor,
    input_bias: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
) -> tl.tensor:
    """Returns the reciprocal of the standard deviation."""
    rstd = tl.rsqrt(squares / values + eps)
    store_pairs(statistics, group, mean, rstd, valid)
    if next_mean is not None:
        old_mean, old_var = old[0].to(tl.float32), old[1].to(tl.float32)
        # Several threads may hold one group, and the old and the next may be one tensor.
        tl.debug_barrier()
        # A batch's own mean cancels a bias, so only the running one needs it.
        if input_bias is not None:
            mean += tl.load(input_bias + group, mask=valid).to(tl.float32)
        unbiased = squares / (values - 1.0)
        tl.store(next_mean + group, (1.0 - momentum) * old_mean + momentum * mean, mask=valid)
        tl.store(next_var + group, (1.0 - momentum) * old_var + momentum * unbiased, mask=valid)
    return rstd


@triton.jit
def wait_for_team(
    counters: tl.tensor, slab: tl.tensor, team: tl.tensor, config: tl.constexpr
) -> None:
    if config.meeting == "counter":
        meet_at(counters + slab, team)
    else:
        tl.debug_barrier()


@triton.jit
def mirrored(start: tl.tensor, area: "Area", config: tl.constexpr) -> tl.tensor:
    """The tile that is as far from the last as this one is from the first."""
    return area[2] + (area[3] - start - 1) // config.long_tile * config.long_tile


@triton.jit
def write_output(
    value: tl.tensor,
    affine: "Area",
    residual: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    area: "Area",
    start: tl.tensor,
    config: tl.constexpr,
) -> None:
    mean, scale, shift = affine
    offset, valid = locate(area, start, config.long_tile, 1, config)
    # Folding the mean into the bias would lose digits when it is large.
    value = (value - mean) * scale + shift
    if residual is not None:
        value += read(residual, offset, valid, config.streaming)
    write(y, offset, activate(value, config.activation), valid, config)
    if config.writes_mask:
        write_mask(mask, is_open(value, config.activation), area, start, config.long_tile, config)


@triton.jit
def norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    next_mean: tl.tensor,
    next_var: tl.tensor,
    input_bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    prologue_statistics: tl.tensor,
    prologue_weight: tl.tensor,
    prologue_bias: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    x_gap: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    run: tl.tensor,
    slabs: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    parameters: tl.tensor,
    group_size: tl.tensor,
    values: tl.tensor,
    config: tl.constexpr,
) -> None:
    counts = parameters, group_size
    first_slab, member, teams = take_seat(channels, team, config)
    for slab in span(first_slab, slabs, teams):
        area, first, width = area_of(slab, member, channels, positions, run, part, config)
        channel = first + tl.arange(0, config.tile_channels)
        present = channel < first + width
        gain = parameter_or(1.0, weight, channel, present, counts, config)
        offset = parameter_or(0.0, bias, channel, present, counts, config)
        gain, offset = load_affine((gain, offset, channel, present, counts), scale, shift, config)
        added = factor_or(
            0.0, input_bias, config.input_bias_per_sample, channel, present, counts, config
        )
        prologue = load_prologue(
            prologue_statistics,
            prologue_weight,
            prologue_bias,
            channel % parameters,
            present,
            config,
        )

        in_x = with_gap(area, x_gap, config)
        if config.stage == "fused":
            group = first // config.group + tl.arange(0, config.tile_groups)
            whole = group < (first + width) // config.group
            old = load_running(running_mean, running_var, group, only_if(whole, member == 0))
        if config.stage != "apply":
            if config.holds:
                places, inside = locate(in_x, area[2], config.long_tile, 1, config)
                held = through(prologue, read(x, places, inside, config.streaming), config)
                mean, squares = held_moments(held, inside, area, config)
            else:
                mean, squares = reduce_moments(x, prologue, in_x, config)
            if config.biased:
                mean += added
            store_pairs(partials, channel * team + member, mean, squares, present)
        if config.stage == "fused":
            wait_for_team(counters, slab, team, config)
            center, spread_ = merge_partial_moments(
                partials, None, group, whole, positions, part, team, config.group, values, config
            )
            rstd = record_moments(
                group, only_if(whole, member == 0), center, spread_, values,
                statistics, old, next_mean, next_var, input_bias, eps, momentum,
            )  # fmt: skip
            mean, rstd = to_channels(center, config), to_channels(rstd, config)
        elif config.frozen:
            group = group_of(channel, counts, config)
            if running_mean is None:
                mean, rstd = tl.zeros_like(gain), tl.zeros_like(gain) + 1.0
            else:
                mean = tl.load(running_mean + group, mask=present).to(tl.float32)
                rstd = tl.rsqrt(tl.load(running_var + group, mask=present).to(tl.float32) + eps)
            if input_bias is not None:
                mean -= added
            leads = only_if(present, member == 0) & (channel == group * size_of(group_size, config))
            store_pairs(statistics, group, mean, rstd, leads)
        elif config.stage == "apply":
            mean = tl.load(statistics + group_of(channel, counts, config) * 2, mask=present)
            rstd = tl.load(statistics + group_of(channel, counts, config) * 2 + 1, mask=present)

        if config.stage != "reduce":
            if config.biased:
                mean -= added
            affine = spread(mean, config), spread(gain * rstd, config), spread(offset, config)
            if config.holds:
                write_output(held, affine, residual, y, mask, area, area[2], config)
            else:
                for ahead in span(area[2], area[3], config.long_tile, num_stages=config.stages):
                    start = mirrored(ahead, area, config)
                    place, valid = locate(in_x, start, config.long_tile, 1, config)
                    value = through(prologue, read(x, place, valid, config.streaming), config)
                    write_output(value, affine, residual, y, mask, area, start, config)


@triton.jit
def norm_finish_forward(
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    next_mean: tl.tensor,
    next_var: tl.tensor,
    input_bias: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    positions: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    values: tl.tensor,
    config: tl.constexpr,
) -> None:
    group = own_items(config)
    old = load_running(running_mean, running_var, group, group < groups)
    mean, squares = merge_partial_moments(
        partials,
        counts,
        group,
        group < groups,
        positions,
        part,
        team,
        size_of(group_size, config),
        values,
        config,
    )
    if totals is None:
        record_moments(
            group, group < groups, mean, squares, values,
            statistics, old, next_mean, next_var, input_bias, eps, momentum,
        )  # fmt: skip
    else:  # the message to other ranks
        store_pairs(totals, group, mean, squares, group < groups)
        zero = tl.zeros_like(mean)
        store_pairs(totals, group + groups, zero + values, zero, group == 0)


@triton.jit
def own_items(config: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(config.Index) * config.items + tl.arange(0, config.items)


@triton.jit
def read_gradient(
    x: tl.tensor,
    grad_y: tl.tensor,
    residual: tl.tensor,
    mask: tl.tensor,
    affine: "Area",
    areas: "Area",
    start: tl.tensor,
    length: tl.constexpr,
    spatial: tl.tensor,
    last_use: tl.constexpr,
    config: tl.constexpr,
) -> "Area":
    """A tile's offsets, validity, raw and centred input, and gradient before the activation."""
    mean, scale, shift, prologue = affine
    area, in_x, in_gradient = areas
    offset, valid = locate(area, start, length, 1, config)
    raw = read(x, locate(in_x, start, length, 1, config)[0], valid, last_use)
    centred = through(prologue, raw, config) - mean
    gradient = read_incoming(grad_y, in_gradient, start, length, spatial, last_use, config)
    if config.slope == "mask":
        gradient = gate(read_mask(mask, area, start, length, config), gradient, config.activation)
    elif config.activation != "none":
        value = centred * scale + shift
        if config.slope == "input_and_residual":
            value += read(residual, offset, valid, last_use)
        # Beyond the edge, the made-up input may overflow the slope.
        gradient = tl.where(valid, backpropagate(value, gradient, config.activation), 0.0)
    return offset, valid, raw, centred, gradient


@triton.jit
def merge_partial_sums(
    partials: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    valid: tl.tensor,
    team: tl.tensor,
    counts: "Pair",
    config: tl.constexpr,
) -> "Pair":
    """GroupNorm's weight varies within a group, so it enters before the sum; BatchNorm's after."""
    partials_per_group = team * size_of(counts[1], config)
    plain = tl.zeros([group.shape[0], config.chunk], tl.float32)
    projected = tl.zeros_like(plain)
    for start in span(tl.zeros([], config.Index), partials_per_group, config.chunk):
        i = (start + tl.arange(0, config.chunk))[None, :]
        present = valid[:, None] & (i < partials_per_group)
        first, second = load_pairs(partials, group[:, None] * partials_per_group + i, present)
        if config.per_sample:
            channel = group[:, None] * config.group + i // team
            factor = parameter_or(1.0, weight, channel, present, counts, config)
            factor = load_affine((factor, factor, channel, present, counts), scale, None, config)[0]
            first, second = first * factor, second * factor
        plain += first
        projected += second
    return tl.sum(plain, 1), tl.sum(projected, 1)


@triton.jit
def write_gradients(
    grad_weight: tl.tensor, grad_bias: tl.tensor, index: tl.tensor, sums: "Pair", valid: tl.tensor
) -> None:
    if grad_bias is not None:
        tl.store(grad_bias + index, sums[0], mask=valid)
    if grad_weight is not None:
        tl.store(grad_weight + index, sums[1], mask=valid)


@triton.jit
def norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    mask: tl.tensor,
    statistics: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_residual: tl.tensor,
    input_bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    bias_partials: tl.tensor,
    prologue_statistics: tl.tensor,
    prologue_weight: tl.tensor,
    prologue_bias: tl.tensor,
    prologue_partials: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    population: tl.tensor,
    counters: tl.tensor,
    spatial: tl.tensor,
    x_gap: tl.tensor,
    grad_y_gap: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    run: tl.tensor,
    slabs: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    parameters: tl.tensor,
    group_size: tl.tensor,
    values: tl.tensor,
    config: tl.constexpr,
) -> None:
    counts = parameters, group_size
    first_slab, member, teams = take_seat(channels, team, config)
    for slab in span(first_slab, slabs, teams):
        area, first, width = area_of(slab, member, channels, positions, run, part, config)
        channel = first + tl.arange(0, config.tile_channels)
        present = channel < first + width
        known = statistics + group_of(channel, counts, config) * 2
        mean = tl.load(known, mask=present, other=0.0)
        rstd = tl.load(known + 1, mask=present, other=0.0)
        if config.biased:
            mean -= factor_or(
                0.0, input_bias, config.input_bias_per_sample, channel, present, counts, config
            )
        gain = parameter_or(1.0, weight, channel, present, counts, config)
        lift = parameter_or(0.0, bias, channel, present, counts, config)
        gain, lift = load_affine((gain, lift, channel, present, counts), scale, shift, config)
        gain *= rstd
        prologue = load_prologue(
            prologue_statistics,
            prologue_weight,
            prologue_bias,
            channel % parameters,
            present,
            config,
        )
        affine = spread(mean, config), spread(gain, config), spread(lift, config), prologue
        areas = area, with_gap(area, x_gap, config), with_gap(area, grad_y_gap, config)

        if config.stage != "apply":
            plains, projections = zero_tile(config), zero_tile(config)
            for start in span(area[2], area[3], config.long_tile, num_stages=config.stages):
                for i in tl.static_range(config.unroll):
                    offset, valid, _, centred, gradient = read_gradient(
                        x,
                        grad_y,
                        residual,
                        mask,
                        affine,
                        areas,
                        start + i * config.tile_positions,
                        config.tile_positions,
                        spatial,
                        config.frozen,
                        config,
                    )
                    plains += gradient
                    projections += gradient * centred
                    # With fixed statistics, the input's gradient waits for no sum.
                    if config.frozen:
                        write(grad_x, offset, gradient * affine[1], valid, config)
                        if grad_residual is not None:
                            write(grad_residual, offset, gradient, valid, config)
            plain = tl.sum(plains, config.position_axis)
            projected = tl.sum(projections, config.position_axis) * rstd
            if config.records:
                write_gradients(grad_weight, grad_bias, channel, (plain, projected), present)
            else:
                store_pairs(partials, channel * team + member, plain, projected, present)
        if config.stage == "fused":
            wait_for_team(counters, slab, team, config)
            group = first // config.group + tl.arange(0, config.tile_groups)
            whole = group < (first + width) // config.group
            sums = merge_partial_sums(partials, weight, scale, group, whole, team, counts, config)
            if not config.per_sample:
                write_gradients(grad_weight, grad_bias, group, sums, only_if(whole, member == 0))
            plain, projected = to_channels(sums[0], config), to_channels(sums[1], config)
        elif config.stage == "apply":
            plain = tl.load(totals + group_of(channel, counts, config) * 2, mask=present)
            projected = tl.load(totals + group_of(channel, counts, config) * 2 + 1, mask=present)

        if config.stage != "reduce":
            # Where other ranks have added to the totals, only the device knows their count.
            count = values if population is None else tl.load(population)
            factor = (rstd if config.per_sample else gain) / count
            level, tilt = spread(plain * factor, config), spread(projected * factor * rstd, config)
            earlier_plain, earlier_projected = zero_tile(config), zero_tile(config)
            for forwards in span(area[2], area[3], config.long_tile, num_stages=config.stages):
                place = mirrored(forwards, area, config)
                offsets, inside, raw, distance, gated = read_gradient(
                    x,
                    grad_y,
                    residual,
                    mask,
                    affine,
                    areas,
                    place,
                    config.long_tile,
                    spatial,
                    config.streaming,
                    config,
                )
                result = gated * affine[1] - level - distance * tilt
                if config.biased:
                    earlier_plain += fold(tl.where(inside, result, 0.0), config)
                if config.has_prologue:
                    raw -= prologue[0]
                    result = backpropagate(
                        raw * prologue[1] + prologue[2], result, config.prologue_activation
                    )
                    result = tl.where(inside, result, 0.0)
                    earlier_plain += fold(result, config)
                    earlier_projected += fold(result * raw, config)
                    result *= prologue[1]
                write(grad_x, offsets, result, inside, config)
                if grad_residual is not None:
                    write(grad_residual, offsets, gated, inside, config)
            if config.biased:
                drift = tl.sum(earlier_plain, config.position_axis)
                store_pairs(bias_partials, channel * team + member, drift, drift * 0.0, present)
            if config.has_prologue:
                earlier = (
                    tl.sum(earlier_plain, config.position_axis),
                    tl.sum(earlier_projected * prologue[3], config.position_axis),
                )
                store_pairs(
                    prologue_partials, channel * team + member, earlier[0], earlier[1], present
                )


@triton.jit
def norm_finish_backward(
    weight: tl.tensor,
    scale: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    team: tl.tensor,
    groups: tl.tensor,
    parameters: tl.tensor,
    group_size: tl.tensor,
    config: tl.constexpr,
) -> None:
    group, counts = own_items(config), (parameters, group_size)
    sums = merge_partial_sums(partials, weight, scale, group, group < groups, team, counts, config)
    if totals is not None:
        store_pairs(totals, group, sums[0], sums[1], group < groups)
    if not config.per_sample:
        write_gradients(grad_weight, grad_bias, group, sums, group < groups)


@triton.jit
def norm_parameter_gradients(
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    partials: tl.tensor,
    team: tl.tensor,
    groups: tl.tensor,
    parameters: tl.tensor,
    config: tl.constexpr,
) -> None:
    """GroupNorm's parameter gradients: the partials that backward left, summed over the samples."""
    parameter = own_items(config)
    count = groups * config.group // parameters * team
    sums = sum_runs(partials, parameter, parameters, team, count, config)
    write_gradients(grad_weight, grad_bias, parameter, sums, parameter < parameters)


@triton.jit
def norm_factor_gradients(
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_input_bias: tl.tensor,
    grad_scale: tl.tensor,
    grad_shift: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,
    samples: tl.tensor,
    parameters: tl.tensor,
    team: tl.tensor,
    applying_team: tl.tensor,
    config: tl.constexpr,
) -> None:
    """The gradients of the factors, the weight and the bias. A program takes one channel."""
    parameter, counts = tl.program_id(0).to(config.Index), (parameters, parameters)
    zeros = tl.zeros([config.items], tl.float32)
    of_weight, of_bias, of_input, of_scale, of_shift = zeros, zeros, zeros, zeros, zeros
    for start in span(tl.zeros([], config.Index), samples, config.items):
        sample = start + tl.arange(0, config.items)
        channel, valid = sample * parameters + parameter, sample < samples
        plain, projected = sum_runs(partials, channel, samples * parameters, team, team, config)
        factor = factor_or(1.0, scale, config.scale_per_sample, channel, valid, counts, config)
        normal = projected * parameter_or(1.0, weight, channel, valid, counts, config)
        normal += plain * parameter_or(0.0, bias, channel, valid, counts, config)
        of_weight, of_bias = of_weight + projected * factor, of_bias + plain * factor
        of_scale, of_shift = of_scale + normal, of_shift + plain
        if config.scale_per_sample:
            tl.store(grad_scale + channel, normal, mask=valid)
        if config.shift_per_sample:
            tl.store(grad_shift + channel, plain, mask=valid)
        if bias_partials is not None:
            drift = sum_runs(
                bias_partials, channel, samples * parameters, applying_team, applying_team, config
            )[0]
            of_input += drift
            if config.input_bias_per_sample:
                tl.store(grad_input_bias + channel, drift, mask=valid)
    put_total(grad_weight, parameter, of_weight, False)
    put_total(grad_bias, parameter, of_bias, False)
    put_total(grad_input_bias, parameter, of_input, config.input_bias_per_sample)
    put_total(grad_scale, parameter, of_scale, config.scale_per_sample)
    put_total(grad_shift, parameter, of_shift, config.shift_per_sample)


@triton.jit
def put_total(
    gradient: tl.tensor, parameter: tl.tensor, terms: tl.tensor, per_sample: tl.constexpr
) -> None:
    if gradient is not None and not per_sample:
        tl.store(gradient + parameter, tl.sum(terms, 0))


@triton.jit
def norm_mask(y: tl.tensor, mask: tl.tensor, elements: tl.tensor, config: tl.constexpr) -> None:
    """The mask, read off the output, for rows that do not fill whole bytes."""
    byte = tl.program_id(0).to(config.Index) * config.threads + tl.arange(0, config.threads)
    offset = byte[:, None] * 8 + tl.arange(0, 8)
    opened = is_open(read(y, offset, offset < elements, False), config.activation)
    bits = opened.to(tl.int32) << tl.arange(0, 8)
    tl.store(mask + byte, tl.sum(bits, 1).to(tl.uint8), mask=byte * 8 < elements)
