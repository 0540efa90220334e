"""A call of each public op on random tensors. A builder's keywords are the op's options."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hybridops
from hybridops._tensors import in_layout, per_sample
from hybridops.tune.workloads import Instance, Model

_COMMON = ["dtype", "layout", "parameters", "backward"]


class _Tensors:
    """Makes the tensors of one call, and remembers those that get a gradient."""

    def __init__(self, options: Mapping[str, Any], device: str) -> None:
        self.shape, self.device = options["shape"], device
        self.dtype = options.get("dtype", torch.float32)
        self._channels_last = options.get("layout") == "channels_last"
        self._parameter_dtype = options.get("parameters")
        self.parameters: list[Tensor] = []

    @property
    def channels(self) -> int:
        if len(self.shape) < 2:
            raise ValueError("shape needs a batch size and a number of channels")
        return int(self.shape[1])

    def data(self, *shape: int) -> Tensor:
        values = torch.randn(shape or self.shape, dtype=self.dtype, device=self.device)
        return in_layout(values, self._channels_last and values.dim() > 2)

    def leaf(self, *shape: int) -> Tensor:
        self.parameters.append(self.data(*shape))
        return self.parameters[-1]

    def parameter(self, *shape: int, usual: torch.dtype | None = None) -> Tensor:
        dtype = self._parameter_dtype or usual or self.dtype
        self.parameters.append(torch.rand(shape, dtype=dtype, device=self.device))
        return self.parameters[-1]

    def batch_norm(self, mode: str) -> dict[str, Any]:
        weight, bias = (self.parameter(self.channels, usual=torch.float32) for _ in range(2))
        running = {"running_mean": torch.zeros_like(bias), "running_var": torch.ones_like(bias)}
        return running | {"weight": weight, "bias": bias, "training": mode == "train"}


def _batch_norm(
    make: _Tensors, mode: str = "train", activation: str | None = None, residual: bool = False
) -> Model:
    ending: dict[str, Any] = {
        "activation": activation,
        "residual": make.leaf() if residual else None,
    }
    return partial(hybridops.batch_norm, **make.batch_norm(mode), **ending)


def _group_norm(
    make: _Tensors, groups: int, activation: str | None = None, residual: bool = False
) -> Model:
    weight, bias = (make.parameter(make.channels) for _ in range(2))
    added = make.leaf() if residual else None
    return lambda x: hybridops.group_norm(
        x, groups, weight, bias, residual=added, activation=activation
    )


def _max_pool(
    make: _Tensors,
    mode: str = "train",
    activation: str | None = None,
    kernel_size: int = 2,
    stride: int | None = None,
    padding: int = 0,
) -> partial[Tensor]:
    window: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    op = hybridops.batch_norm_max_pool2d
    return partial(op, **make.batch_norm(mode), activation=activation, **window)


def _pool_group_norm(
    make: _Tensors,
    groups: int,
    mode: str = "train",
    activation: str | None = "tanh",
    kernel_size: int = 2,
    stride: int | None = None,
    padding: int = 0,
) -> Model:
    first = _max_pool(make, mode, activation, kernel_size, stride, padding).keywords
    weight, bias = (make.parameter(make.channels, usual=torch.float32) for _ in range(2))
    op = hybridops.batch_norm_pool_group_norm
    return partial(op, **first, num_groups=groups, gn_weight=weight, gn_bias=bias)


def _depthwise(
    make: _Tensors,
    kernel_size: int,
    padding: str | int = "same",
    dilation: int = 1,
    bias: bool = True,
    input_bias: bool = False,
    activation: str | None = None,
) -> Model:
    after, before = (make.parameter(make.channels) if each else None for each in (bias, input_bias))
    return partial(
        hybridops.depthwise_conv1d,
        weight=make.parameter(make.channels, 1, kernel_size),
        bias=after,
        padding=padding,
        dilation=dilation,
        input_bias=before,
        activation=activation,
    )


def _pointwise(make: _Tensors, outputs: int, bias: bool = True, residual: bool = False) -> Model:
    return partial(
        hybridops.pointwise_conv1d,
        weight=make.parameter(outputs, make.channels, 1),
        bias=make.parameter(outputs) if bias else None,
        residual=make.leaf(make.shape[0], outputs, *make.shape[2:]) if residual else None,
    )


def _linear(
    make: _Tensors, outputs: int, bias: bool = True, activation: str | None = None
) -> Model:
    weight, added = (
        make.parameter(outputs, make.shape[-1]),
        make.parameter(outputs) if bias else None,
    )
    return partial(hybridops.linear, weight=weight, bias=added, activation=activation)


def _reparameterize(make: _Tensors, halves: bool = False) -> Model:
    if halves and make.channels % 2:
        raise ValueError(f"shape has {make.channels} channels, which make no two halves")
    logvar = None if halves else make.leaf()

    def call(x: Tensor) -> Tensor:
        z, kl = hybridops.reparameterize(*(x.chunk(2, 1) if logvar is None else (x, logvar)))
        return z + per_sample(kl, z)

    return call


def _bernoulli(make: _Tensors) -> Model:
    return partial(hybridops.bernoulli_nll, target=make.data().sigmoid_())


OPS: dict[str, Callable[..., Model]] = {
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "batch_norm_max_pool2d": _max_pool,
    "batch_norm_pool_group_norm": _pool_group_norm,
    "depthwise_conv1d": _depthwise,
    "pointwise_conv1d": _pointwise,
    "linear": _linear,
    "reparameterize": _reparameterize,
    "bernoulli_nll": _bernoulli,
}


def options_of(op: str) -> tuple[list[str], list[str]]:
    """The required ones, and the others."""
    _, *own = inspect.signature(OPS[op]).parameters.values()
    required = [each.name for each in own if each.default is each.empty]
    return ["shape", *required], _COMMON + [each.name for each in own if each.name not in required]


def build(op: str, options: Mapping[str, Any], device: str) -> Instance:
    make = _Tensors(options, device)
    model = OPS[op](make, **{k: v for k, v in options.items() if k not in ("shape", *_COMMON)})
    return Instance(model, model, (make.data(),), tuple(make.parameters))
