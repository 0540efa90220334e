"""Nearest upsampling by whole factors."""

from functools import partial

import torch
import torch.nn.functional as F

from hybridops._base.family import Family
from hybridops._base.workload import Model, Option, Tensors, Workload
from hybridops._ops.upsample.op import upsample, upsample_nearest
from hybridops._ops.upsample.patterns import LOWERINGS, PATTERNS
from hybridops._ops.upsample.problem import UpsampleProblem
from hybridops._ops.upsample.reference import expected


def _upsample(make: Tensors, factor: int = 2) -> tuple[Model, Model]:
    return partial(upsample_nearest, scale_factor=factor), partial(
        F.interpolate, scale_factor=factor
    )


FAMILY = Family(
    "upsample",
    UpsampleProblem,
    expected,
    backward=lambda problem: [problem._replace(direction="backward")],
    ops={"upsample_nearest": _upsample},
    options={"factor": Option(int, "of the upsampling")},
    workloads=(
        Workload.of(
            "up-2",
            _upsample,
            (4, 256, 256, 256),
            (5, 10),
            dtype=torch.bfloat16,
            layout="channels_last",
        ),
    ),
    samples=("upsample_nearest shape=2x8x3x4 factor=3",),
    lowerings=LOWERINGS,
    patterns=PATTERNS,
    any_strides=(upsample.forward.function, upsample.backward.function),
)
