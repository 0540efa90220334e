"""Binary cross-entropy from logits, summed over each row. rows/kernels.py tells who owns what.

Each tensor crosses memory once in either direction. Everything is written in exp(-|x|) and in the
target's distance from the likelier outcome, so nothing overflows and nothing cancels.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import sigmoid
from hybridops.triton_kernels.common.reduce import Pair, only_if, span
from hybridops.triton_kernels.common.sweep import read
from hybridops.triton_kernels.rows.kernels import (
    locate,
    locate_edges,
    record,
    record_elbo,
    take_seat,
    zero_tile,
)


@triton.jit
def log_one_plus(x: tl.tensor) -> tl.tensor:
    """For x from 0 to 1, by a minimax fit that is good to one unit in the last place."""
    ratio = -0.137537986 + x * (7.92044923e-2 + x * (-3.00657637e-2 + x * 5.36481664e-3))
    ratio = 0.33321324 + x * (-0.248571634 + x * (0.191536531 + x * ratio))
    return x * (1.0 + x * (-0.499996483 + x * ratio))


@triton.jit
def read_miss(logits: tl.tensor, target: tl.tensor, place: "Pair") -> "Pair":
    """The logits, and how far the likelier outcome lies above the target."""
    logit = read(logits, place[0], place[1], False)
    return logit, tl.where(logit > 0.0, 1.0, 0.0) - read(target, place[0], place[1], False)


@triton.jit
def losses(logits: tl.tensor, target: tl.tensor, place: "Pair") -> tl.tensor:
    logit, miss = read_miss(logits, target, place)
    decay = tl.exp2(tl.abs(logit) * -1.44269504)
    return tl.where(place[1], logit * miss + log_one_plus(decay), 0.0)


@triton.jit
def bernoulli_forward(
    logits: tl.tensor,
    target: tl.tensor,
    sums: tl.tensor,
    kl: tl.tensor,
    elbo: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    team: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> None:
    seat, terms = take_seat(rows, length, team, part, config), zero_tile(config)
    for step in span(tl.zeros([], config.Index), part, config.lanes * config.unroll):
        terms += losses(logits, target, locate(seat, step, config))
    total = tl.sum(terms, 1)
    if config.ragged:
        total += tl.sum(losses(logits, target, locate_edges(seat, length, config)), 1)
    record(sums, total, seat, team)
    record_elbo(kl, elbo, total, seat)


@triton.jit
def write_gradients(
    logits: tl.tensor,
    target: tl.tensor,
    incoming: tl.tensor,
    grad_logits: tl.tensor,
    grad_target: tl.tensor,
    place: "Pair",
) -> None:
    logit, miss = read_miss(logits, target, place)
    if grad_logits is not None:
        doubt = sigmoid(-tl.abs(logit))
        slope = tl.where(logit > 0.0, miss - doubt, miss + doubt)
        tl.store(grad_logits + place[0], incoming * slope, mask=place[1])
    if grad_target is not None:
        tl.store(grad_target + place[0], -incoming * logit, mask=place[1])


@triton.jit
def bernoulli_backward(
    logits: tl.tensor,
    target: tl.tensor,
    grad_loss: tl.tensor,
    grad_elbo: tl.tensor,
    grad_logits: tl.tensor,
    grad_target: tl.tensor,
    grad_kl: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    team: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> None:
    seat = take_seat(rows, length, team, part, config)
    row, exists = seat[0][:, None], seat[1][:, None]
    incoming = tl.zeros(row.shape, tl.float32)
    if grad_elbo is not None:
        incoming -= tl.load(grad_elbo + row, mask=exists)
        tl.store(grad_kl + row, incoming, mask=only_if(exists, seat[2] == 0))
    if grad_loss is not None:
        incoming += tl.load(grad_loss + row, mask=exists)
    for step in span(tl.zeros([], config.Index), part, config.lanes * config.unroll):
        place = locate(seat, step, config)
        write_gradients(logits, target, incoming, grad_logits, grad_target, place)
    if config.ragged:
        edges = locate_edges(seat, length, config)
        write_gradients(logits, target, incoming, grad_logits, grad_target, edges)
