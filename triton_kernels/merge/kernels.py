"""Merges the moments that the ranks of a SyncBatchNorm have sent each other.

A program owns a few channels, and takes the ranks in order, so that every rank gets the same bits.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import load_pairs, span, store_pairs


@triton.jit
def merge_ranks(
    messages: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    next_mean: tl.tensor,
    next_var: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    ranks: tl.tensor,
    channels: tl.tensor,
    config: tl.constexpr,
) -> None:
    channel = tl.program_id(0).to(config.Index) * config.threads + tl.arange(0, config.threads)
    valid = channel < channels
    total = tl.zeros([config.threads], tl.float32)
    mean, squares = tl.zeros_like(total), tl.zeros_like(total)
    for rank in span(tl.zeros([], config.Index), ranks, 1):
        first = rank * (channels + 1)
        share = tl.load(messages + 2 * (first + channels))
        new_mean, new_squares = load_pairs(messages, first + channel, valid)
        # Chan's formula
        distance = new_mean - mean
        step = distance * tl.where(total > 0.0, share / (total + share), 1.0)
        squares += new_squares + step * (distance * total)
        mean += step
        total += share
    variance = tl.where(total > 0.0, squares / total, 0.0)
    store_pairs(statistics, channel, mean, tl.rsqrt(variance + eps), valid)
    tl.store(count + channel, total, mask=channel == 0)
    if running_mean is not None:
        blend(running_mean, next_mean, mean, momentum, total, channel, valid)
        blend(running_var, next_var, squares / (total - 1.0), momentum, total, channel, valid)


@triton.jit
def blend(
    running: tl.tensor,
    updated: tl.tensor,
    fresh: tl.tensor,
    momentum: tl.tensor,
    total: tl.tensor,
    channel: tl.tensor,
    valid: tl.tensor,
) -> None:
    """Fewer than two values have no variance, and change nothing."""
    old = tl.load(running + channel, mask=valid).to(tl.float32)
    new = tl.where(total >= 2.0, (1.0 - momentum) * old + momentum * fresh, old)
    tl.store(updated + channel, new, mask=valid)
