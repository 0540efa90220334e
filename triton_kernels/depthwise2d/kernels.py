"""Depthwise convolution over images: the arithmetic. walk.py tells who owns what.

A seat holds the sums of all rows that its windows have begun, so every tensor crosses memory once.
In backward each program leaves its sums as [member][sum][channel]: each tap's, the bias's, and the
input bias's.
"""

# Triton can neither unpack a tuple into another, nor take the annotation of one that grows.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate
from hybridops.triton_kernels.common.reduce import span
from hybridops.triton_kernels.depthwise2d.any_window import (  # noqa: F401
    depthwise2d_any_backward,
    depthwise2d_any_forward,
)
from hybridops.triton_kernels.depthwise2d.walk import (
    Tiles,
    address,
    affine_of,
    columns_of,
    has,
    parameter,
    read_rows,
    read_weights,
    repeated,
    take_seat,
    take_turn,
    widened,
)


@triton.jit
def convolve(
    total: tl.tensor,
    rows: "Tiles",
    weights: "Tiles",
    down: tl.constexpr,
    i: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Adds one row of taps to the sum for the strip's `i`-th column."""
    row: tl.constexpr = down * config.dilation_down % config.stride_down
    for across in tl.static_range(config.taps_across):
        value = rows[row * config.span + i * config.stride_across + across * config.dilation_across]
        total += value * weights[down * config.taps_across + across]
    return total


@triton.jit
def advance(
    sums: "Tiles", rows: "Tiles", weights: "Tiles", bias: tl.tensor, config: tl.constexpr
) -> "Tiles":
    """Adds a stride of rows to the sums, before which those of one more row begin."""
    found, sums = (), repeated(bias, config.strip) + sums
    for age in tl.static_range(len(sums) // config.strip):
        for i in tl.static_range(config.strip):
            total = sums[age * config.strip + i]
            for down in tl.static_range(config.taps_down):
                if down * config.dilation_down // config.stride_down == age:
                    total = convolve(total, rows, weights, down, i, config)
            found += (total,)
    return found


@triton.jit
def depthwise2d_forward(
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
    strips: tl.tensor,
    bands: tl.tensor,
    steps: tl.tensor,
    steps_of_sample: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Its strips and bands are those of y. A step reads a stride of rows, and ends a row of y."""
    stride: tl.constexpr = config.stride_down
    strip: tl.constexpr = config.strip
    lag: tl.constexpr = (config.taps_down - 1) * config.dilation_down // stride
    member, channel = take_seat(config)
    factor, term = affine_of(bias, mean, variance, gain, offset, eps, channel, config)
    weights, before = (
        read_weights(weight, factor, channel, config),
        parameter(input_bias, channel, config),
    )
    after = tl.broadcast_to(term, [config.seats, config.lanes])
    depth, above = steps.to(tl.int32), top.to(tl.int32)
    # With one band, the steps that would read only the padding above are left out.
    begin = tl.where(steps_of_sample == steps, above // stride, 0)
    for turn in span(member, tl.cdiv(bands * strips, config.seats), team):
        sample, band, own = take_turn(turn, steps_of_sample // steps, strips, config)
        first = band * depth
        start = first * stride - above
        where = sample, channel, own * strip * config.stride_across + config.first
        of_x = columns_of(where, (batch, height, width), 0, start + (depth + lag) * stride, config)
        where = sample, channel, own * strip
        of_y = columns_of(where, (batch, output_height, output_width), first, first + depth, config)
        sums = repeated(after, lag * strip)
        loaded = read_rows(x, of_x, start + begin * stride, stride, config.span, config)
        for step in span(begin, depth + lag, 1):
            rows = widened(loaded, before, of_x, start + step * stride, config.span, config)
            loaded = read_rows(x, of_x, start + (step + 1) * stride, stride, config.span, config)
            found = advance(sums, rows, weights, after, config)
            sums = found[: lag * strip]
            for i in tl.static_range(strip):
                row, result = (
                    first + step - lag,
                    activate(found[lag * strip + i], config.activation),
                )
                tl.store(address(y, of_y, row, i, config), result, mask=has(of_y, row, i))


@triton.jit
def meet(
    total: tl.tensor,
    gradients: "Tiles",
    factor: tl.tensor,
    i: tl.constexpr,
    across: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Adds a product with the gradient of the window, if any, that has this tap on column `i`."""
    start: tl.constexpr = i + config.left - across * config.dilation_across
    if start % config.stride_across == 0:
        total += gradients[start // config.stride_across - config.first] * factor
    return total


@triton.jit
def spread(sums: "Tiles", gradients: "Tiles", weights: "Tiles", config: tl.constexpr) -> "Tiles":
    """Adds a row of the gradient to the sums for the held rows of x."""
    found = ()
    for row in tl.static_range(len(sums) // config.strip):
        for i in tl.static_range(config.strip):
            total = sums[row * config.strip + i]
            for down in tl.static_range(config.taps_down):
                if down * config.dilation_down == row:
                    for across in tl.static_range(config.taps_across):
                        weight = weights[down * config.taps_across + across]
                        total = meet(total, gradients, weight, i, across, config)
            found += (total,)
    return found


@triton.jit
def project(totals: "Tiles", gradients: "Tiles", values: "Tiles", config: tl.constexpr) -> "Tiles":
    """Adds its products with the held rows of x to each tap's total."""
    found = ()
    for down in tl.static_range(config.taps_down):
        for across in tl.static_range(config.taps_across):
            total = totals[down * config.taps_across + across]
            for i in tl.static_range(config.strip):
                value = values[down * config.dilation_down * config.strip + i]
                total = meet(total, gradients, value, i, across, config)
            found += (total,)
    return found


@triton.jit
def write_rows(
    grad_x: tl.tensor,
    sums: "Tiles",
    columns: "Tiles",
    first: tl.tensor,
    drift: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Adds them to the `drift`, which is the input bias's gradient."""
    for row in tl.static_range(len(sums) // config.strip):
        for i in tl.static_range(config.strip):
            result, valid = sums[row * config.strip + i], has(columns, first + row, i)
            tl.store(address(grad_x, columns, first + row, i, config), result, mask=valid)
            if config.biases_input:
                drift += tl.where(valid, result, 0.0)
    return drift


@triton.jit
def depthwise2d_backward(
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
    strips: tl.tensor,
    bands: tl.tensor,
    steps: tl.tensor,
    steps_of_sample: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Its strips and bands are those of x. One step reads a row of the gradient."""
    stride: tl.constexpr = config.stride_down
    strip: tl.constexpr = config.strip
    reach: tl.constexpr = (config.taps_down - 1) * config.dilation_down
    # A step takes in a stride of rows of x, beside those that are `kept`.
    kept: tl.constexpr = reach + 1 - stride if reach >= stride else 0
    member, channel = take_seat(config)
    weights, before = (
        read_weights(weight, 1.0, channel, config),
        parameter(input_bias, channel, config),
    )
    zero = tl.zeros([config.seats, config.lanes], tl.float32)
    totals, plain, drift = repeated(zero, len(weights)), zero, zero
    depth, above = steps.to(tl.int32), top.to(tl.int32)
    # Windows that begin above a band reach into it. With one band, only those that exist are taken.
    is_whole = steps_of_sample == steps
    begin = 0 - tl.where(is_whole, above // stride, reach // stride)
    end = tl.where(is_whole, output_height.to(tl.int32) - above // stride, depth)
    for turn in span(member, tl.cdiv(bands * strips, config.seats), team):
        sample, band, own = take_turn(turn, steps_of_sample // steps, strips, config)
        first = above // stride + band * depth
        start = first * stride - above
        where = sample, channel, own * strip
        of_x = columns_of(where, (batch, height, width), start, start + depth * stride, config)
        where = sample, channel, own * (strip // config.stride_across) + config.first
        of_y = columns_of(where, (batch, output_height, output_width), 0, first + depth, config)
        row, sums = start + begin * stride, repeated(zero, kept * strip)
        values = sums
        if kept > 0:
            for r in span(tl.zeros([], tl.int32), kept, 1):
                loaded = read_rows(x, of_x, row + r, 1, strip, config)
                values = values[strip:] + widened(loaded, before, of_x, row + r, strip, config)
        incoming = read_rows(grad_y, of_y, first + begin, 1, config.span, config)
        entering = read_rows(x, of_x, row + kept, stride, strip, config)
        for step in span(begin, end, 1):
            row = start + step * stride
            gradients = [each.to(tl.float32) for each in incoming]
            held = values + widened(entering, before, of_x, row + kept, strip, config)
            incoming = read_rows(grad_y, of_y, first + step + 1, 1, config.span, config)
            entering = read_rows(x, of_x, row + stride + kept, stride, strip, config)
            found = spread(sums + repeated(zero, stride * strip), gradients, weights, config)
            totals = project(totals, gradients, held, config)
            values, sums = held[stride * strip :], found[stride * strip :]
            drift = write_rows(grad_x, found[: stride * strip], of_x, row, drift, config)
            if grad_bias is not None:
                # The first band also counts the windows above it, and the last strip those after.
                counts = tl.where(band == 0, 0, step) >= 0
                for i in tl.static_range(config.span + config.first):
                    if i == strip // config.stride_across:
                        counts &= own == strips - 1
                    plain += tl.where(counts, gradients[i - config.first], 0.0)
        # No window lies on the rows after those that are kept.
        last = sums + repeated(zero, strip)
        for r in span(tl.zeros([], tl.int32), kept + stride - 1, 1):
            drift = write_rows(grad_x, last[:strip], of_x, start + end * stride + r, drift, config)
            last = last[strip:] + repeated(zero, strip)
    every = totals + (plain, drift)
    for i in tl.static_range(len(every)):
        place = (member * len(every) + i) * config.channels + channel
        tl.store(partials + place, tl.sum(every[i], 0)[None, :], mask=channel < config.channels)
