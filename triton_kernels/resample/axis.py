"""Along one axis of a pool, a resize or a pad: which positions of the source a position of the
result takes, and with what weights. The arithmetic of places is torch's.

An axis is the sizes of x and of y along it, its scale, and the positions of the result.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import item

Axis = tuple[tl.tensor, ...]
# In the order of schedule.py.
WINDOW, ADAPTIVE, NEAREST, LINEAR, PAD = map(tl.constexpr, range(5))


@triton.constexpr_function
def half_of(kind: int, variant: bool) -> float:
    return 0.5 * (variant == (kind == NEAREST.value))


@triton.jit
def _adaptive_window(at: tl.tensor, before: tl.tensor, after: tl.tensor) -> "Axis":
    return at * after // before, ((at + 1) * after + before - 1) // before


@triton.jit
def _among_inputs(output: tl.tensor, scale: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.maximum(scale * (output.to(tl.float32) + half) - half, 0.0)


@triton.jit
def _among_outputs(
    place: tl.tensor, side: tl.constexpr, axis: "Axis", half: tl.constexpr
) -> tl.tensor:
    """The reverse, moved a little to this `side` so that no rounding can lose an output."""
    most = axis[1].to(tl.float32)
    found = tl.minimum((place.to(tl.float32) + half) / tl.maximum(axis[2], 1e-30) - half, most)
    return tl.minimum(tl.ceil(found + side * (0.01 + 1e-6 * found)), most).to(place.dtype)


@triton.jit
def _nearest_output(place: tl.tensor, axis: "Axis", half: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.ceil(place.to(tl.float32) * axis[2] - half).to(place.dtype), axis[1])


@triton.jit
def _mirrored(axis: "Axis", padding: tl.constexpr) -> "Axis":
    """Whether a reflecting pad shows an input before the plane, and where it would after it."""
    own = axis[3]
    return (own > 0) & (own <= padding), padding + 2 * (axis[0] - 1) - own


@triton.jit
def _reach_in_pad(axis: "Axis", padding: tl.constexpr, config: tl.constexpr) -> "Axis":
    last, outputs, own = axis[0] - 1, axis[1], axis[3]
    first, limit = own + padding, own + padding + 1
    if config.is_forward and config.variant:
        first = last - tl.abs(last - tl.abs(own - padding))
    elif config.is_forward:
        first = tl.minimum(tl.maximum(own - padding, 0), last)
    elif config.variant:
        is_before, after = _mirrored(axis, padding)
        limit += is_before.to(own.dtype) + ((own < last) & (after < outputs)).to(own.dtype)
    else:
        first, limit = tl.where(own > 0, first, 0), tl.where(own < last, limit, outputs)
    return first, limit


@triton.jit
def reach(axis: "Axis", k: tl.constexpr, config: tl.constexpr) -> "Axis":
    """The first position that each takes, and one past the last if the taps are not fixed."""
    inputs, outputs, scale, own = axis
    half: tl.constexpr = half_of(config.kind, config.variant)
    stride: tl.constexpr = item(config.window, 4 * k + 1)
    padding: tl.constexpr = item(config.window, 4 * k + 2)
    first, limit = own, own
    if k < 3 - config.rank:
        pass
    elif config.kind == WINDOW and config.is_forward:
        first = own * stride - padding
    elif config.kind == WINDOW:
        span: tl.constexpr = (item(config.window, 4 * k) - 1) * item(config.window, 4 * k + 3)
        first = (tl.maximum(own + padding - span, 0) + stride - 1) // stride
    elif config.kind == ADAPTIVE and config.is_forward:
        first, limit = _adaptive_window(own, outputs, inputs)
    elif config.kind == ADAPTIVE:
        first, limit = _adaptive_window(own, inputs, outputs)
    elif config.kind == NEAREST and config.is_forward:
        first = tl.minimum(((own.to(tl.float32) + half) * scale).to(own.dtype), inputs - 1)
    elif config.kind == NEAREST:
        first, limit = _nearest_output(own, axis, half), _nearest_output(own + 1, axis, half)
    elif config.kind == PAD:
        first, limit = _reach_in_pad(axis, padding, config)
    elif config.is_forward:
        first = tl.minimum(_among_inputs(own, scale, half).to(own.dtype), inputs - 1)
    else:
        first = tl.where(own > 1, _among_outputs(own - 1, -1, axis, half), 0)
        limit = tl.where(own < inputs - 1, _among_outputs(own + 1, 1, axis, half), outputs)
    return first, limit


@triton.jit
def _share(output: tl.tensor, axis: "Axis", k: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """One over the inputs that an output's average divides by."""
    if config.kind == ADAPTIVE:
        start, end = _adaptive_window(output, axis[1], axis[0])
    else:
        margin: tl.constexpr = item(config.window, 4 * k + 2) * config.variant
        start = output * item(config.window, 4 * k + 1) - item(config.window, 4 * k + 2)
        end = tl.minimum(start + item(config.window, 4 * k), axis[0] + margin)
        start = tl.maximum(start, -margin)
    return 1.0 / tl.maximum(end - start, 1).to(tl.float32)


@triton.jit
def tap(
    axis: "Axis", ends: "Axis", number: tl.tensor, k: tl.constexpr, config: tl.constexpr
) -> "Axis":
    """Its positions in the source, its weights, and where it counts."""
    inputs, outputs, scale, own = axis
    half: tl.constexpr = half_of(config.kind, config.variant)
    gap: tl.constexpr = item(config.window, 4 * k + 3)
    at = ends[0] + number * (gap if config.is_forward else 1)
    weight = tl.full(own.shape, 1.0, tl.float32)
    counts = at < ends[1] if item(config.taps, k) == 0 else own >= 0
    if k >= 3 - config.rank:
        if config.kind == WINDOW and config.is_forward:
            counts = (at >= 0) & (at < inputs)
        elif config.kind == WINDOW:
            past = own + item(config.window, 4 * k + 2) - at * item(config.window, 4 * k + 1)
            counts = (at < outputs) & (past >= 0) & (past % gap == 0)
        elif config.kind == LINEAR and config.is_forward:
            part = _among_inputs(own, scale, half) - ends[0].to(tl.float32)
            weight, at = tl.where(at > ends[0], part, 1 - part), tl.minimum(at, inputs - 1)
        elif config.kind == LINEAR:
            place = _among_inputs(at, scale, half)
            low = tl.minimum(place.to(own.dtype), inputs - 1)
            part, high = place - low.to(tl.float32), tl.minimum(low + 1, inputs - 1)
            weight = tl.where(low == own, 1 - part, 0.0) + tl.where(high == own, part, 0.0)
            counts = counts & ((low == own) | (high == own))
        elif config.kind == PAD and config.variant and not config.is_forward:
            padding: tl.constexpr = item(config.window, 4 * k + 2)
            is_before, after = _mirrored(axis, padding)
            mirrored = tl.where(is_before & (at == ends[0] + 1), padding - own, after)
            at = tl.where(at > ends[0], mirrored, at)
        if config.kind <= ADAPTIVE and not config.is_max and config.divisor == 0:
            weight = _share(own if config.is_forward else at, axis, k, config)
    return at, weight, counts
