"""BatchNorm and GroupNorm, each with a residual and an activation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.norm.batch_norm import batch_norm
from hybridops._ops.norm.group_norm import group_norm
from hybridops._ops.norm.problem import NormProblem
from hybridops._ops.norm.reference import expected


def affine(make: Tensors, usual: torch.dtype | None = None) -> dict[str, Any]:
    weight, bias = (make.parameter(make.channels, usual=usual, mean=mean) for mean in (1, 0))
    return {"weight": weight, "bias": bias}


def batch_norm_arguments(make: Tensors, mode: str) -> dict[str, Any]:
    parameters = affine(make, torch.float32)
    return parameters | make.running(parameters["bias"]) | {"training": mode == "train"}


def _ending(
    ours: Model, stock: Model, residual: Tensor | None, activation: str | None
) -> tuple[Model, Model]:
    def composed(x: Tensor) -> Tensor:
        return activate(stock(x) if residual is None else stock(x) + residual, activation)

    return partial(ours, residual=residual, activation=activation), composed


def _batch_norm(
    make: Tensors, mode: str = "train", activation: str | None = None, residual: bool = False
) -> tuple[Model, Model]:
    given = batch_norm_arguments(make, mode)
    ours, stock = partial(batch_norm, **given), partial(F.batch_norm, **given)
    return _ending(ours, stock, make.leaf() if residual else None, activation)


def _group_norm(
    make: Tensors, groups: int, activation: str | None = None, residual: bool = False
) -> tuple[Model, Model]:
    given: dict[str, Any] = affine(make) | {"num_groups": groups}
    ours, stock = partial(group_norm, **given), partial(F.group_norm, **given)
    return _ending(ours, stock, make.leaf() if residual else None, activation)


def _resnet(name: str, channels: int, size: int, residual: bool = False) -> Workload:
    options = {"dtype": torch.bfloat16, "layout": "channels_last", "activation": "relu"}
    shape, crossings = (256, channels, size, size), (3, 7) if residual else (2, 5)
    return Workload.of(name, _batch_norm, shape, crossings, residual=residual, **options)


def _diffusion(name: str, batch: int, channels: int, size: int) -> Workload:
    layout = "channels_last" if "nhwc" in name else "contiguous"
    options: dict[str, Any] = {"dtype": torch.bfloat16, "groups": 32, "activation": "silu"}
    return Workload.of(name, _group_norm, (batch, channels, size, size), layout=layout, **options)


def _backward(problem: NormProblem) -> list[NormProblem]:
    """One that only adds a bias belongs to a matrix product, whose backward is another."""
    return [] if problem.frozen and problem.running is None else [problem.backward()]


FAMILY = Family(
    "norm",
    NormProblem,
    expected,
    backward=_backward,
    ops={"batch_norm": _batch_norm, "group_norm": _group_norm},
    workloads=(
        Workload.of("bn-large-train", _batch_norm, (64, 64, 512, 512)),
        Workload.of("bn-large-eval", _batch_norm, (64, 64, 512, 512), mode="eval"),
        Workload.of("bn-nchw-56", _batch_norm, (64, 256, 56, 56), activation="relu"),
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
    ),
    samples=(
        "batch_norm shape=3x8x4x6 activation=relu residual=yes",
        "batch_norm shape=5x4x7 activation=hardswish mode=eval",
        "group_norm shape=2x12x5x4 groups=3 activation=silu residual=yes",
    ),
)
