"""Gathers the last tokens of each sequence. A short sequence is preceded by zeros."""

import triton
import triton.language as tl


@triton.jit
def last_tokens_gather(
    x: tl.tensor,
    bounds: tl.tensor,
    y: tl.tensor,
    results: tl.tensor,
    kept: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    token_stride: tl.tensor,
    channel_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(config.Index) * config.tile + tl.arange(0, config.tile)
    exists, row = own < results, own // channels
    start = tl.load(bounds + row // kept, exists, 0)
    token = tl.load(bounds + row // kept + 1, exists, 0) - (kept - row % kept)
    inside = exists & (token >= tl.maximum(start, 0)) & (token < tokens)
    place = token * token_stride + own % channels * channel_stride
    tl.store(y + own, tl.load(x + place, inside, 0.0), exists)
