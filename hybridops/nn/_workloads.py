"""The benchmark's workloads for the blocks and the VAE."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.workload import Model, Tensors, Workload
from hybridops.nn import VAE, ConvTransposeNormPool2d, DepthwiseSeparableBlock1d


def _adopt(make: Tensors, module: torch.nn.Module) -> None:
    module.to(make.device, make.dtype)
    make.leaves += module.parameters()
    make.state += module.buffers()


def _conv_block(make: Tensors) -> tuple[Model, Model]:
    block = ConvTransposeNormPool2d(make.channels, 2 * make.channels, 5, 1, 1, num_groups=8)
    _adopt(make, block)

    def stock(x: Tensor) -> Tensor:
        pooled = F.max_pool2d(block.batch_norm(block.conv_transpose(x)).tanh(), 2)
        y: Tensor = block.group_norm(pooled)
        return y

    return block, stock


def _separable(make: Tensors) -> tuple[Model, Model]:
    _adopt(make, block := DepthwiseSeparableBlock1d(make.channels, 4 * make.channels, 9))
    return block, lambda x: x + block.project_back(F.gelu(block.depthwise(block.pointwise(x))))


def _vae(make: Tensors, hidden_dim: int = 400) -> tuple[Model, Model]:
    _adopt(make, model := VAE(make.channels, hidden_dim, 20))
    noise = make.fixed(make.shape[0], 20)
    make.x.uniform_()

    def stock(x: Tensor) -> Tensor:
        hidden, wide = model.encoder(x), torch.promote_types(x.dtype, torch.float32)
        mu, logvar = model.fc_mu(hidden), model.fc_logvar(hidden)
        z = mu + torch.exp(0.5 * logvar) * noise
        logits = model.decoder[2](F.relu(model.decoder[0](z)))
        terms = F.binary_cross_entropy_with_logits(logits, x, reduction="none")
        kl = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp(), 1, dtype=wide)
        return -(terms.sum(1, dtype=wide) + kl)

    return lambda x: model(x, noise)[0], stock


WORKLOADS = (
    Workload.of("convt-block", _conv_block, (512, 64, 32, 32), None),
    Workload.of("separable-fp32", _separable, (32, 256, 2048), None),
    Workload.of("separable-bf16", _separable, (32, 256, 2048), None, dtype=torch.bfloat16),
    Workload.of("vae-small", _vae, (128, 784), None),
    Workload.of("vae-large", _vae, (16384, 784), None, dtype=torch.bfloat16),
)
