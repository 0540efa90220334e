"""Depthwise convolution along one axis, with a bias on either side and an activation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.depthwise import patterns
from hybridops._ops.depthwise.op import depthwise_conv1d
from hybridops._ops.depthwise.problem import DepthwiseProblem
from hybridops._ops.depthwise.reference import expected


def _depthwise(
    make: Tensors,
    kernel_size: int,
    padding: str | int = "same",
    dilation: int = 1,
    bias: bool = True,
    input_bias: bool = False,
    activation: str | None = None,
) -> tuple[Model, Model]:
    if not isinstance(input_bias, bool):
        raise ValueError("input_bias must be yes or no")
    channels, causal = make.channels, padding == "causal"
    weight = make.parameter(channels, 1, kernel_size)
    after, before = (make.parameter(channels) if each else None for each in (bias, input_bias))

    def stock(x: Tensor) -> Tensor:
        zeros = dilation * (kernel_size - 1) if causal else padding
        y = x if before is None else x + before[:, None]
        y = F.conv1d(y, weight, after, 1, zeros, dilation, channels)
        return activate(y[..., : x.shape[-1]] if causal else y, activation)

    options: dict[str, Any] = {"padding": padding, "dilation": dilation, "activation": activation}
    return partial(depthwise_conv1d, weight=weight, bias=after, input_bias=before, **options), stock


_CAUSAL: dict[str, Any] = {"dtype": torch.bfloat16, "kernel_size": 4}
_CAUSAL |= {"padding": "causal", "activation": "silu"}


def _backward(problem: DepthwiseProblem) -> list[DepthwiseProblem]:
    return [problem._replace(direction="backward")]


FAMILY = Family(
    "depthwise",
    DepthwiseProblem,
    expected,
    backward=_backward,
    ops={"depthwise_conv1d": _depthwise},
    workloads=(
        Workload.of("dw-9-gelu", _depthwise, (32, 1024, 2048), kernel_size=9, activation="gelu"),
        Workload.of("dw-31", _depthwise, (64, 512, 1000), dtype=torch.bfloat16, kernel_size=31),
        Workload.of("dw-4-causal", _depthwise, (8, 4096, 2048), **_CAUSAL),
        Workload.of("dw-4-last", _depthwise, (8, 4096, 2048), layout="channels_last", **_CAUSAL),
    ),
    samples=[
        "depthwise_conv1d shape=2x8x20 kernel_size=3 padding=causal input_bias=yes activation=tanh"
    ],
    lowerings=patterns.LOWERINGS,
    patterns=patterns.PATTERNS,
    any_strides=(patterns.FORWARD, patterns.BACKWARD),
)
