"""Matrix products on cuBLASLt, with their epilogues."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors
from hybridops._ops.gemm import adapters, one_row, patterns
from hybridops._ops.gemm.op import linear, pointwise_conv1d
from hybridops._ops.gemm.problem import GemmProblem
from hybridops._ops.gemm.reference import TOLERANCE, expected


def _pointwise(
    make: Tensors, outputs: int, bias: bool = True, residual: bool = False
) -> tuple[Model, Model]:
    weight = make.parameter(outputs, make.channels, 1)
    shift = make.parameter(outputs) if bias else None
    added = make.leaf(make.shape[0], outputs, *make.shape[2:]) if residual else None

    def stock(x: Tensor) -> Tensor:
        y = F.conv1d(x, weight, shift)
        return y if added is None else y + added

    return partial(pointwise_conv1d, weight=weight, bias=shift, residual=added), stock


def _linear(
    make: Tensors, outputs: int, bias: bool = True, activation: str | None = None
) -> tuple[Model, Model]:
    weight = make.parameter(outputs, make.shape[-1])
    shift = make.parameter(outputs) if bias else None
    return (
        partial(linear, weight=weight, bias=shift, activation=activation),
        lambda x: activate(F.linear(x, weight, shift), activation),
    )


FAMILY = Family(
    "gemm",
    GemmProblem,
    expected,
    TOLERANCE,
    ops={"pointwise_conv1d": _pointwise, "linear": _linear},
    samples=(
        "pointwise_conv1d shape=2x8x16 outputs=6 residual=yes",
        "linear shape=6x16 outputs=8 activation=relu",
        "linear shape=2x4x8 outputs=6 activation=silu",
    ),
    is_library=True,
    patterns=(*one_row.PATTERNS, *adapters.PATTERNS, *patterns.PATTERNS),
)
