"""LayerNorm and RMSNorm. cuda/layer_norm/share.cuh defines the words.

A program takes a tile of rows by one chunk of columns in each turn, so every tensor crosses memory
once. Backward also sums each column, and a small second launch makes the parameters' gradients from
that. A row of several chunks is read twice: "measure" leaves partials, and "apply" merges them.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate, backpropagate
from hybridops.triton_kernels.common.reduce import (
    Pair,
    load_pairs,
    merge_moments,
    only_if,
    span,
    store_pairs,
)
from hybridops.triton_kernels.common.sweep import Area, read

# How many chunks' partials are merged at once.
PARTIALS = tl.constexpr(16)


@triton.constexpr_function
def depth_of(vector: int, strided: bool) -> int:
    """The rows of a vector."""
    return vector if strided else 1


@triton.jit
def take_seat(
    rows: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    chunks: tl.tensor,
    config: tl.constexpr,
) -> "Area":
    """The sample, the part, the chunk and its columns; and the sizes in elements."""
    depth: tl.constexpr = depth_of(config.vector, config.strided)
    width: tl.constexpr = config.lanes * (config.vector // depth)
    program = tl.program_id(0).to(config.Index)
    if config.stage == "whole":
        chunk, rest = tl.zeros([], config.Index), program
    else:
        chunk, rest = program % chunks, program // chunks
    column = (chunk * width + tl.arange(0, width))[None, :]
    return (
        rest // parts,
        rest % parts,
        chunk,
        column,
        rows * depth,
        length * (config.vector // depth),
    )


@triton.jit
def locate(seat: "Area", first: tl.tensor, inner: tl.tensor, config: tl.constexpr) -> "Area":
    """A turn's rows among all, and which exist; then the same for its elements."""
    sample, _, _, column, rows, values = seat
    depth: tl.constexpr = depth_of(config.vector, config.strided)
    own = first * (config.seats * depth) + tl.arange(0, config.seats * depth)
    row, has_row = sample * rows + own, own < rows
    if config.strided:
        pitch = inner * depth
        place = (row // pitch * (values * pitch) + row % pitch)[:, None] + column * pitch
    else:
        place = row[:, None] * values + column
    return row, has_row, place, has_row[:, None] & (column < values)


@triton.jit
def place_in_y(row: tl.tensor, place: tl.tensor, seat: "Area", config: tl.constexpr) -> tl.tensor:
    if config.crossed:
        place = row[:, None] * seat[5] + seat[3]
    return place


@triton.jit
def read_columns(
    tensor: tl.tensor, first: tl.tensor, absent: tl.constexpr, column: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    if tensor is None:
        values = tl.full(column.shape, absent, tl.float32)
    else:
        values = read(tensor, first + column, valid, False)
    return values


@triton.jit
def affine_of(
    weight: tl.tensor, bias: tl.tensor, scale: tl.tensor, shift: tl.tensor, seat: "Area"
) -> "Pair":
    """The scale and the shift become part of the weight and the bias."""
    sample, _, _, column, _, values = seat
    times = read_columns(scale, sample * values, 1.0, column, column < values)
    plus = read_columns(shift, sample * values, 0.0, column, column < values)
    if bias is not None:
        plus += read(bias, column, column < values, False) * times
    return read_columns(weight, 0, 1.0, column, column < values) * times, plus


@triton.jit
def moments(total: tl.tensor, valid: tl.tensor, count: tl.tensor, config: tl.constexpr) -> "Pair":
    """Each row's mean, and the sum of its squared distances from that."""
    if config.kind == "layer":
        # Most rows have a mean that is smaller than their spread, and need only this round.
        plain, raw = tl.sum(total, 1), tl.sum(total * total, 1)
        mean = plain * (1.0 / count)
        squares = raw - plain * mean
        if tl.min((plain * mean <= squares).to(tl.int32)) == 0:
            mean, squares = merge_moments(valid.to(tl.float32), total, 0.0, count, 1)
    else:
        squares = tl.sum(total * total, 1)
        mean = tl.zeros_like(squares)
    return mean, squares


@triton.jit
def load_partials(
    partials: tl.tensor, row: tl.tensor, has_row: tl.tensor, first: tl.tensor, chunks: tl.tensor
) -> "Pair":
    chunk = (first + tl.arange(0, PARTIALS))[None, :]
    return load_pairs(partials, row[:, None] * chunks + chunk, has_row[:, None] & (chunk < chunks))


@triton.jit
def merged_moments(
    partials: tl.tensor, row: tl.tensor, has_row: tl.tensor, chunks: tl.tensor, seat: "Area"
) -> "Pair":
    width: tl.constexpr = seat[3].shape[1]
    count = tl.zeros(row.shape, tl.float32)
    mean, squares = tl.zeros_like(count), tl.zeros_like(count)
    for first in span(tl.zeros_like(chunks), chunks, PARTIALS):
        means, within = load_partials(partials, row, has_row, first, chunks)
        start = (first + tl.arange(0, PARTIALS))[None, :] * width
        counts = (tl.minimum(start + width, seat[5]) - tl.minimum(start, seat[5])).to(tl.float32)
        added = tl.sum(counts)
        new_mean, new_squares = merge_moments(counts, means, within, added, 1)
        # Chan's formula
        distance = new_mean - mean
        step = distance * tl.where(count > 0.0, added / (count + added), 1.0)
        squares += new_squares + step * (distance * count)
        mean += step
        count += added
    return mean, squares


@triton.jit
def weighted_by(tile: tl.tensor, factor: tl.tensor) -> tl.tensor:
    if factor is not None:
        tile *= factor
    return tile


@triton.jit
def normal_of(total: tl.tensor, statistics: "Pair", config: tl.constexpr) -> tl.tensor:
    if config.kind == "layer":
        total -= statistics[0][:, None]
    return total * statistics[1][:, None]


@triton.jit
def layer_norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    input_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    eps: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    chunks: tl.tensor,
    config: tl.constexpr,
) -> None:
    seat = take_seat(rows, length, parts, chunks, config)
    _, part, chunk, column, _, values = seat
    times, plus = affine_of(weight, bias, scale, shift, seat)
    count = tl.sum((column < values).to(tl.float32))
    for turn in span(part, tl.cdiv(rows, config.seats), parts):
        row, has_row, place, valid = locate(seat, turn, inner, config)
        value = weighted_by(read(x, place, valid, False), factor)
        if input_bias is not None:
            value += read(input_bias, column, column < values, False)
        if residual is not None:
            # Backward will see it rounded.
            rounded = (value + read(residual, place, valid, False)).to(total.dtype.element_ty)
            if config.stage != "measure":
                tl.store(total + place, rounded, mask=valid)
            value = rounded.to(tl.float32)
        if config.stage == "apply":
            mean, squares = merged_moments(partials, row, has_row, chunks, seat)
        else:
            mean, squares = moments(value, column < values, count, config)
        if config.stage == "measure":
            store_pairs(partials, row * chunks + chunk, mean, squares, has_row)
        else:
            if config.kind == "unit":
                size = tl.sqrt(squares)
                known = tl.where(size < eps, 0.0, 1.0), 1.0 / tl.where(size < eps, eps, size)
            else:
                known = mean, tl.rsqrt(squares * (1.0 / values.to(tl.float32)) + eps)
            before = normal_of(value, known, config) * times + plus
            target = y + place_in_y(row, place, seat, config)
            tl.store(target, activate(before, config.activation), mask=valid)
            if statistics is not None:
                store_pairs(statistics, row, known[0], known[1], only_if(has_row, chunk == 0))


@triton.jit
def zero_sums(column: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.zeros([config.seats, column.shape[1]], tl.float32)


@triton.jit
def for_sums(tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The rows of a vector are one thread's, and are summed at once; all others at the end."""
    if config.strided:
        tile = tl.sum(tl.reshape(tile, [config.seats, config.vector, tile.shape[1]]), 1)
    return tile


@triton.jit
def write_sums(tensor: tl.tensor, sums: tl.tensor, parts: tl.tensor, seat: "Area") -> None:
    sample, part, _, column, _, values = seat
    if tensor is not None:
        place = (sample * parts + part) * values + column
        tl.store(tensor + place, tl.sum(sums, 0)[None, :], mask=column < values)


@triton.jit
def layer_norm_backward(
    grad_y: tl.tensor,
    grad_total: tl.tensor,
    x: tl.tensor,
    input_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    statistics: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    plains: tl.tensor,
    projections: tl.tensor,
    drifts: tl.tensor,
    partials: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    chunks: tl.tensor,
    config: tl.constexpr,
) -> None:
    seat = take_seat(rows, length, parts, chunks, config)
    _, part, chunk, column, _, values = seat
    times, plus = affine_of(weight, bias, scale, shift, seat)
    share = 1.0 / values.to(tl.float32)
    plain = zero_sums(column, config)
    projected, drift = tl.zeros_like(plain), tl.zeros_like(plain)
    for turn in span(part, tl.cdiv(rows, config.seats), parts):
        row, has_row, place, valid = locate(seat, turn, inner, config)
        value = read(x, place, valid, False)
        gradient = read(grad_y, place_in_y(row, place, seat, config), valid, False)
        if grad_total is not None:
            flowing = read(grad_total, place, valid, False)
        if input_bias is not None:
            value += read(input_bias, column, column < values, False)
        known = load_pairs(statistics, row, has_row)
        normal = normal_of(value, known, config)
        if config.activation != "none":
            # Beyond the edge, the made-up input may overflow the slope.
            before = tl.where(valid, normal * times + plus, 0.0)
            gradient = backpropagate(before, gradient, config.activation)
        weighted = gradient * times
        if config.stage == "apply":
            tilt, level = tl.zeros_like(known[0]), tl.zeros_like(known[0])
            for first in span(tl.zeros_like(chunks), chunks, PARTIALS):
                tilts, levels = load_partials(partials, row, has_row, first, chunks)
                tilt += tl.sum(tilts, 1)
                level += tl.sum(levels, 1)
        else:
            tilt, level = tl.sum(weighted * normal, 1), tl.sum(weighted, 1)
        if config.stage == "measure":
            store_pairs(partials, row * chunks + chunk, tilt, level, has_row)
        else:
            if config.kind == "layer":
                weighted -= (level * share)[:, None]
            tilt *= known[0] if config.kind == "unit" else share
            result = (weighted - normal * tilt[:, None]) * known[1][:, None]
            if grad_total is not None:
                result += flowing
            tl.store(grad_x + place, weighted_by(result, factor), mask=valid)
            if grad_residual is not None:
                tl.store(grad_residual + place, result, mask=valid)
            if plains is not None:
                plain += for_sums(gradient, config)
            if projections is not None:
                projected += for_sums(gradient * normal, config)
            if drifts is not None:
                drift += for_sums(result, config)
    if config.stage != "measure":
        write_sums(plains, plain, parts, seat)
        write_sums(projections, projected, parts, seat)
        write_sums(drifts, drift, parts, seat)


@triton.jit
def sum_parts(
    sums: tl.tensor, where: "Area", parts: tl.tensor, values: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    sample, column, valid = where
    total = tl.zeros([config.samplers, 4 * config.helpers, config.columns], tl.float32)
    if sums is not None:
        for first in span(tl.zeros_like(parts), parts, 4 * config.helpers):
            part = (first + tl.arange(0, 4 * config.helpers))[None, :, None]
            place = (sample[:, :, None] * parts + part) * values + column[:, None, :]
            total += read(sums, place, valid[:, None, :] & (part < parts), False)
    return tl.sum(total, 1)


@triton.jit
def write_column(tensor: tl.tensor, sums: tl.tensor, column: tl.tensor, valid: tl.tensor) -> None:
    if tensor is not None:
        tl.store(tensor + column, tl.sum(sums, 0)[None, :], mask=valid)


@triton.jit
def layer_norm_gradients(
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    grad_input_bias: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_scale: tl.tensor,
    grad_shift: tl.tensor,
    plains: tl.tensor,
    projections: tl.tensor,
    drifts: tl.tensor,
    samples: tl.tensor,
    parts: tl.tensor,
    values: tl.tensor,
    config: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(config.Index) * config.columns
    column = (start + tl.arange(0, config.columns))[None, :]
    present = column < values
    of_bias = tl.zeros([config.samplers, config.columns], tl.float32)
    of_weight, of_input_bias = tl.zeros_like(of_bias), tl.zeros_like(of_bias)
    for first in span(tl.zeros_like(samples), samples, config.samplers):
        sample = (first + tl.arange(0, config.samplers))[:, None]
        place, valid = sample * values + column, present & (sample < samples)
        where = sample, column, valid
        plain = sum_parts(plains, where, parts, values, config)
        projected = sum_parts(projections, where, parts, values, config)
        times = read_columns(scale, 0, 1.0, place, valid)
        of_bias += plain * times
        of_weight += projected * times
        of_input_bias += sum_parts(drifts, where, parts, values, config)
        if grad_shift is not None:
            tl.store(grad_shift + place, plain, mask=valid)
        if grad_scale is not None:
            of_scale = projected * read_columns(weight, 0, 1.0, column, present)
            if bias is not None:
                of_scale += plain * read(bias, column, present, False)
            tl.store(grad_scale + place, of_scale, mask=valid)
    write_column(grad_bias, of_bias, column, present)
    write_column(grad_weight, of_weight, column, present)
    write_column(grad_input_bias, of_input_bias, column, present)
