"""A Gaussian's sample and its divergence from the standard normal, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._base.tensors import (
    in_layout,
    leans_channels_last,
    per_sample,
    sum_per_sample,
    widened,
)
from hybridops._ops.reparameterize.problem import ReparameterizeProblem


def compose(mu: Tensor, logvar: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    mean = widened(mu)
    logvar = logvar.to(mean.dtype)
    z = mean + (0.5 * logvar).exp() * noise
    kl = 0.5 * sum_per_sample(mean.square() + (logvar.expm1() - logvar))
    return in_layout(z.to(mu.dtype), leans_channels_last(mu)), kl


def gradients(
    mu: Tensor, logvar: Tensor, noise: Tensor, grad_z: Tensor | None, grad_kl: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    wide, grad_noise = logvar.float(), None
    grad_mu = grad_logvar = torch.zeros_like(wide)
    if grad_kl is not None:
        incoming = per_sample(grad_kl, mu)
        grad_mu, grad_logvar = incoming * mu, 0.5 * incoming * wide.expm1()
    if grad_z is not None:
        scaled = grad_z * (0.5 * wide).exp()
        grad_mu, grad_logvar = grad_mu + grad_z, grad_logvar + 0.5 * scaled * noise
        grad_noise = scaled.to(noise.dtype)
    return grad_mu.to(mu.dtype), grad_logvar.to(logvar.dtype), grad_noise


def expected(
    problem: ReparameterizeProblem, given: Mapping[str, Tensor]
) -> dict[str, Tensor | None]:
    def gathered(flat: Tensor) -> Tensor:
        if problem.run:
            runs = problem.rows * problem.length // problem.run
            flat = flat.as_strided((runs, problem.run), (problem.pitch, 1))
        return flat.reshape(problem.rows, -1)

    mu, logvar = gathered(given["mu"]), gathered(given["logvar"])
    noise = given["noise"].view(mu.shape) if "noise" in given else mu
    if problem.direction == "forward":
        return dict(zip(("z", "kl"), compose(mu, logvar, noise), strict=True))
    grad_z = given["grad_z"].view(mu.shape) if "grad_z" in given else None
    found = gradients(mu, logvar, noise, grad_z, given.get("grad_kl"))
    grad_mu = torch.cat(found[:2], 1) if problem.joined else found[0]
    return {"grad_mu": grad_mu, "grad_logvar": found[1], "grad_noise": found[2]}
