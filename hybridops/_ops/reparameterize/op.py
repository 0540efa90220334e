"""`reparameterize`: its checks, its call into the dispatcher, and its gradients."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hybridops._base.tensors import (
    broadcast,
    check_companion,
    check_samples,
    contiguous,
    empty_in_layout,
    in_layout,
    leans_channels_last,
    readable,
    runs_of,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import strides
from hybridops._ops.reparameterize import reference
from hybridops._ops.reparameterize.problem import ReparameterizeProblem
from hybridops._runtime.replaying.replay import replayed
from hybridops._runtime.torch_private import is_fake


def _halves(mu: Tensor, logvar: Tensor | None) -> Sequence[Tensor]:
    """Without a logvar, mu is a matrix whose rows hold both. Its gradient then needs no copy."""
    return mu.contiguous().chunk(2, 1) if logvar is None else (mu, logvar)


def _launch(
    direction: Literal["forward", "backward"],
    inputs: tuple[Tensor, Tensor | None, Tensor],
    others: Results,
    gradients: tuple[bool, bool, bool],
    setting: str,
) -> None:
    if is_fake(inputs[0]):
        return
    (mu, logvar), noise = _halves(*inputs[:2]), inputs[2]
    channels_last, joined = leans_channels_last(mu), inputs[1] is None and direction == "backward"
    runs = runs_of(mu, channels_last)
    if joined:
        runs = mu.shape[1], 2 * mu.shape[1]
    elif runs is None or runs != runs_of(logvar, channels_last):
        mu, logvar, runs = in_layout(mu, channels_last), in_layout(logvar, channels_last), (0, 0)
    alignment = math.gcd(16, mu.data_ptr(), logvar.data_ptr())
    sizes = mu.shape[0], mu.numel() // mu.shape[0], *runs, alignment
    dtypes = mu.dtype, logvar.dtype, noise.dtype
    problem = ReparameterizeProblem(direction, *sizes, *dtypes, gradients, joined)
    needed = in_layout(noise, channels_last) if direction == "forward" or gradients[0] else None
    dispatcher.run(problem, setting, (mu, logvar, needed, *others))


def _forward(mu: Tensor, logvar: Tensor | None, noise: Tensor, setting: str) -> Results:
    z = empty_in_layout(mu, noise.shape, leans_channels_last(mu))
    kl = mu.new_empty(mu.shape[0], dtype=torch.float32)
    _launch("forward", (mu, logvar, noise), (z, kl), (False, False, False), setting)
    return z, kl


def _backward(
    mu: Tensor,
    logvar: Tensor | None,
    noise: Tensor,
    grad_z: Tensor | None,
    grad_kl: Tensor | None,
    for_noise: bool,
    setting: str,
) -> Results:
    channels_last, for_noise = leans_channels_last(mu), for_noise and grad_z is not None
    gradients = [
        None if each is None else empty_in_layout(each, each.shape, channels_last)
        for each in (mu, logvar, noise if for_noise else None)
    ]
    incoming = None if grad_z is None else in_layout(grad_z, channels_last), contiguous(grad_kl)
    present = grad_z is not None, grad_kl is not None, for_noise
    _launch("backward", (mu, logvar, noise), (*incoming, *gradients), present, setting)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.setting = inputs[3]


def _gradients(ctx: Any, grad_z: Tensor | None, grad_kl: Tensor | None) -> Results:
    mu, logvar, noise = ctx.saved_tensors
    if not operators.composes_backward():
        options = ctx.needs_input_grad[2], ctx.setting
        return _reparameterize.backward(mu, logvar, noise, grad_z, grad_kl, *options)
    first, second = _halves(mu, logvar)
    found = reference.gradients(first, second, noise, grad_z, grad_kl)
    return (torch.cat(found[:2], 1), None, found[2]) if logvar is None else found


_reparameterize = operators.Operator(
    "reparameterize", (_forward, 2), (_backward, 3), _save, _gradients, outputs=2
)


def draw_like(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """What `torch.randn_like` would draw from this generator, or else from torch's own."""
    if generator is None:
        return torch.randn_like(like)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if generator.device.type != like.device.type:
        raise RuntimeError(f"generator is on {generator.device}, but must be on {like.device}")
    return torch.empty_like(like).normal_(generator=generator)


def sample(
    mu: Tensor, logvar: Tensor | None, noise: Tensor | None, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """`reparameterize` on a checked mu and logvar, or on a matrix that holds both."""
    first, second = _halves(mu, logvar)
    setting = dispatcher.kernel_setting(mu, "mu")
    if noise is None:
        noise = draw_like(first, generator)
    else:
        check_companion("noise", noise, mu, "mu")
        noise = broadcast("noise", noise, first.shape)
    if setting is None or mu.numel() == 0:
        return reference.compose(first, second, noise)
    tensors = mu, None if logvar is None else readable(logvar), readable(noise)
    z, kl = _reparameterize.outputs(operators.wants_gradient(*tensors), *tensors, setting)
    return (z if logvar is None else strides.in_order_of(mu, z)), kl


@replayed
def reparameterize(
    mu: Tensor,
    logvar: Tensor,
    noise: Tensor | None = None,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `mu + exp(logvar / 2) * noise`, and the KL divergence to N(0, I) of each sample.

    mu is (N, *), and the others broadcast to it. Without `noise`, it is drawn as by
    `torch.randn_like(mu)`, from `generator` if there is one. The divergence is (N,), in float32.
    """
    check_samples("mu", mu)
    check_companion("logvar", logvar, mu, "mu")
    return sample(mu, broadcast("logvar", logvar, mu.shape), noise, generator)
