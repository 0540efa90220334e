"""The cross-entropy of each row of logits.

A program owns a few rows. It takes their aligned vectors in tiles, and the few values at their two
ends in one more. Forward reads the logits once: it rescales a sum whenever it meets a larger logit.
Backward reads them once more, and writes their gradient.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import tanh
from hybridops.triton_kernels.common.reduce import span

Values = tuple[tl.tensor, ...]


@triton.jit
def _own_rows(rows: tl.tensor, classes: tl.tensor, config: tl.constexpr) -> "Values":
    """Their numbers, where each starts, and its first and its end vector. Spare ones are empty."""
    count: tl.constexpr = config.threads // config.lanes
    row = tl.program_id(0).to(config.Index) * count + tl.arange(0, count)[:, None]
    start, end = tl.minimum(row, rows) * classes, tl.minimum(row + 1, rows) * classes
    first = (start + config.vector - 1) // config.vector
    return row, start, end, first, tl.maximum(end // config.vector, first)


@triton.jit
def _edges(own: "Values", config: tl.constexpr) -> "Values":
    """The places of the values that are in no whole vector, and where there is one."""
    _, start, end, first, last = own
    lane, head = tl.arange(0, 16)[None, :], tl.minimum(first * config.vector, end) - start
    place = tl.where(lane < head, start + lane, last * config.vector + lane - head)
    return place, place < end


@triton.jit
def _tile(own: "Values", done: tl.tensor, config: tl.constexpr) -> "Values":
    """The same, after so many vectors."""
    inner = tl.arange(0, config.lanes * config.unroll * config.vector)[None, :]
    place = (own[3] + done) * config.vector + inner
    return place, place < own[4] * config.vector


@triton.jit
def _logits(
    logits: tl.tensor, tile: "Values", softcap: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    raw = tl.load(logits + tile[0], mask=tile[1], other=0.0).to(tl.float32)
    return tanh(raw / softcap) * softcap if config.capped else raw


@triton.jit
def _weights(weight: tl.tensor, tile: "Values", own: "Values") -> tl.tensor:
    if weight is None:
        found = tile[1].to(tl.float32)
    else:
        found = tl.load(weight + (tile[0] - own[1]), mask=tile[1], other=0.0)
    return found


@triton.jit
def _take_in(seen: "Values", given: "Values", tile: "Values", config: tl.constexpr) -> "Values":
    """`seen` is the largest logit, and the sum of the exponentials below it. For smoothed labels,
    it also has the sums of the classes' weights, and of those times the logits.
    """
    top, total, weights, weighted = seen
    values = _logits(given[0], tile, given[2], config)
    present = tl.where(tile[1], values, -float("inf"))
    both = tl.maximum(top, tl.max(tl.where(present == present, present, top), 1, keep_dims=True))
    total = total * tl.exp(top - both) + tl.sum(tl.exp(present - both), 1, keep_dims=True)
    if config.smoothed:
        own = _weights(given[1], tile, given[3])
        weights += tl.sum(own, 1, keep_dims=True)
        weighted += tl.sum(own * values, 1, keep_dims=True)
    return both, total, weights, weighted


@triton.jit
def entropy_forward(
    logits: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    config: tl.constexpr,
) -> None:
    own = _own_rows(rows, classes, config)
    row, zero = own[0], tl.zeros(own[0].shape, tl.float32)
    given = logits, weight, softcap, own
    # Starting from the least finite number keeps a logit of -inf from making a NaN.
    seen = _take_in((zero - 3.4028235e38, zero, zero, zero), given, _edges(own, config), config)
    for done in span(classes * 0, classes // config.vector, config.lanes * config.unroll):
        seen = _take_in(seen, given, _tile(own, done, config), config)

    top, rest, is_there = seen[0], tl.log(seen[1]), row < rows
    place = tl.load(places + row, mask=is_there, other=-1)
    counts = (place >= 0) & (place < classes)
    total = tl.load(shares + row, mask=is_there, other=0.0)
    loss = total * (top - _logits(logits, (own[1] + place, counts), softcap, config) + rest)
    if config.smoothed:
        each = smoothing / classes
        loss = (1.0 - smoothing) * loss + each * (seen[2] * (top + rest) - seen[3])
        total = (1.0 - smoothing) * total + each * seen[2]
    tl.store(losses + row, tl.where(counts, loss, 0.0), mask=is_there)
    tl.store(statistics + 3 * row, top, mask=is_there)
    tl.store(statistics + 3 * row + 1, rest, mask=is_there)
    tl.store(statistics + 3 * row + 2, total, mask=is_there)


@triton.jit
def _slopes(known: "Values", given: "Values", tile: "Values", config: tl.constexpr) -> tl.tensor:
    top, scale, label, share, each = known
    values = _logits(given[0], tile, given[2], config)
    slopes = tl.exp(values - top) * scale - tl.where(tile[0] == label, share, 0.0)
    if config.smoothed:
        slopes -= each * _weights(given[1], tile, given[3])
    if config.capped:
        slopes *= 1.0 - (values / given[2]) * (values / given[2])
    return slopes


@triton.jit
def entropy_backward(
    logits: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    grad_losses: tl.tensor,
    grad_logits: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    config: tl.constexpr,
) -> None:
    own = _own_rows(rows, classes, config)
    row, given = tl.minimum(own[0], rows - 1), (logits, weight, softcap, own)
    place, share = tl.load(places + row), tl.load(shares + row)
    incoming = tl.where(place < 0, 0.0, tl.load(grad_losses + row))
    scale = tl.load(statistics + 3 * row + 2) * tl.exp(-tl.load(statistics + 3 * row + 1))
    share = (1.0 - smoothing) * share if config.smoothed else share
    label = own[1] + place.to(config.Index)
    known = tl.load(statistics + 3 * row), scale, label, share, smoothing / classes
    edges = _edges(own, config)
    tl.store(grad_logits + edges[0], incoming * _slopes(known, given, edges, config), mask=edges[1])
    for done in span(classes * 0, classes // config.vector, config.lanes * config.unroll):
        tile = _tile(own, done, config)
        tl.store(
            grad_logits + tile[0], incoming * _slopes(known, given, tile, config), mask=tile[1]
        )


@triton.jit
def entropy_both(
    logits: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    grad_losses: tl.tensor,
    grad_logits: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    config: tl.constexpr,
) -> None:
    entropy_forward(
        logits,
        places,
        shares,
        weight,
        statistics,
        losses,
        smoothing,
        softcap,
        rows,
        classes,
        config,
    )
    tl.debug_barrier()
    entropy_backward(
        logits,
        places,
        shares,
        weight,
        statistics,
        grad_losses,
        grad_logits,
        smoothing,
        softcap,
        rows,
        classes,
        config,
    )
