"""The cross-entropy of logits against class indices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.family import Family
from hybridops._base.tensors import widened
from hybridops._base.workload import Model, Option, Tensors, Workload
from hybridops._ops.entropy import patterns
from hybridops._ops.entropy.linear import linear_cross_entropy
from hybridops._ops.entropy.op import cross_entropy
from hybridops._ops.entropy.problem import EntropyProblem
from hybridops._ops.entropy.reference import expected


def _labels(make: Tensors, shape: Sequence[int], classes: int, weight: bool) -> dict[str, Any]:
    target = torch.arange(math.prod(shape), device=make.device).view(*shape) * 7919
    weights = torch.arange(classes, device=make.device) % 4 / 4 + 0.5 if weight else None
    return {"target": target % classes, "weight": weights}


def _stock(x: Tensor, weight: Tensor | None, softcap: int | None, **options: Any) -> Tensor:
    x = torch.tanh(widened(x) / softcap) * softcap if softcap else widened(x)
    return F.cross_entropy(x, weight=None if weight is None else weight.to(x), **options)


def _cross_entropy(
    make: Tensors, weight: bool = False, smoothed: bool = False, softcap: int | None = None
) -> tuple[Model, Model]:
    """It gives each row's loss."""
    options = _labels(make, (make.shape[0], *make.shape[2:]), make.channels, weight)
    options |= {"reduction": "none", "label_smoothing": 0.125 * smoothed, "softcap": softcap}
    return partial(cross_entropy, **options), partial(_stock, **options)


def _linear_cross_entropy(
    make: Tensors,
    outputs: int,
    bias: bool = False,
    weight: bool = False,
    smoothed: bool = False,
    softcap: int | None = None,
    averaged: bool = False,
) -> tuple[Model, Model]:
    if len(make.shape) != 2:
        raise ValueError("shape needs a number of rows and one of features")
    matrix, shift = (
        make.parameter(outputs, make.channels),
        make.parameter(outputs) if bias else None,
    )
    options = _labels(make, make.shape[:1], outputs, weight)
    options["softcap"] = softcap
    options |= {"reduction": "mean" if averaged else "none", "label_smoothing": 0.125 * smoothed}
    return (
        partial(linear_cross_entropy, linear_weight=matrix, linear_bias=shift, **options),
        lambda x: _stock(F.linear(x, matrix, shift), **options),
    )


_workload = partial(Workload.of, builder=_cross_entropy, crossings=(1, 3), dtype=torch.bfloat16)
_HEAD: dict[str, Any] = {"builder": _linear_cross_entropy, "crossings": None, "averaged": True}
FAMILY = Family(
    "entropy",
    EntropyProblem,
    expected,
    backward=lambda problem: [problem._replace(direction="backward")],
    ops={"cross_entropy": _cross_entropy, "linear_cross_entropy": _linear_cross_entropy},
    options={
        "smoothed": Option(bool, "whether the labels are smoothed"),
        "softcap": Option(int, "the bound of the logits"),
        "averaged": Option(bool, "whether it gives the mean of the losses"),
    },
    workloads=[
        _workload("ce", shape=(8192, 128256)),
        _workload("ce-odd", shape=(16384, 50257)),
        _workload("linear-ce", shape=(8192, 2048), outputs=128256, **_HEAD),
    ],
    samples=[
        "cross_entropy shape=5x37",
        "cross_entropy shape=3x70 weight=yes smoothed=yes softcap=2",
        "linear_cross_entropy shape=5x8 outputs=37 bias=yes",
    ],
    lowerings=patterns.LOWERINGS,
    patterns=patterns.PATTERNS,
    any_strides=patterns.FUNCTIONS,
)
