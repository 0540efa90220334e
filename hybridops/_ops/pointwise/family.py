"""Printed expressions: those of `glu` and `gated`, and whatever is elementwise in a graph."""

from functools import partial

import torch
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.pointwise import reference
from hybridops._ops.pointwise.gated import gated, glu
from hybridops._ops.pointwise.problem import PointwiseProblem


def _glu(make: Tensors, dim: int = -1, activation: str | None = "sigmoid") -> tuple[Model, Model]:
    def stock(x: Tensor) -> Tensor:
        value, gate = x.split(half, dim)
        return torch.mul(value, activate(gate, activation))

    half = make.length_along(dim) // 2
    return partial(glu, dim=dim, activation=activation), stock


def _gated(make: Tensors, activation: str | None = "silu") -> tuple[Model, Model]:
    gate = make.leaf()
    return partial(
        gated, gate=gate, activation=activation
    ), lambda x: x * activate(gate, activation)


FAMILY = Family(
    "pointwise",
    PointwiseProblem,
    reference.expected,
    # The user's arithmetic may cancel, or may turn a last bit into a whole step.
    outliers=1e-3,
    stand_in=reference.run,
    ops={"glu": _glu, "gated": _gated},
    workloads=(
        Workload.of(
            "glu-gelu", _glu, (16, 4096, 2560), (1.5, 4), dtype=torch.bfloat16, activation="gelu"
        ),
    ),
    samples=("glu shape=3x8x6 dim=1 activation=gelu", "gated shape=3x4x8"),
)
