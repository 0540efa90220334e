"""Depthwise convolution over images, with a bias on either side and an activation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.depthwise2d import patterns
from hybridops._ops.depthwise2d.function import depthwise_conv2d
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.depthwise2d.reference import expected


def _depthwise(
    make: Tensors,
    kernel_size: int,
    stride: int = 1,
    padding: str | int = 0,
    dilation: int = 1,
    bias: bool = True,
    input_bias: bool = False,
    activation: str | None = None,
) -> tuple[Model, Model]:
    if not isinstance(input_bias, bool):
        raise ValueError("input_bias must be yes or no")
    channels = make.channels
    weight = make.parameter(channels, 1, kernel_size, kernel_size)
    after, before = (make.parameter(channels) if each else None for each in (bias, input_bias))
    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}

    def stock(x: Tensor) -> Tensor:
        y = x if before is None else x + before[:, None, None]
        return activate(F.conv2d(y, weight, after, **options, groups=channels), activation)

    ours = partial(depthwise_conv2d, weight=weight, bias=after, input_bias=before, **options)
    return partial(ours, activation=activation), stock


def _workload(
    name: str,
    shape: tuple[int, ...],
    side: int,
    crossings: tuple[float, float] = (2, 5),
    **given: Any,
) -> Workload:
    options = {"dtype": torch.bfloat16, "layout": "channels_last", "bias": side == 7} | given
    return Workload.of(
        name, _depthwise, shape, crossings, kernel_size=side, padding=side // 2, **options
    )


FAMILY = Family(
    "depthwise2d",
    Depthwise2dProblem,
    expected,
    backward=lambda problem: [problem._replace(direction="backward")],
    ops={"depthwise_conv2d": _depthwise},
    workloads=(
        _workload("dw2-3", (256, 144, 56, 56), 3),
        _workload("dw2-3-s2", (256, 96, 112, 112), 3, (1.25, 3.5), stride=2),
        _workload("dw2-5", (256, 672, 14, 14), 5),
        _workload("dw2-7", (128, 96, 56, 56), 7),
        _workload("dw2-7-small", (128, 384, 14, 14), 7),
        _workload("dw2-3-nchw", (256, 144, 56, 56), 3, layout="contiguous"),
    ),
    samples=["depthwise_conv2d shape=2x8x4x6 kernel_size=2 padding=1 input_bias=yes"],
    lowerings=patterns.LOWERINGS,
    patterns=patterns.PATTERNS,
    any_strides=(patterns.FORWARD, patterns.BACKWARD),
)
