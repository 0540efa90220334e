"""The cross-entropy of logits against class indices."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.family import Family
from hybridops._base.tensors import widened
from hybridops._base.workload import Model, Option, Tensors, Workload
from hybridops._ops.entropy import patterns
from hybridops._ops.entropy.op import cross_entropy
from hybridops._ops.entropy.problem import EntropyProblem
from hybridops._ops.entropy.reference import expected


def _cross_entropy(
    make: Tensors, weight: bool = False, smoothed: bool = False, softcap: int | None = None
) -> tuple[Model, Model]:
    """It gives each row's loss."""
    classes, shape = make.channels, (make.shape[0], *make.shape[2:])
    target = torch.arange(torch.Size(shape).numel(), device=make.device).view(shape) * 7919
    weights = torch.arange(classes, device=make.device) % 4 / 4 + 0.5 if weight else None
    options: dict[str, Any] = {"target": target % classes, "reduction": "none"}
    options["label_smoothing"] = 0.125 * smoothed

    def stock(x: Tensor) -> Tensor:
        x = torch.tanh(widened(x) / softcap) * softcap if softcap else widened(x)
        return F.cross_entropy(x, weight=None if weights is None else weights.to(x), **options)

    return partial(cross_entropy, weight=weights, softcap=softcap, **options), stock


_workload = partial(Workload.of, builder=_cross_entropy, crossings=(1, 3), dtype=torch.bfloat16)
FAMILY = Family(
    "entropy",
    EntropyProblem,
    expected,
    backward=lambda problem: [problem._replace(direction="backward")],
    ops={"cross_entropy": _cross_entropy},
    options={
        "smoothed": Option(bool, "whether the labels are smoothed"),
        "softcap": Option(int, "the bound of the logits"),
    },
    workloads=[_workload("ce", shape=(8192, 128256)), _workload("ce-odd", shape=(16384, 50257))],
    samples=[
        "cross_entropy shape=5x37",
        "cross_entropy shape=3x70 weight=yes smoothed=yes softcap=2",
    ],
    lowerings=patterns.LOWERINGS,
    patterns=patterns.PATTERNS,
    any_strides=patterns.FUNCTIONS,
)
