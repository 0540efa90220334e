"""Nearest upsampling by whole factors.

A program owns vectors of the small tensor, and all of their copies in the large one. It writes
those forward, and adds them up backward, so each tensor crosses memory once. A vector holds
channels; or it holds neighbours in a row, and then `spreads` over `wider` vectors.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.reduce import span
from hybridops.triton_kernels.common.sweep import Area


@triton.jit
def own_vectors(
    vectors: tl.tensor, height: tl.tensor, width: tl.tensor, inner: tl.tensor, config: tl.constexpr
) -> "Area":
    """Their offsets and validity, the offsets of their first copies, and the large row's length."""
    count: tl.constexpr = config.threads * config.unroll
    vector = (tl.program_id(0).to(config.Index) * count + tl.arange(0, count))[:, None]
    element = tl.arange(0, config.vector)[None, :]
    pixel = vector // inner
    row, pitch = pixel // width, width * inner * config.wider
    first_row = (row // height * (config.deeper - 1) * height + row) * config.higher
    first = (
        first_row * pitch + pixel % width * config.wider * inner + vector % inner
    ) * config.vector
    valid = vector < vectors
    small = vector * config.vector + element
    if config.spreads:
        copy = tl.arange(0, config.spread)[None, None, :]
        large = (first + element * config.wider)[:, :, None] + copy
        inside = valid[:, :, None] & (copy < config.wider)
    else:
        large, inside = first + element, valid
    return small, valid, large, inside, pitch * config.vector


@triton.jit
def distance(
    i: tl.tensor, height: tl.tensor, inner: tl.tensor, pitch: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """From the first copy to the i-th. Those that a vector spreads over count as one."""
    in_row: tl.constexpr = 1 if config.spreads else config.wider
    row = i // in_row
    rows = row // config.higher * height * config.higher + row % config.higher
    return rows * pitch + i % in_row * inner * config.vector


@triton.jit
def count_copies(config: tl.constexpr) -> tl.tensor:
    count: tl.constexpr = config.deeper * config.higher * (1 if config.spreads else config.wider)
    return tl.full([], count, config.Index)


@triton.jit
def upsample_forward(
    x: tl.tensor,
    y: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    config: tl.constexpr,
) -> None:
    small, valid, large, inside, pitch = own_vectors(vectors, height, width, inner, config)
    values = tl.load(x + small, mask=valid)
    if config.spreads:
        values = values[:, :, None]
    for i in span(tl.zeros([], config.Index), count_copies(config), 1):
        tl.store(y + large + distance(i, height, inner, pitch, config), values, mask=inside)


@triton.jit
def upsample_backward(
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    config: tl.constexpr,
) -> None:
    small, valid, large, inside, pitch = own_vectors(vectors, height, width, inner, config)
    sums = tl.zeros(large.shape, tl.float32)
    for i in span(tl.zeros([], config.Index), count_copies(config), 1):
        place = large + distance(i, height, inner, pitch, config)
        sums += tl.load(grad_y + place, mask=inside, other=0.0).to(tl.float32)
    if config.spreads:
        sums = tl.sum(sums, 2)
    tl.store(grad_x + small, sums, mask=valid)
