"""A causal depthwise convolution along a sequence, with its bias and activation."""

# Triton can neither unpack a tuple into another, nor take the annotation of one that grows.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from hybridops.triton_kernels.causal import walk
from hybridops.triton_kernels.causal.walk import Sequence, Tiles
from hybridops.triton_kernels.common.activation import activate, backpropagate
from hybridops.triton_kernels.common.reduce import span
from hybridops.triton_kernels.depthwise2d.walk import repeated


@triton.jit
def _load_strip(
    tensor: tl.tensor, place: "Sequence", first: tl.tensor, channel: tl.tensor, config: tl.constexpr
) -> "Tiles":
    """All of a step's loads come before its stores, which the compiler would not move them past."""
    strip = ()
    for i in tl.static_range(config.strip):
        strip += (walk.load(tensor, place, first + i, channel, config),)
    return strip


@triton.jit
def _load_ids(
    ids: tl.tensor, sample: tl.tensor, first: tl.tensor, length: tl.tensor, config: tl.constexpr
) -> "Tiles":
    strip = ()
    for i in tl.static_range(config.strip):
        strip += (walk.id_at(ids, sample, first + i, length),)
    return strip


@triton.jit
def causal_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: tl.tensor,
    ids: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    batch_units: tl.tensor,
    row_units: tl.tensor,
    bands: tl.tensor,
    depth: tl.tensor,
    config: tl.constexpr,
) -> None:
    member, channel = walk.take_seat(config)
    parameters = walk.read_parameters(weight, bias, channel, config)
    sample, begin, end, own_length = walk.take_turn(member, batch, length, bands, depth, config)
    start = sample * batch_units * config.unit
    source = walk.sequence(start, row_units * config.unit, channel, own_length, config)
    target = walk.dense(sample, channel, length, own_length, config)
    window, window_ids = walk.before_band(x, initial, ids, source, sample, begin, channel, config)
    for offset in span(0, depth, config.strip):
        strip = _load_strip(x, source, begin + offset, channel, config)
        strip_ids = _load_ids(ids, sample, begin + offset, own_length, config)
        for i in tl.static_range(config.strip):
            window, window_ids = window[1:] + (strip[i],), window_ids[1:] + (strip_ids[i],)
            result = walk.convolve(parameters, window, window_ids, config)
            result = activate(result, config.activation)
            if config.packed:
                result = tl.where(strip_ids[i] >= 0, result, 0.0)
            at = begin + offset + i
            valid = (at < end) & (channel < config.channels)
            tl.store(y + (target[0] + at * target[1]), result, valid)


@triton.jit
def _hand_back(
    g: tl.tensor,
    is_ours: tl.tensor,
    parameters: "Tiles",
    window: "Tiles",
    window_ids: "Tiles",
    pending: "Tiles",
    totals: "Tiles",
    config: tl.constexpr,
) -> "tuple[Tiles, Tiles]":
    """Adds one position's share to the gradients of the window's x, and of the parameters."""
    pending = pending[1:] + (tl.zeros_like(g),)
    new_pending, new_totals = (), ()
    for tap in tl.static_range(config.width):
        own = walk.counted(g, window_ids, tap, config)
        product = walk.counted(window[tap] * g, window_ids, tap, config)
        new_pending += (pending[tap] + parameters[tap] * own,)
        new_totals += (tl.where(is_ours, totals[tap] + product, totals[tap]),)
    return new_pending, new_totals + (totals[config.width] + tl.where(is_ours, g, 0.0),)


@triton.jit
def causal_backward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: tl.tensor,
    ids: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    grad_initial: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    batch_units: tl.tensor,
    row_units: tl.tensor,
    bands: tl.tensor,
    depth: tl.tensor,
    team: tl.tensor,
    config: tl.constexpr,
) -> None:
    """The gradient of a position is complete once it is the first of the window."""
    reach: tl.constexpr = config.width - 1
    member, channel = walk.take_seat(config)
    exists = channel < config.channels
    parameters = walk.read_parameters(weight, bias, channel, config)
    zeros = tl.zeros((config.seats, config.lanes), tl.float32)
    totals = repeated(zeros, config.width + 1)
    for turn in span(member, tl.cdiv(batch * bands, config.seats), team):
        sample, begin, end, own_length = walk.take_turn(turn, batch, length, bands, depth, config)
        start = sample * batch_units * config.unit
        source = walk.sequence(start, row_units * config.unit, channel, own_length, config)
        target = walk.dense(sample, channel, length, own_length, config)
        window, window_ids = walk.before_band(
            x, initial, ids, source, sample, begin, channel, config
        )
        pending = repeated(zeros, config.width)
        for offset in span(0, depth + reach, config.strip):
            strip = _load_strip(x, source, begin + offset, channel, config)
            gradients = _load_strip(grad_y, target, begin + offset, channel, config)
            strip_ids = _load_ids(ids, sample, begin + offset, own_length, config)
            for i in tl.static_range(config.strip):
                window, window_ids = window[1:] + (strip[i],), window_ids[1:] + (strip_ids[i],)
                given = walk.convolve(parameters, window, window_ids, config)
                is_live, at = strip_ids[i] >= 0, begin + offset + i
                g = tl.where(is_live, backpropagate(given, gradients[i], config.activation), 0.0)
                pending, totals = _hand_back(
                    g, is_live & (at < end), parameters, window, window_ids, pending, totals, config
                )
                done = at - reach
                valid = (done >= begin) & (done < end) & exists
                tl.store(grad_x + (target[0] + done * target[1]), pending[0], valid)
                if grad_initial is not None:
                    early = (done < 0) & (begin == 0) & (end > 0) & exists
                    place = walk.in_state(sample, done, channel, config)
                    tl.store(grad_initial + place, pending[0], early)
    totals += (zeros,)  # The partials have room for the sum of an input bias.
    for i in tl.static_range(config.width + 2):
        place = (member * (config.width + 2) + i) * config.channels + channel
        tl.store(partials + place, tl.sum(totals[i], 0, keep_dims=True), exists)
