"""A step of decoding. Each element of a tile is one channel of one sample."""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate
from hybridops.triton_kernels.common.reduce import only_if, span
from hybridops.triton_kernels.common.sweep import read

# The offset of position 0, and the distance of positions.
Row = tuple[tl.tensor, tl.tensor]


@triton.jit
def _joined(
    x: tl.tensor,
    state: tl.tensor,
    in_x: "Row",
    in_state: "Row",
    head: tl.tensor,
    kept: tl.tensor,
    i: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """The state's positions from the oldest on, and then x's."""
    values = read(x, in_x[0] + (i - kept) * in_x[1], only_if(live, i >= kept), False)
    if state is not None:
        offset = in_state[0] + (head + i) % kept * in_state[1]
        values = tl.where(i < kept, read(state, offset, only_if(live, i < kept), False), values)
    return values


@triton.jit
def decode_step(
    x: tl.tensor,
    state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    kept: tl.tensor,
    x_sample: tl.tensor,
    x_channel: tl.tensor,
    x_position: tl.tensor,
    state_sample: tl.tensor,
    state_channel: tl.tensor,
    state_position: tl.tensor,
    config: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(config.Index) * config.tile + tl.arange(0, config.tile)
    sample, channel = own // channels, own % channels
    exists, row, head = sample < batch, sample, tl.zeros_like(own)
    if indices is not None:
        row = tl.load(indices + sample, exists, -1).to(config.Index)
    if counts is not None and state is not None:
        head = (tl.load(counts + sample, exists, 0) % kept + kept) % kept
    live = exists & (row >= 0) & (row < rows)
    in_x = sample * x_sample + channel * x_channel, x_position
    in_state = row * state_sample + channel * state_channel, state_position

    for t in span(0, tokens, 1):
        total = tl.zeros(own.shape, tl.float32)
        if bias is not None:
            total += read(bias, channel, live, False)
        for tap in span(0, config.width, 1):
            i = kept - (config.width - 1) + t + tap
            values = _joined(x, state, in_x, in_state, head, kept, i, live)
            total += read(weight, channel * config.width + tap, live, False) * values
        place = t * channels + channel if config.channels_last else channel * tokens + t
        result = tl.where(live, activate(total, config.activation), 0.0)
        tl.store(y + (sample * channels * tokens + place), result, exists)

    if state is not None:
        # A ring overwrites its oldest positions, and leaves the others where they are.
        turned = 0 if counts is None else tokens
        for i in span(0 if counts is None else tl.maximum(kept - tokens, 0), kept, 1):
            values = _joined(x, state, in_x, in_state, head, kept, tokens + i, live)
            tl.debug_barrier()
            tl.store(state + (in_state[0] + (head + turned + i) % kept * in_state[1]), values, live)
