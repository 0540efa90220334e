"""Depthwise convolution along one axis, with a bias on either side and an activation.

A program has a few channels, and takes tiles of [channels, lanes]. A lane has a strip of positions
that lie one dilation apart, so that its taps share one window. Strips and windows are tuples of
tiles. Neighbouring windows overlap in L1: memory is crossed twice forward, three times backward.

Where rows and strips hold whole vectors, those are read and written at once. A window's `skew` is
how far into a vector it starts.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate, backpropagate
from hybridops.triton_kernels.common.reduce import Pair, span
from hybridops.triton_kernels.common.sweep import Area, read

Tiles = tuple[tl.tensor, ...]


@triton.jit
def strip_starts(first: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The first position of strip number `first` and of those that follow it."""
    number = first + tl.arange(0, config.lanes)[None, :]
    return number // config.dilation * (config.strip * config.dilation) + number % config.dilation


@triton.jit
def take_channels(slab: tl.tensor, channels: tl.tensor, config: tl.constexpr) -> "Pair":
    channel = (slab * config.columns + tl.arange(0, config.columns))[:, None]
    return channel, channel < channels


@triton.jit
def parameter(tensor: tl.tensor, index: tl.tensor, present: tl.tensor) -> tl.tensor:
    if tensor is None:
        value = tl.zeros(index.shape, tl.float32)
    else:
        value = tl.load(tensor + index, mask=present, other=0.0).to(tl.float32)
    return value


@triton.jit
def rows_of(tensor: tl.tensor, place: "Area", length: tl.tensor, config: tl.constexpr) -> "Area":
    """Pointers to position 0, the distance between positions, which rows exist, and their length.

    `place` is the sample, its channels, which of them exist, and how many there are.
    """
    sample, channel, present, channels = place
    if config.planar:
        length = length // config.vector * config.vector  # which tells the compiler so
        rows = tensor + (sample * channels + channel) * length, 1, present, length
    else:
        rows = tensor + sample * length * channels + channel, channels, present, length
    return rows


@triton.jit
def has(rows: "Area", position: tl.tensor) -> tl.tensor:
    return rows[2] & (position >= 0) & (position < rows[3])


