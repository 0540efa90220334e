"""BatchNorm, GroupNorm and InstanceNorm, each with a residual and an activation."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Option, Tensors, Workload
from hybridops._ops.norm import lowerings, patterns
from hybridops._ops.norm.arithmetic import scaled_and_shifted
from hybridops._ops.norm.batch_norm import batch_norm
from hybridops._ops.norm.group_norm import group_norm
from hybridops._ops.norm.instance_norm import instance_norm
from hybridops._ops.norm.problem import NormProblem
from hybridops._ops.norm.reference import expected


def affine(make: Tensors, usual: torch.dtype | None = None) -> dict[str, Any]:
    weight, bias = (make.parameter(make.channels, usual=usual, mean=mean) for mean in (1, 0))
    return {"weight": weight, "bias": bias}


def batch_norm_arguments(make: Tensors, mode: str) -> dict[str, Any]:
    parameters = affine(make, torch.float32)
    return parameters | make.running(parameters["bias"]) | {"training": mode == "train"}


def _around(
    ours: Model, stock: Model, make: Tensors, residual: bool, activation: str | None, **kinds: Any
) -> tuple[Model, Model]:
    """Both norms, with all that comes before and after. `kinds` are those of the factors."""
    kinds = {name: "channel" if kind is True else kind for name, kind in kinds.items() if kind}
    given = {name: make.factor(kind, name == "scale") for name, kind in kinds.items()}
    added = make.leaf() if residual else None

    def composed(x: Tensor) -> Tensor:
        y = stock(scaled_and_shifted(x, None, given.get("input_bias")))
        y = scaled_and_shifted(y, given.get("scale"), given.get("shift"), added)
        return activate(y, activation)

    return partial(ours, residual=added, activation=activation, **given), composed


def _batch_norm(
    make: Tensors,
    mode: str = "train",
    activation: str | None = None,
    residual: bool = False,
    input_bias: str | bool = False,
    scale: str | None = None,
    shift: str | None = None,
) -> tuple[Model, Model]:
    given = batch_norm_arguments(make, mode)
    norms = partial(batch_norm, **given), partial(F.batch_norm, **given)
    return _around(
        *norms, make, residual, activation, input_bias=input_bias, scale=scale, shift=shift
    )


def _group_norm(
    make: Tensors,
    groups: int,
    activation: str | None = None,
    residual: bool = False,
    input_bias: str | bool = False,
    scale: str | None = None,
    shift: str | None = None,
) -> tuple[Model, Model]:
    given: dict[str, Any] = affine(make) | {"num_groups": groups}
    norms = partial(group_norm, **given), partial(F.group_norm, **given)
    return _around(
        *norms, make, residual, activation, input_bias=input_bias, scale=scale, shift=shift
    )


def _instance_norm(
    make: Tensors,
    activation: str | None = None,
    residual: bool = False,
    input_bias: str | bool = False,
    tracked: bool = False,
) -> tuple[Model, Model]:
    given = affine(make)
    given |= make.running(given["bias"]) if tracked else {}
    norms = partial(instance_norm, **given), partial(F.instance_norm, **given)
    return _around(*norms, make, residual, activation, input_bias=input_bias)


def _resnet(name: str, channels: int, size: int, residual: bool = False) -> Workload:
    options = {"dtype": torch.bfloat16, "layout": "channels_last", "activation": "relu"}
    shape, crossings = (256, channels, size, size), (3, 7) if residual else (2, 5)
    return Workload.of(name, _batch_norm, shape, crossings, residual=residual, **options)


def _diffusion(name: str, batch: int, channels: int, size: int) -> Workload:
    layout = "channels_last" if "nhwc" in name else "contiguous"
    options: dict[str, Any] = {"dtype": torch.bfloat16, "groups": 32, "activation": "silu"}
    return Workload.of(name, _group_norm, (batch, channels, size, size), layout=layout, **options)


_PLANES = dict.fromkeys(["input_bias", "scale", "shift"], "plane")
_VOLUME: dict[str, Any] = {"dtype": torch.bfloat16, "layout": "channels_last"}

FAMILY = Family(
    "norm",
    NormProblem,
    expected,
    backward=lambda problem: [problem.backward()],
    ops={"batch_norm": _batch_norm, "group_norm": _group_norm, "instance_norm": _instance_norm},
    options={"tracked": Option(bool, "whether it keeps running statistics")},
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
        _diffusion("gn-nhwc-mixed", 4, 128, 512).changed(gradient="contiguous"),
        replace(_diffusion("gn-nhwc", 2, 320, 128), name="gn-few").changed(dtype=torch.float16),
        replace(_diffusion("gn-nhwc", 64, 128, 64), name="gn-modulated").changed(**_PLANES),
        Workload.of(
            "in-3d", _instance_norm, (2, 32, 128, 128, 128), activation="leaky_relu", **_VOLUME
        ),
    ),
    samples=(
        "batch_norm shape=3x8x4x6 activation=relu residual=yes",
        "batch_norm shape=5x4x7 activation=hardswish mode=eval",
        "group_norm shape=2x12x5x4 groups=3 activation=silu residual=yes",
        "group_norm shape=2x8x2x4 groups=2 input_bias=yes scale=plane shift=plane",
        "instance_norm shape=2x8x3x2x4 activation=leaky_relu(0.2) tracked=yes",
    ),
    lowerings=lowerings.LOWERINGS,
    patterns=patterns.PATTERNS,
    any_strides=(patterns.FORWARD, patterns.BACKWARD),
    read_slices=(patterns.FORWARD, patterns.BACKWARD),
)
