"""Scales each channel's weights as a BatchNorm with known statistics would scale their result."""

import triton
import triton.language as tl


@triton.jit
def read(tensor: tl.tensor, index: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(tensor + index, exists, 1.0).to(tl.float32)


@triton.jit
def fold_norm(
    weight: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    term: tl.tensor,
    folded: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    elements: tl.tensor,
    length: tl.tensor,
    config: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(config.Index) * config.tile + tl.arange(0, config.tile)
    exists, channel = own < elements, own // length
    factor = read(gain, channel, exists) * tl.rsqrt(read(variance, channel, exists) + eps)
    tl.store(folded + own, read(weight, own, exists) * factor, exists)
    is_first = exists & (own == channel * length)
    total = read(offset, channel, is_first) - read(mean, channel, is_first) * factor
    if term is not None:
        total += read(term, channel, is_first)
    tl.store(bias + channel, total, is_first)
