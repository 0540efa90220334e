"""The benchmark's workloads. Each is an op or a module, beside the plain PyTorch model."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hybridops
from hybridops._activations import activate
from hybridops._tensors import in_layout, memory_format

_FP32, _BF16 = torch.float32, torch.bfloat16
Model = Callable[..., Tensor]


@dataclass(frozen=True)
class Instance:
    """Two models of the same inputs, with the same parameters."""

    ours: Model
    stock: Model
    inputs: tuple[Tensor, ...]
    parameters: tuple[Tensor, ...]

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return *self.inputs, *self.parameters


@dataclass(frozen=True)
class Workload:
    """`crossings` are the bytes that no kernel can avoid, forward and forward plus backward, in
    sizes of the input.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    builder: Callable[["Workload", str], Instance]
    activation: str | None = None
    residual: bool = False
    training: bool = True
    crossings: tuple[float, float] | None = (2, 5)

    def build(self, device: str) -> Instance:
        return self.builder(self, device)

    def random_input(self, device: str) -> Tensor:
        layout = memory_format(self.channels_last)
        return torch.empty(
            self.shape, dtype=self.dtype, device=device, memory_format=layout
        ).normal_()

    def shrunk(self) -> "Workload":
        """Small enough for Triton's interpreter."""
        sizes = {2: (48,), 3: (8, 20), 4: (min(self.shape[1], 64), 6, 6)}[len(self.shape)]
        return replace(self, shape=(2, *sizes))


