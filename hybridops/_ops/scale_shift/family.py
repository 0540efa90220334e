"""A scale, a shift, a residual and an activation: all that is elementwise between two layers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.norm.arithmetic import scaled_and_shifted
from hybridops._ops.scale_shift.function import scale_shift
from hybridops._ops.scale_shift.problem import ScaleShiftProblem
from hybridops._ops.scale_shift.reference import expected


def _scale_shift(
    make: Tensors,
    scale: str | None = None,
    shift: str | None = None,
    residual: bool = False,
    activation: str | None = None,
) -> tuple[Model, Model]:
    factors = make.factor(scale, mean=1), make.factor(shift)
    added = make.leaf() if residual else None

    def ours(x: Tensor) -> Tensor:
        return scale_shift(x, *factors, residual=added, activation=activation)

    return ours, lambda x: activate(scaled_and_shifted(x, *factors, added), activation)


_workload = partial(Workload.of, dtype=torch.bfloat16)
_LAST: Mapping[str, Any] = {"layout": "channels_last"}
_FROZEN: Mapping[str, Any] = {"scale": "channel", "shift": "channel", "activation": "relu"}

FAMILY = Family(
    "scale_shift",
    ScaleShiftProblem,
    expected,
    backward=lambda problem: [each for each in [problem.backward()] if each.gradients],
    ops={"scale_shift": _scale_shift},
    workloads=(
        _workload(
            "ss-bias-res",
            _scale_shift,
            (4, 128, 512, 512),
            (3, 4),
            shift="channel",
            residual=True,
            **_LAST,
        ),
        _workload(
            "ss-frozen", _scale_shift, (8, 256, 200, 304), (3, 7), residual=True, **_FROZEN, **_LAST
        ),
        _workload("ss-gate", _scale_shift, (256, 144, 56, 56), scale="plane", **_LAST),
        _workload("ss-bias-gelu", _scale_shift, (128, 3136, 384), shift="last", activation="gelu"),
    ),
    samples=(
        "scale_shift shape=3x8x4x6 scale=plane shift=channel residual=yes activation=relu",
        "scale_shift shape=2x5x8 scale=sample shift=last activation=mish",
    ),
)
