"""Pools, resizes and pads in one to three dimensions, in both directions.

A row of a program's tile is one position of the result, in `vector` neighbouring channels. It
gathers what that takes of the source. Backward gathers too, so it needs no atomics. Each tensor
crosses memory once, because neighbouring rows find a position that they share in L1 or L2.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import item, span
from hybridops.triton_kernels.resample.axis import reach, tap

Numbers = tuple[tl.tensor, ...]


@triton.jit
def _offsets(planes: "Numbers", at: "Numbers", steps: "Numbers", run: tl.constexpr) -> tl.tensor:
    """The `planes` are the samples and the channels. The steps count runs, but for channels."""
    runs = planes[0] * steps[0] + at[0] * steps[2] + at[1] * steps[3] + at[2] * steps[4]
    return runs * run + (planes[1] if run > 1 else planes[1] * steps[1])


@triton.jit
def _taps(ends: "Numbers", k: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    if item(config.taps, k) > 0:
        count = tl.full([], item(config.taps, k), config.Index)
    else:
        count = tl.max(ends[1] - ends[0])
    return count


@triton.jit
def _axis(
    inputs: "Numbers", outputs: "Numbers", scales: "Numbers", own: "Numbers", k: tl.constexpr
) -> "Numbers":
    return inputs[k], outputs[k], scales[k].to(tl.int32).to(tl.float32, bitcast=True), own[k]


@triton.jit
def resample_gather(
    source: tl.tensor,
    result: tl.tensor,
    winners: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    groups: tl.tensor,
    inputs: "Numbers",
    outputs: "Numbers",
    scales: "Numbers",
    source_steps: "Numbers",
    result_steps: "Numbers",
    winners_steps: "Numbers",
    config: tl.constexpr,
) -> None:
    rest = (
        tl.program_id(0).to(config.Index) * config.threads + tl.arange(0, config.threads)[:, None]
    )
    valid, sizes = rest < count, outputs if config.is_forward else inputs
    if config.leads_last:
        group, rest = rest % groups, rest // groups
    own = (rest // (sizes[2] * sizes[1]) % sizes[0], rest // sizes[2] % sizes[1], rest % sizes[2])
    if config.rank < 3:
        own = (tl.zeros_like(rest), own[1], own[2])
    rest //= sizes[0] * sizes[1] * sizes[2]
    if not config.leads_last:
        group, rest = rest % groups, rest // groups
    planes = rest, group * config.vector + tl.arange(0, config.vector)[None, :]
    if config.is_ragged:
        valid = valid & (planes[1] < channels)

    deep = _axis(inputs, outputs, scales, own, 0)
    high = _axis(inputs, outputs, scales, own, 1)
    wide = _axis(inputs, outputs, scales, own, 2)
    ends = reach(deep, 0, config), reach(high, 1, config), reach(wide, 2, config)
    taps = _taps(ends[0], 0, config), _taps(ends[1], 1, config), _taps(ends[2], 2, config)
    selects: tl.constexpr = config.is_max and config.is_forward
    totals = tl.full(planes[1].shape, -float("inf") if selects else 0.0, tl.float32)
    best = tl.full(planes[1].shape, -1, tl.int32)
    start = tl.zeros([], config.Index)
    for i in span(start, taps[0], 1):
        z = tap(deep, ends[0], i, 0, config)
        for j in span(start, taps[1], 1):
            y = tap(high, ends[1], j, 1, config)
            for k in span(start, taps[2], 1):
                x = tap(wide, ends[2], k, 2, config)
                at, counts = (z[0], y[0], x[0]), valid & z[2] & y[2] & x[2]
                place = source + _offsets(planes, at, source_steps, config.source_run)
                values = tl.load(place, mask=counts, other=0.0).to(tl.float32)
                of_x = at if config.is_forward else own
                in_plane = ((of_x[0] * inputs[1] + of_x[1]) * inputs[2] + of_x[2]).to(tl.int32)
                if selects:
                    # As in torch, the first of equals wins, but the last NaN.
                    wins = counts & ((values > totals) | (values != values) | (best < 0))
                    totals, best = tl.where(wins, values, totals), tl.where(wins, in_plane, best)
                elif config.is_max:
                    saved = winners + _offsets(planes, at, winners_steps, config.winners_run)
                    has_won = tl.load(saved, mask=counts, other=-1) == in_plane
                    totals += tl.where(has_won, values, 0.0)
                else:
                    totals += z[1] * y[1] * x[1] * values
    if config.divisor != 0:
        totals /= config.divisor
    tl.store(result + _offsets(planes, own, result_steps, config.result_run), totals, mask=valid)
    if selects and winners is not None:
        tl.store(
            winners + _offsets(planes, own, winners_steps, config.winners_run), best, mask=valid
        )