def _norm(
    workload: Workload, device: str, op: Model, stock_op: Model, dtype: torch.dtype
) -> Instance:
    weight, bias = (
        torch.rand(workload.shape[1], device=device).add(0.5).to(dtype) for _ in range(2)
    )
    activation = workload.activation

    def ours(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return op(x, weight=weight, bias=bias, residual=residual, activation=activation)

    def stock(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = stock_op(x, weight=weight, bias=bias)
        return activate(y if residual is None else y + residual, activation)

    inputs = tuple(workload.random_input(device) for _ in range(1 + workload.residual))
    return Instance(ours, stock, inputs, (weight, bias))


def _running(channels: int, device: str) -> dict[str, Any]:
    mean = torch.zeros(channels, device=device)
    return {"running_mean": mean, "running_var": torch.ones_like(mean)}


def _batch_norm(workload: Workload, device: str) -> Instance:
    op, stock_op = (
        partial(each, **_running(workload.shape[1], device), training=workload.training)
        for each in (hybridops.batch_norm, F.batch_norm)
    )
    return _norm(workload, device, op, stock_op, _FP32)


def _group_norm(workload: Workload, device: str) -> Instance:
    op, stock_op = (partial(each, num_groups=32) for each in (hybridops.group_norm, F.group_norm))
    return _norm(workload, device, op, stock_op, workload.dtype)


def _stock_tail(x: Tensor, batch_norm: Model, group_norm: Model) -> Tensor:
    return group_norm(F.max_pool2d(batch_norm(x).tanh(), 2))


def _tail(workload: Workload, device: str) -> Instance:
    channels = workload.shape[1]
    weight, bias, gn_weight, gn_bias = (torch.rand(channels, device=device) + 0.5 for _ in range(4))
    first: dict[str, Any] = {"weight": weight, "bias": bias.sub_(1), "training": True}
    ours = partial(
        hybridops.batch_norm_pool_group_norm,
        **first | _running(channels, device),
        num_groups=8,
        gn_weight=gn_weight,
        gn_bias=gn_bias,
    )
    batch_norm = partial(F.batch_norm, **first | _running(channels, device))
    group_norm = partial(F.group_norm, num_groups=8, weight=gn_weight, bias=gn_bias)

    def stock(x: Tensor) -> Tensor:
        return _stock_tail(x, batch_norm, group_norm)

    parameters = weight, bias, gn_weight, gn_bias
    return Instance(ours, stock, (workload.random_input(device),), parameters)


def _conv_block(workload: Workload, device: str) -> Instance:
    channels = workload.shape[1]
    block = hybridops.nn.ConvTransposeNormPool2d(channels, 2 * channels, 5, 1, 1, num_groups=8)
    block.to(device)

    def stock(x: Tensor) -> Tensor:
        return _stock_tail(block.conv_transpose(x), block.batch_norm, block.group_norm)

    return Instance(block, stock, (workload.random_input(device),), tuple(block.parameters()))


def _depthwise(width: int, padding: str, workload: Workload, device: str) -> Instance:
    _, channels, length = workload.shape
    weight = torch.randn(channels, 1, width, device=device, dtype=workload.dtype) / width**0.5
    bias, activation = torch.randn_like(weight[:, 0, 0]), workload.activation

    def ours(x: Tensor) -> Tensor:
        return hybridops.depthwise_conv1d(x, weight, bias, padding=padding, activation=activation)

    def stock(x: Tensor) -> Tensor:
        if padding == "causal":
            y = F.conv1d(x, weight, bias, padding=width - 1, groups=channels)[..., :length]
        else:
            y = F.conv1d(x, weight, bias, padding=padding, groups=channels)
        return activate(y, activation)

    return Instance(ours, stock, (workload.random_input(device),), (weight, bias))


def _separable(workload: Workload, device: str) -> Instance:
    block = hybridops.nn.DepthwiseSeparableBlock1d(workload.shape[1], 4 * workload.shape[1], 9)
    block.to(device, workload.dtype)

    def stock(x: Tensor) -> Tensor:
        y: Tensor = block.project_back(F.gelu(block.depthwise(block.pointwise(x))))
        return x + y

    return Instance(block, stock, (workload.random_input(device),), tuple(block.parameters()))


def _fixed(shape: Sequence[int], workload: Workload, device: str, draw: Model) -> Tensor:
    """Data that needs no gradient, with the same values in every instance and dtype."""
    generator = torch.Generator(device).manual_seed(0)
    values = draw(shape, device=device, generator=generator).bfloat16()
    return in_layout(values.to(workload.dtype), workload.channels_last)


def _nll(workload: Workload, device: str) -> Instance:
    target = _fixed(workload.shape, workload, device, torch.rand)

    def stock(logits: Tensor) -> Tensor:
        terms = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return terms.flatten(1).sum(1, dtype=torch.float32)

    ours = partial(hybridops.bernoulli_nll, target=target)
    return Instance(ours, stock, (workload.random_input(device),), ())


def _vae(workload: Workload, device: str) -> Instance:
    batch, input_dim = workload.shape
    model = hybridops.nn.VAE(input_dim, 400, 20).to(device, workload.dtype)
    noise = _fixed((batch, 20), workload, device, torch.randn)

    def ours(x: Tensor) -> Tensor:
        elbo: Tensor = model(x, noise)[0]
        return elbo

    def stock(x: Tensor) -> Tensor:
        hidden = model.encoder(x)
        mu, logvar = model.fc_mu(hidden), model.fc_logvar(hidden)
        z = mu + torch.exp(0.5 * logvar) * noise
        logits = model.decoder[2](F.relu(model.decoder[0](z)))
        terms = F.binary_cross_entropy_with_logits(logits, x, reduction="none")
        kl = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp(), 1, dtype=torch.float32)
        return -(terms.sum(1, dtype=torch.float32) + kl)

    x = workload.random_input(device).uniform_()
    return Instance(ours, stock, (x,), tuple(model.parameters()))


def _resnet(name: str, channels: int, size: int, residual: bool = False) -> Workload:
    shape, crossings = (256, channels, size, size), (3, 7) if residual else (2, 5)
    return Workload(name, shape, _BF16, True, _batch_norm, "relu", residual, crossings=crossings)


def _diffusion(name: str, batch: int, channels: int, size: int) -> Workload:
    return Workload(name, (batch, channels, size, size), _BF16, "nhwc" in name, _group_norm, "silu")


WORKLOADS = (
    Workload("bn-large-train", (64, 64, 512, 512), _FP32, False, _batch_norm),
    Workload("bn-large-eval", (64, 64, 512, 512), _FP32, False, _batch_norm, training=False),
    Workload("bn-nchw-56", (64, 256, 56, 56), _FP32, False, _batch_norm, "relu"),
    _resnet("bn-nhwc-112", 64, 112),
    _resnet("bn-nhwc-56-res", 256, 56, residual=True),
    _resnet("bn-nhwc-28", 128, 28),
    _resnet("bn-nhwc-14-res", 1024, 14, residual=True),
    _resnet("bn-nhwc-7", 512, 7),
    _diffusion("gn-nchw-64", 16, 320, 64),
    _diffusion("gn-nhwc-64", 16, 320, 64),
    _diffusion("gn-nhwc-16", 16, 1280, 16),
    _diffusion("gn-nchw-512", 4, 128, 512),
    _diffusion("gn-nhwc-512", 4, 128, 512),
    Workload("tail", (512, 128, 34, 34), _FP32, False, _tail, crossings=(1.25, 3.5)),
    Workload("convt-block", (512, 64, 32, 32), _FP32, False, _conv_block, crossings=None),
    Workload("dw-9-gelu", (32, 1024, 2048), _FP32, False, partial(_depthwise, 9, "same"), "gelu"),
    Workload("dw-31", (64, 512, 1000), _BF16, False, partial(_depthwise, 31, "same")),
    Workload(
        "dw-4-causal", (8, 4096, 2048), _BF16, False, partial(_depthwise, 4, "causal"), "silu"
    ),
    Workload("separable-fp32", (32, 256, 2048), _FP32, False, _separable, crossings=None),
    Workload("separable-bf16", (32, 256, 2048), _BF16, False, _separable, crossings=None),
    Workload("nll", (4096, 12288), _BF16, False, _nll),
    Workload("vae-small", (128, 784), _FP32, False, _vae, crossings=None),
    Workload("vae-large", (16384, 784), _BF16, False, _vae, crossings=None),
)


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that match any of the names or shell patterns; all, if there are none."""
    names = [workload.name for workload in WORKLOADS]
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern.strip().lower())
        if not matches:
            raise ValueError(f"no workload matches {pattern!r}; they are {', '.join(names)}")
        chosen.update(matches)
    return [workload for workload in WORKLOADS if workload.name in chosen]
