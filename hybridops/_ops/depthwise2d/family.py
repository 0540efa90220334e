"""Depthwise convolution over images, with a bias on either side and an activation."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors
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


FAMILY = Family(
    "depthwise2d",
    Depthwise2dProblem,
    expected,
    backward=lambda problem: [problem._replace(direction="backward")],
    ops={"depthwise_conv2d": _depthwise},
    samples=["depthwise_conv2d shape=2x8x4x6 kernel_size=2 padding=1 input_bias=yes"],
)
