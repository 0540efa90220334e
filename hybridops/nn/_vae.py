"""What `nn.VAE` runs: four matrix products with their epilogues, the sample, and the loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential, Sigmoid

from hybridops._base.tensors import broadcast, check_input, check_samples, widened
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.bernoulli.op import loss_and_elbo
from hybridops._ops.common.modules import can_fuse, is_plain
from hybridops._ops.gemm.op import linear, relu_and_input
from hybridops._ops.reparameterize.op import sample
from hybridops._runtime.replaying.replay import Node, replayed
from hybridops._runtime.torch_private import parameter, submodules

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
    setting = dispatcher.kernel_setting(x)
    if not can_fuse(setting, **{name: (stack, Sequential)}):
        return False
    layers = list(stack) if len(stack) == len(kinds) else [stack] * len(kinds)
    parts = {f"{name}.{i}": (layers[i], kind) for i, kind in enumerate(kinds)}
    return can_fuse(setting, **parts)


def _joined(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Stacks two weights, and two biases, with one copy."""
    outputs, inputs = tensors[0].shape
    joined = torch.cat([each.flatten() for each in tensors])
    return joined[: 2 * outputs * inputs].view(-1, inputs), joined[2 * outputs * inputs :]


def _parted(_: Any, *gradients: Tensor | None) -> operators.Results:
    halves = ((None, None) if each is None else each.chunk(2) for each in gradients)
    return [half for pair in halves for half in pair]


_join = Node("Join", lambda _, *tensors: _joined(*tensors), _parted)


def _heads(hidden: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor | None]:
    """One product reads `hidden` once, and spares an addition of its gradients, for a copy.

    The parameters are the weight and the bias for mu, and those for logvar.
    """
    weights, biases, size = parameters[0::2], parameters[1::2], parameters[0].numel()
    alike = weights[0].shape == weights[1].shape and all(each is not None for each in biases)
    cheap = size > 0 and (size <= _CHEAP_COPY or 4 * size <= hidden.numel())
    if not (alike and cheap and dispatcher.kernel_setting(hidden)):
        mu = linear(hidden, *parameters[:2])
        return mu, broadcast("logvar", linear(hidden, *parameters[2:]), mu.shape)
    if operators.is_traced(hidden, *parameters):
        return linear(hidden, torch.cat(weights), torch.cat(biases)), None
    join = _join if operators.wants_gradient(*parameters) else _joined
    return linear(hidden, *join(*weights, *biases)), None


def encode(
    x: Tensor, encoder: Any, fc_mu: Linear, fc_logvar: Linear
) -> tuple[Tensor, Tensor | None, Tensor]:
    """mu, logvar, and the x for the loss. Where logvar is None, each row of mu has both."""
    setting = dispatcher.kernel_setting(x)
    if _fuses(x, "encoder", encoder, Linear, ReLU):
        hidden, x = relu_and_input(x, encoder[0].weight, encoder[0].bias)
    else:
        hidden = encoder(x)
    if can_fuse(setting, fc_mu=(fc_mu, Linear), fc_logvar=(fc_logvar, Linear)) and setting:
        return *_heads(hidden, fc_mu.weight, fc_mu.bias, fc_logvar.weight, fc_logvar.bias), x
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
    """The reconstruction loss, and the ELBO. `decoder` is a module, or any function."""
    is_module = isinstance(decoder, Module)
    if is_module and (hidden := _rectified(z, decoder)) is not None:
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


# The layers of the encoder, the two heads, and those of the decoder.
_KINDS = Linear, ReLU, Linear, Linear, Linear, ReLU, Linear, Sigmoid
_NAMES = "weight", "bias"


def plain_parameters(model: Module) -> list[Tensor] | None:
    """The weight and the bias of each Linear in turn, unless a module must be called.

    This reads the modules' dictionaries, as their attributes would take longer than the launches.
    """
    parts = submodules(model)
    layers: list[Any] = [parts.get(name) for name in ("encoder", "fc_mu", "fc_logvar", "decoder")]
    if not (is_plain(layers[0], Sequential) and is_plain(layers[3], Sequential)):
        return None
    encoder, decoder = submodules(layers[0]).values(), submodules(layers[3]).values()
    layers = [*encoder, *layers[1:3], *decoder]
    if (len(encoder), len(decoder)) != (2, 4) or not all(map(is_plain, layers, _KINDS)):
        return None
    return [parameter(each, name) for each in layers if type(each) is Linear for name in _NAMES]


@replayed
def forward(
    x: Tensor, noise: Tensor | None, input_dim: int, parameters: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole of a plain model."""
    hidden, x = relu_and_input(flattened(x, input_dim), *parameters[:2])
    z, kl = sample(*_heads(hidden, *parameters[2:6]), noise, None)
    logits = linear(linear(z, *parameters[6:8], activation="relu"), *parameters[8:])
    recon, elbo = loss_and_elbo(logits, x, kl)
    return elbo, recon, kl
