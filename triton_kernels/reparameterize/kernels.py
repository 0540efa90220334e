"""A Gaussian's sample, and its divergence from the standard normal, summed over each row.

rows/kernels.py tells who owns what. Each tensor crosses memory once in either direction. mu and
logvar may be `strided`: runs of `run` elements, which lie `pitch` apart. If they are `joined`,
their gradients are the halves of one tensor too.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from hybridops.triton_kernels.common.reduce import Pair, span
from hybridops.triton_kernels.common.sweep import read
from hybridops.triton_kernels.rows.kernels import (
    Seat,
    locate,
    locate_edges,
    record,
    take_seat,
    zero_tile,
)

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def spread_of(logvar: tl.tensor) -> "Pair":
    """The deviation, and the variance less one in a form that does not cancel near the prior.

    tl.exp is too rough for a large logvar, and the interpreter has no libdevice.
    """
    if INTERPRETED:
        exact = tl.exp(0.5 * logvar.to(tl.float64))
        result = exact.to(tl.float32), (exact * exact - 1.0).to(tl.float32)
    else:
        result = libdevice.exp(0.5 * logvar), libdevice.expm1(logvar)
    return result


@triton.jit
def in_runs(stored: "Seat", offset: tl.tensor, config: tl.constexpr) -> "Pair":
    """Where mu has these elements, and the length of a run."""
    run = stored[2] // config.vector * config.vector
    if config.strided:
        offset = offset // run * (stored[3] // config.vector * config.vector) + offset % run
    return offset, run


@triton.jit
def read_gaussian(stored: "Seat", place: "Pair", config: tl.constexpr) -> "Pair":
    offset, _ = in_runs(stored, place[0], config)
    return read(stored[0], offset, place[1], False), read(stored[1], offset, place[1], False)


@triton.jit
def write_sample(
    stored: "Seat", noise: tl.tensor, z: tl.tensor, place: "Pair", config: tl.constexpr
) -> tl.tensor:
    """Returns twice the divergence. Past the edge that is zero, as mu and logvar are."""
    mu, logvar = read_gaussian(stored, place, config)
    deviation, excess = spread_of(logvar)
    tl.store(z + place[0], mu + deviation * read(noise, place[0], place[1], False), mask=place[1])
    return mu * mu + (excess - logvar)


@triton.jit
def reparameterize_forward(
    mu: tl.tensor,
    logvar: tl.tensor,
    noise: tl.tensor,
    z: tl.tensor,
    sums: tl.tensor,
    run: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    team: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> None:
    stored = mu, logvar, run, pitch
    seat, terms = take_seat(rows, length, team, part, config), zero_tile(config)
    for step in span(tl.zeros([], config.Index), part, config.lanes * config.unroll):
        terms += write_sample(stored, noise, z, locate(seat, step, config), config)
    total = tl.sum(terms, 1)
    if config.ragged:
        edges = locate_edges(seat, length, config)
        total += tl.sum(write_sample(stored, noise, z, edges, config), 1)
    record(sums, 0.5 * total, seat, team)


@triton.jit
def write_gradients(
    stored: "Seat",
    noise: tl.tensor,
    grad_z: tl.tensor,
    grad_kl: tl.tensor,
    grad_mu: tl.tensor,
    grad_logvar: tl.tensor,
    grad_noise: tl.tensor,
    seat: "Seat",
    place: "Pair",
    config: tl.constexpr,
) -> None:
    """An output that was not used adds nothing, not even zero times infinity."""
    offset, valid = place
    mu, logvar = read_gaussian(stored, place, config)
    deviation, excess = spread_of(logvar)
    for_mu, for_logvar = tl.zeros_like(mu), tl.zeros_like(mu)
    if grad_kl is not None:
        weight = tl.load(grad_kl + seat[0][:, None], mask=seat[1][:, None])
        for_mu, for_logvar = weight * mu, 0.5 * weight * excess
    if grad_z is not None:
        incoming = read(grad_z, offset, valid, False)
        for_mu += incoming
        for_logvar += 0.5 * incoming * (deviation * read(noise, offset, valid, False))
        if grad_noise is not None:
            tl.store(grad_noise + offset, incoming * deviation, mask=valid)
    if config.joined:
        offset, run = in_runs(stored, offset, config)
        tl.store(grad_mu + (offset + run), for_logvar, mask=valid)
    else:
        tl.store(grad_logvar + offset, for_logvar, mask=valid)
    tl.store(grad_mu + offset, for_mu, mask=valid)


@triton.jit
def reparameterize_backward(
    mu: tl.tensor,
    logvar: tl.tensor,
    noise: tl.tensor,
    grad_z: tl.tensor,
    grad_kl: tl.tensor,
    grad_mu: tl.tensor,
    grad_logvar: tl.tensor,
    grad_noise: tl.tensor,
    run: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    team: tl.tensor,
    part: tl.tensor,
    config: tl.constexpr,
) -> None:
    stored = mu, logvar, run, pitch
    seat = take_seat(rows, length, team, part, config)
    for step in span(tl.zeros([], config.Index), part, config.lanes * config.unroll):
        place = locate(seat, step, config)
        write_gradients(
            stored, noise, grad_z, grad_kl, grad_mu, grad_logvar, grad_noise, seat, place, config
        )
    if config.ragged:
        edges = locate_edges(seat, length, config)
        write_gradients(
            stored, noise, grad_z, grad_kl, grad_mu, grad_logvar, grad_noise, seat, edges, config
        )
