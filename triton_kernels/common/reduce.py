"""Partial results, and how programs merge them. The order is fixed, and so are the bits."""

from collections.abc import Iterator

import triton
import triton.language as tl

# Annotations quote such aliases, because Triton rejects a global that it does not know.
Pair = tuple[tl.tensor, tl.tensor]


def _interpreted_range(
    start: tl.tensor, end: tl.tensor, step: tl.tensor, num_stages: int = 1
) -> Iterator[tl.tensor]:
    """Triton 3.6's interpreter cannot run a range with a run-time bound under NumPy 2.4."""
    while start < end:
        yield start
        start = start + step


# A `while` loop would run in both, but the compiler then converts layouts inside the loop.
span = _interpreted_range if triton.knobs.runtime.interpret else tl.range


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition`, for a scalar condition. The interpreter makes integers of that alone,
    and from Triton 3.9 refuses those as a mask.
    """
    return (mask & condition) != 0


@triton.jit
def load_pairs(pairs: tl.tensor, index: tl.tensor, valid: tl.tensor) -> "Pair":
    """Reads past L1, which would not notice what other programs of this launch have written."""
    words = pairs.to(tl.pointer_type(tl.int64))
    both = tl.load(words + index, mask=valid, other=0, cache_modifier=".cg")
    first, second = both.to(tl.int32), (both >> 32).to(tl.int32)
    return first.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)


@triton.jit
def store_pairs(
    pairs: tl.tensor, index: tl.tensor, first: tl.tensor, second: tl.tensor, valid: tl.tensor
) -> None:
    """As one word, because each store costs a change of layout."""
    low = first.to(tl.uint32, bitcast=True).to(tl.int64)
    high = second.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(pairs.to(tl.pointer_type(tl.int64)) + index, high << 32 | low, mask=valid)


@triton.jit
def merge_moments(
    count: tl.tensor, mean: tl.tensor, squares: tl.tensor, total: tl.tensor, axis: tl.constexpr
) -> "Pair":
    """Merges means, and sums of squared distances from them. The counts add up to `total`."""
    rough = tl.sum(count * mean, axis) / total
    distance = tl.where(count > 0.0, mean - tl.expand_dims(rough, axis), 0.0)
    excess = tl.sum(count * distance, axis)
    spread = tl.sum(squares + count * distance * distance, axis)
    correction = excess / total
    squares = spread - excess * correction
    return rough + correction, tl.where(squares < 0.0, 0.0, squares)


@triton.jit
def merge_partial_moments(
    partials: tl.tensor,
    counts: tl.tensor,
    group: tl.tensor,
    valid: tl.tensor,
    positions: tl.tensor,
    part: tl.tensor,
    team: tl.tensor,
    size: tl.tensor,
    values: tl.tensor,
    config: tl.constexpr,
) -> "Pair":
    """The mean and the squares of each group, from what each member left for each channel.

    `counts` has each member's number of values, where its positions do not tell. A group has `size`
    channels.
    """
    partials_per_group = team * size
    count = tl.zeros([group.shape[0], config.chunk], tl.float32)
    mean, squares = tl.zeros_like(count), tl.zeros_like(count)
    for start in span(tl.zeros([], config.Index), partials_per_group, config.chunk):
        i = (start + tl.arange(0, config.chunk))[None, :]
        present = valid[:, None] & (i < partials_per_group)
        new_mean, new_squares = load_pairs(
            partials, group[:, None] * partials_per_group + i, present
        )
        member = i if config.group == 1 else i % team
        if counts is None:
            share = tl.minimum(part, positions - member * part).to(tl.float32)
        else:
            share = tl.load(counts + member, mask=i < team)
        share = tl.where(present, share * config.values_per_position, 0.0)
        # Chan's formula
        distance = new_mean - mean
        step = distance * tl.where(count > 0.0, share * (1.0 / (count + share)), 1.0)
        squares += new_squares + step * (distance * count)
        mean += step
        count += share
    return merge_moments(count, mean, squares, values, 1)


@triton.jit
def sum_runs(
    partials: tl.tensor,
    item: tl.tensor,
    items: tl.tensor,
    run: tl.tensor,
    count: tl.tensor,
    config: tl.constexpr,
) -> "Pair":
    """The sums of each item's `count` pairs. The items take turns in memory, a `run` at a time."""
    first_sum = tl.zeros([config.items, config.chunk], tl.float32)
    second_sum = tl.zeros_like(first_sum)
    for start in span(tl.zeros([], config.Index), count, config.chunk):
        i = (start + tl.arange(0, config.chunk))[None, :]
        index = (i // run * items + item[:, None]) * run + i % run
        first, second = load_pairs(partials, index, (item < items)[:, None] & (i < count))
        first_sum += first
        second_sum += second
    return tl.sum(first_sum, 1), tl.sum(second_sum, 1)


@triton.jit
def meet_at(counter: tl.tensor, programs: tl.tensor) -> None:
    """Waits for `programs` arrivals at a counter that began at zero. Needs a cooperative launch."""
    tl.debug_barrier()
    arrived = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    while arrived < programs:
        arrived = tl.atomic_add(counter, 0, sem="acquire")
    tl.debug_barrier()


@triton.constexpr_function
def item(values: tuple[int, ...], place: int) -> int:
    return values[place]
