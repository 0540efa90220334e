"""Writes each window of a convolution as the channels of one position.

A row of a program's tile is a piece: eight neighbouring values of one window. They are read one by
one, mostly from L1, and written together. Each tensor crosses memory once.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import item

Numbers = tuple[tl.tensor, ...]


@triton.jit
def unfold_windows(
    x: tl.tensor,
    result: tl.tensor,
    pieces: tl.tensor,
    inputs: "Numbers",
    outputs: "Numbers",
    steps: "Numbers",
    config: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(config.Index) * config.threads
    piece, inner = first + tl.arange(0, config.threads)[:, None], tl.arange(0, 8)[None, :]
    rest, column = piece // (config.width // 8), piece % (config.width // 8) * 8 + inner
    if config.channels_last:
        tap, channel = column // config.channels, column % config.channels
    else:
        tap, channel = column % config.taps, column // config.taps
    place, is_there = (
        channel * steps[1],
        (piece < pieces) & (column < config.taps * config.channels),
    )
    for k in tl.static_range(2, 2 - config.rank, -1):
        at = rest % outputs[k] * item(config.window, 4 * k + 1) - item(config.window, 4 * k + 2)
        at += tap % item(config.window, 4 * k) * item(config.window, 4 * k + 3)
        rest, tap = rest // outputs[k], tap // item(config.window, 4 * k)
        place, is_there = place + at * steps[2 + k], is_there & (at >= 0) & (at < inputs[k])
    values = tl.load(x + (rest * steps[0] + place), mask=is_there, other=0.0)
    tl.store(result + (piece * 8 + inner), values, mask=piece < pieces)