@triton.jit
def vector_at(rows: "Area", position: tl.tensor, size: tl.constexpr) -> "Pair":
    """Pointers and their mask, as [channels, lanes, size]."""
    pointers = (rows[0] + position // size * size)[:, :, None] + tl.arange(0, size)
    return pointers, has(rows, position)[:, :, None]


@triton.jit
def separate(tile: tl.tensor, count: tl.constexpr, config: tl.constexpr) -> "Tiles":
    """It undoes `interleave`."""
    if count == 1:
        tiles = (tl.reshape(tile, [config.columns, config.lanes]),)  # type: Tiles
    else:
        even, odd = tl.split(tl.reshape(tile, [config.columns, config.lanes, count // 2, 2]))
        evens, odds = separate(even, count // 2, config), separate(odd, count // 2, config)
        tiles = ()
        for i in tl.static_range(count // 2):
            tiles += (evens[i], odds[i])
    return tiles


@triton.jit
def read_window(
    rows: "Area",
    start: tl.tensor,
    skew: tl.constexpr,
    count: tl.constexpr,
    shift: tl.tensor,
    config: tl.constexpr,
) -> "Tiles":
    """The values plus `shift`; zero outside the rows."""
    window = ()  # type: Tiles
    if config.vector > 1:
        size: tl.constexpr = config.vector if rows[0].dtype.element_ty != tl.float32 else 4
        values = ()  # type: Tiles
        for i in tl.static_range(0, skew % size + count, size):
            pointers, inside = vector_at(rows, start + (i - skew % size), size)
            value = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
            if shift is not None:
                value += tl.where(inside, shift[:, :, None], 0.0)
            values += separate(value, size, config)
        for i in tl.static_range(count):
            window += (values[skew % size + i],)
    else:
        pointers = rows[0] + start * rows[1]
        for i in tl.static_range(count):
            inside = has(rows, start + i * config.dilation)
            value = read(pointers, i * config.dilation * rows[1], inside, False)
            if shift is not None:
                value += tl.where(inside, shift, 0.0)
            window += (value,)
    return window


@triton.jit
def interleave(tiles: "Tiles", count: tl.constexpr) -> tl.tensor:
    if count == 1:
        result = tiles[0]
    else:
        pairs = ()  # type: Tiles
        for i in tl.static_range(count // 2):
            pairs += (tl.join(tiles[i], tiles[i + count // 2]),)
        result = interleave(pairs, count // 2)
    return result


@triton.jit
def write_strip(rows: "Area", start: tl.tensor, strip: "Tiles", config: tl.constexpr) -> None:
    if config.vector > 1:
        size: tl.constexpr = config.vector if rows[0].dtype.element_ty != tl.float32 else 4
        for i in tl.static_range(0, config.strip, size):
            piece = ()  # type: Tiles
            for j in tl.static_range(size):
                piece += (strip[i + j],)
            tile = tl.reshape(interleave(piece, size), [config.columns, config.lanes, size])
            pointers, inside = vector_at(rows, start + i, size)
            tl.store(pointers, tile, mask=inside)
    elif config.planar and config.dilation == 1:
        # The lanes' strips follow each other, so as one tile they make whole sectors.
        tile = tl.reshape(interleave(strip, config.strip), [config.columns, config.tile])
        position = tl.reshape(start[:, :, None] + tl.arange(0, config.strip), [1, config.tile])
        tl.store(rows[0] + position, tile, mask=has(rows, position))
    else:
        for i in tl.static_range(config.strip):
            place = start + i * config.dilation
            tl.store(rows[0] + place * rows[1], strip[i], mask=has(rows, place))


@triton.jit
def add_taps(
    sums: "Tiles",
    source: "Area",
    skew: tl.constexpr,
    shift: tl.tensor,
    weights: "Area",
    first: tl.tensor,
    count: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """`source` is the rows and where windows start; `weights` are pointers, their step, a mask."""
    start = source[1] + first * config.dilation
    window = read_window(source[0], start, skew, config.strip + count - 1, shift, config)
    for tap in tl.static_range(count):
        factor = read(weights[0], (first + tap) * weights[1], weights[2], False)
        updated = ()  # type: Tiles
        for i in tl.static_range(config.strip):
            updated += (sums[i] + factor * window[i + tap],)
        sums = updated
    return sums


@triton.jit
def repeated(value: tl.tensor, count: tl.constexpr, config: tl.constexpr) -> "Tiles":
    tiles = ()  # type: Tiles
    for _ in tl.static_range(count):
        tiles += (tl.zeros([config.columns, config.lanes], tl.float32) + value,)
    return tiles


@triton.jit
def convolve(
    rows: "Area",
    start: tl.tensor,
    skew: tl.constexpr,
    shift: tl.tensor,
    weights: "Area",
    bias: tl.tensor,
    config: tl.constexpr,
) -> "Tiles":
    """Taps go in `rounds` of a few, and then the `rest`: compile time soars with unrolled loads."""
    sums, source = repeated(bias, config.strip, config), (rows, start)
    for turn in range(config.rounds):
        first = turn * config.round
        sums = add_taps(sums, source, skew, shift, weights, first, config.round, config)
    last: tl.constexpr = config.rounds * config.round
    return add_taps(sums, source, skew, shift, weights, last, config.rest, config)


@triton.jit
def depthwise_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    input_bias: tl.tensor,
    y: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    output_length: tl.tensor,
    left: tl.tensor,
    tiles: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Programs follow the order of memory."""
    program, slabs = tl.program_id(0).to(config.Index), tl.cdiv(channels, config.columns)
    slab = (program // tiles if config.planar else program) % slabs
    tile = (program if config.planar else program // slabs) % tiles
    channel, present = take_channels(slab, channels, config)
    place = program // slabs // tiles, channel, present, channels
    shift = None if input_bias is None else parameter(input_bias, channel, present)
    weights = weight + channel * config.taps, 1, present
    start, inputs = strip_starts(tile * config.lanes, config), rows_of(x, place, length, config)
    own_bias = parameter(bias, channel, present)
    z = convolve(inputs, start - left, config.skew, shift, weights, own_bias, config)
    strip = ()  # type: Tiles
    for i in tl.static_range(config.strip):
        strip += (activate(z[i], config.activation),)
    write_strip(rows_of(y, place, output_length, config), start, strip, config)


@triton.jit
def store_sums(
    target: "Area",
    first: tl.tensor,
    sums: "Tiles",
    count: tl.constexpr,
    adding: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """In one reduction, since each costs barriers and compile time."""
    pointers, channels, present = target
    padded: tl.constexpr = triton.next_power_of_2(count)
    stacked = interleave(sums + repeated(0.0, padded - count, config), padded)
    total = tl.sum(tl.reshape(stacked, [config.columns, config.lanes, padded]), 1)
    which = tl.arange(0, padded)[None, :]
    pointers, present = pointers + (first + which) * channels, present & (which < count)
    if adding:
        total += tl.load(pointers, mask=present)
        tl.debug_barrier()  # several threads may hold one sum
    tl.store(pointers, total, mask=present)


@triton.jit
def correlate(
    sums: "Tiles",
    strip: "Tiles",
    source: "Area",
    shift: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    config: tl.constexpr,
) -> "Tiles":
    """Adds to the first `count` sums and moves them to the end, for a loop cannot index a tuple."""
    start = source[1] + first * config.dilation
    window = read_window(source[0], start, config.skew, config.strip + count - 1, shift, config)
    moved = ()  # type: Tiles
    for tap in tl.static_range(count, len(sums)):
        moved += (sums[tap],)
    for tap in tl.static_range(count):
        total = sums[tap]
        for i in tl.static_range(config.strip):
            total += strip[i] * window[i + tap]
        moved += (total,)
    return moved


@triton.jit
def depthwise_backward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    input_bias: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    gated: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    output_length: tl.tensor,
    left: tl.tensor,
    stretch: tl.tensor,
    stretches: tl.tensor,
    before: tl.tensor,
    room: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> None:
    """A program takes `part` stretches of positions, counted through all samples.

    For each, it first puts the gradient through the activation, on `room` positions that start
    `before` the stretch. That stays in the program's own piece of `gated`, which the caches hold,
    until the input's gradient has been made from it. Without an activation, grad_y serves as it is.
    """
    program, slabs = tl.program_id(0).to(config.Index), tl.cdiv(channels, config.columns)
    member = program // slabs
    channel, present = take_channels(program % slabs, channels, config)
    shift = None if input_bias is None else parameter(input_bias, channel, present)
    weights = weight + channel * config.taps, 1, present
    flipped = weights[0] + (config.taps - 1), -1, present
    target = partials + member * (config.taps + 2) * channels + channel, channels, present

    # The sums of the last `held` taps stay in registers. Any others are added up in memory.
    tap_sums, zeros = repeated(0.0, config.held, config), repeated(0.0, config.round, config)
    bias_sum, input_bias_sum = zeros[0], zeros[0]
    if config.held < config.taps:
        for turn in range(config.rounds):
            store_sums(target, turn * config.round, zeros, config.round, False, config)
        tl.debug_barrier()
    for item in span(member * part, tl.minimum(member * part + part, batch * stretches), 1):
        place = item // stretches, channel, present, channels
        inputs = rows_of(x, place, length, config)
        incoming = rows_of(grad_y, place, output_length, config)
        begin = item % stretches * stretch
        origin, source = tl.maximum(begin - before, 0), incoming
        end = tl.minimum(begin - before + room, output_length)
        if gated is not None:
            own = program, tl.arange(0, config.columns)[:, None], present, config.columns
            piece = rows_of(gated, own, room, config)
            source = piece[0], piece[1], present, end - origin
            tl.debug_barrier()

        for first in span(origin // config.strip, strips_before(end, config), config.lanes):
            start = strip_starts(first, config)
            strip = read_window(incoming, start, tl.constexpr(0), config.strip, None, config)
            if gated is not None:
                own_bias = parameter(bias, channel, present)
                z = convolve(inputs, start - left, config.skew, shift, weights, own_bias, config)
                passed = ()  # type: Tiles
                for i in tl.static_range(config.strip):
                    gradient = backpropagate(z[i], strip[i], config.activation)
                    passed += (tl.where(has(incoming, start + i * config.dilation), gradient, 0.0),)
                write_strip(source, start - origin, passed, config)
                strip = passed
            counted = ()  # type: Tiles
            for i in tl.static_range(config.strip):
                counted += (tl.where((start >= begin) & (start < begin + stretch), strip[i], 0.0),)
                bias_sum += counted[i]
            taps = inputs, start - left
            for turn in range(config.rounds):
                if config.held < config.taps:
                    found = correlate(
                        zeros, counted, taps, shift, turn * config.round, config.round, config
                    )
                    store_sums(target, turn * config.round, found, config.round, True, config)
                elif config.rounds > 0:
                    tap_sums = correlate(
                        tap_sums, counted, taps, shift, turn * config.round, config.round, config
                    )
            tap_sums = correlate(
                tap_sums, counted, taps, shift, config.rounds * config.round, config.rest, config
            )
            if config.held < config.taps:
                tl.debug_barrier()

        lead = left - (config.taps - 1) * config.dilation
        if gated is not None:
            lead -= origin
            tl.debug_barrier()
        stop = tl.minimum(begin + stretch, length)
        whole = rows_of(grad_x, place, length, config)
        outgoing = whole[0], whole[1], present, stop
        for first in span(begin // config.strip, strips_before(stop, config), config.lanes):
            start = strip_starts(first, config)
            result = convolve(source, start + lead, config.skew_back, None, flipped, 0.0, config)
            write_strip(outgoing, start, result, config)
            if input_bias is not None:
                for i in tl.static_range(config.strip):
                    inside = has(outgoing, start + i * config.dilation)
                    input_bias_sum += tl.where(inside, result[i], 0.0)

    tap_sums += (bias_sum, input_bias_sum)
    store_sums(target, config.taps - config.held, tap_sums, config.held + 2, False, config)


@triton.jit
def strips_before(position: tl.tensor, config: tl.constexpr) -> tl.tensor:
    braid: tl.constexpr = config.strip * config.dilation
    return position // braid * config.dilation + tl.minimum(position % braid, config.dilation)


@triton.jit
def depthwise_finish(
    partials: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_input_bias: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    sums = (width + 2) * channels
    item = tl.program_id(0).to(config.Index) * config.items + tl.arange(0, config.items)
    totals = tl.zeros([config.chunk, config.items], tl.float32)
    for start in span(tl.zeros([], config.Index), team, config.chunk):
        member = (start + tl.arange(0, config.chunk))[:, None]
        inside = (member < team) & (item < sums)[None, :]
        totals += read(partials, member * sums + item[None, :], inside, False)
    total, tap, channel = tl.sum(totals, 0), item // channels, item % channels
    tl.store(grad_weight + channel * width + tap, total, mask=tap < width)
    if grad_bias is not None:
        tl.store(grad_bias + channel, total, mask=tap == width)
    if grad_input_bias is not None:
        tl.store(grad_input_bias + channel, total, mask=tap == width + 1)
