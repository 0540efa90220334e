"""What `nn.VAE` runs: four matrix products with their epilogues, the sample, and the loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential, Sigmoid

from hybridops import _dispatch, _operator
from hybridops._bernoulli import loss_and_elbo
from hybridops._linear import linear, relu_and_input
from hybridops._modules import can_fuse, is_plain
from hybridops._tensors import broadcast, check_input, check_samples, widened

# Copying fewer weights than this costs less than one more launch.
_CHEAP_COPY = 1 << 18


def flattened(x: Tensor, input_dim: int) -> Tensor:
    check_samples("x", x)
    if x.dim() < 2 or math.prod(x.shape[1:]) != input_dim:
        raise RuntimeError(
            f"x has shape {tuple(x.shape)}, but must be a batch of samples of {input_dim} values"
        )
    return x.flatten(1)


def check_latent(z: Tensor, latent_dim: int) -> None:
    check_input(z, "z")
    if z.shape[-1:] != (latent_dim,):
        raise RuntimeError(f"z has shape {tuple(z.shape)}, but must be (*, {latent_dim})")


def _fuses(x: Tensor, name: str, stack: Any, *kinds: type[Module]) -> bool:
    """Whether the stack is a plain Sequential of just these layers."""
    setting = _dispatch.kernel_setting(x)
    if not can_fuse(setting, **{name: (stack, Sequential)}):
        return False
    layers = list(stack) if len(stack) == len(kinds) else [stack] * len(kinds)
    parts = {f"{name}.{i}": (layers[i], kind) for i, kind in enumerate(kinds)}
    return can_fuse(setting, **parts)


class HybridopsJoin(torch.autograd.Function):
    """Stacks two weights, and two biases, with one copy."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        outputs, inputs = tensors[0].shape
        joined = torch.cat([each.flatten() for each in tensors])
        return joined[: 2 * outputs * inputs].view(-1, inputs), joined[2 * outputs * inputs :]

    @staticmethod
    def backward(ctx: Any, grad_weight: Tensor, grad_bias: Tensor) -> tuple[Tensor, ...]:
        return *grad_weight.chunk(2), *grad_bias.chunk(2)


def _heads(hidden: Tensor, fc_mu: Linear, fc_logvar: Linear) -> tuple[Tensor, Tensor | None]:
    """One product reads `hidden` once, and spares an addition of its gradients, for a copy."""
    tensors = fc_mu.weight, fc_logvar.weight, fc_mu.bias, fc_logvar.bias
    size = fc_mu.weight.numel()
    alike = fc_mu.weight.shape == fc_logvar.weight.shape and all(t is not None for t in tensors)
    if not (alike and size > 0 and (size <= _CHEAP_COPY or 4 * size <= hidden.numel())):
        return linear(hidden, *tensors[0::2]), linear(hidden, *tensors[1::2])
    if _operator.is_traced(hidden):
        return linear(hidden, torch.cat(tensors[:2]), torch.cat(tensors[2:])), None
    return linear(hidden, *HybridopsJoin.apply(*tensors)), None


def encode(
    x: Tensor, encoder: Any, fc_mu: Linear, fc_logvar: Linear
) -> tuple[Tensor, Tensor | None, Tensor]:
    """mu, logvar, and the x for the loss. Where logvar is None, each row of mu has both."""
    setting = _dispatch.kernel_setting(x)
    if _fuses(x, "encoder", encoder, Linear, ReLU):
        hidden, x = relu_and_input(x, encoder[0].weight, encoder[0].bias)
    else:
        hidden = encoder(x)
    if can_fuse(setting, fc_mu=(fc_mu, Linear), fc_logvar=(fc_logvar, Linear)) and setting:
        return *_heads(hidden, fc_mu, fc_logvar), x
    mu = fc_mu(hidden)
    return mu, broadcast("logvar", fc_logvar(hidden), mu.shape), x


def _rectified(z: Tensor, decoder: Any) -> Tensor | None:
    """The decoder's hidden layer, or None if its modules must be called."""
    if not _fuses(z, "decoder", decoder, Linear, ReLU, Linear, Sigmoid):
        return None
    return linear(z, decoder[0].weight, decoder[0].bias, activation="relu")


def decode(z: Tensor, decoder: Any) -> Tensor:
    if (hidden := _rectified(z, decoder)) is None:
        probabilities: Tensor = decoder(z)
        return probabilities
    return linear(hidden, decoder[2].weight, decoder[2].bias, activation="sigmoid")


def losses(x: Tensor, z: Tensor, kl: Tensor, decoder: Any) -> Sequence[Tensor]:
    """The reconstruction loss, and the ELBO."""
    if (hidden := _rectified(z, decoder)) is not None:
        return loss_and_elbo(linear(hidden, decoder[2].weight, decoder[2].bias), x, kl)
    if is_plain(decoder, Sequential) and is_plain(decoder[-1], Sigmoid):
        for layer in list(decoder)[:-1]:
            z = layer(z)
        return loss_and_elbo(z, x, kl)
    # Something may change the probabilities, so the logits do not tell the loss.
    probabilities = widened(decoder(z))
    with torch.autocast(x.device.type, enabled=False):
        terms = F.binary_cross_entropy(probabilities, x.to(probabilities.dtype), reduction="none")
    recon = terms.sum(1)
    return recon, -(recon + kl)
