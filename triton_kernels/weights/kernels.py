"""Casts several convolutions' weights, and turns them between contiguous and channels-last.

A program owns as many groups as it has threads. A group is all taps of `vector` neighbouring
channels of one filter. Each tensor crosses memory once.
"""

import triton
import triton.language as tl

Tensors = tuple[tl.tensor, ...]


@triton.jit
def weights_turn(
    sources: "Tensors",
    results: "Tensors",
    starts: "Tensors",
    groups: "Tensors",
    channels: "Tensors",
    config: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(config.Index)
    source, result, start, count, width = sources[0], results[0], starts[0], groups[0], channels[0]
    for i in tl.static_range(1, config.count):
        if block >= starts[i]:
            source, result = sources[i], results[i]
            start, count, width = starts[i], groups[i], channels[i]
    tap = tl.arange(0, config.reach)[None, :, None]
    inner = tl.arange(0, config.vector)[None, None, :]
    for part in range(4):
        first = ((block - start) * 4 + part) * (config.threads // 4)
        group = first + tl.arange(0, config.threads // 4)[:, None, None]
        across = width // config.vector
        plain = (group * config.vector + inner) * config.taps + tap
        last = ((group // across * config.taps + tap) * across + group % across) * config.vector
        last += inner
        valid = (group < count) & (tap < config.taps)
        values = tl.load(source + (plain if config.to_last else last), mask=valid)
        place = result + (last if config.to_last else plain)
        tl.store(place, values.to(tl.float32), mask=valid)
