"""Draws the mask that PyTorch's dropout would. hybridops/_ops/dropout/problem.py has the order.

A program owns a run of eights of elements, and takes two steps of Philox for each. Nothing is read,
and the mask is written once.
"""

import triton
import triton.language as tl


@triton.jit
def word(state: tl.tensor, first: tl.constexpr, piece: tl.constexpr) -> tl.tensor:
    found = tl.zeros((), tl.int64)
    for i in tl.static_range(3):
        found |= tl.cast(state[first + i], tl.int64) << piece * i
    return found


@triton.jit
def followed(word: tl.tensor, is_address: tl.tensor) -> tl.tensor:
    """In a branch, Triton 3.6 would clear the address as it prepares the loaded value."""
    return tl.where(is_address, tl.load(word.to(tl.pointer_type(tl.int64)), is_address), word)


@triton.jit
def dropout_mask(
    mask: tl.tensor,
    bits: tl.tensor,
    state: tl.tensor,
    indirect: tl.tensor,
    share: tl.tensor,
    eights: tl.tensor,
    streams: tl.tensor,
    config: tl.constexpr,
) -> None:
    seed = followed(word(state, 0, config.piece), indirect >= 1.0)
    offset = followed(word(state, 3, config.piece), indirect >= 1.0)
    start = (offset + word(state, 6, config.piece)).to(tl.uint64) >> 2
    size: tl.constexpr = config.threads * config.span
    runs: tl.constexpr = 8 // config.run
    apart: tl.constexpr = 1 if config.packed else 8
    own = tl.program_id(0).to(config.Index) * size + tl.arange(0, size)
    turn, place = own // (streams // runs), own % (streams // runs)
    kept = tl.zeros((size,), tl.int32 if config.packed else tl.int64)
    for half in tl.static_range(2):
        step = start + (2 * turn + half if runs == 1 else turn).to(tl.uint64)
        stream = (place if runs == 1 else 2 * place + half).to(tl.uint32)
        numbers = tl.philox(
            seed, step.to(tl.uint32), (step >> 32).to(tl.uint32), stream, 0 * stream
        )
        for i in tl.static_range(4):
            is_kept = numbers[i].to(tl.float32) * 2.0**-32 + 2.0**-33 < share
            kept |= is_kept.to(kept.dtype) << (4 * half + i) * apart
    if config.packed:
        tl.store(mask + own, kept.to(tl.uint8), own < eights)
        if tl.program_id(0) == 0:
            tl.store(bits + tl.arange(0, 8), (1 << tl.arange(0, 8)).to(tl.uint8))
    else:
        tl.store(mask.to(tl.pointer_type(tl.int64)) + own, kept, own < eights)
