"""LayerNorm and RMSNorm, with an add before them and a scale, a shift and an activation after."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.workload import Builder, Model, Tensors, Workload
from hybridops._ops.layer_norm.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from hybridops._ops.layer_norm.problem import LayerNormProblem
from hybridops._ops.layer_norm.reference import expected
from hybridops._ops.norm.arithmetic import scaled_and_shifted


def _builder(op: Callable[..., Any], stock_norm: Callable[..., Tensor], adds: bool) -> Builder:
    def build(
        make: Tensors,
        dim: int = -1,
        weight: bool = True,
        bias: bool = True,
        scale: str | None = None,
        shift: str | None = None,
        activation: str | None = None,
    ) -> tuple[Model, Model]:
        length = make.length_along(dim)
        added = [make.leaf()] if adds else []
        given = {"weight": make.parameter(length, mean=1) if weight else None}
        if stock_norm is F.layer_norm:
            given["bias"] = make.parameter(length) if weight and bias else None
        factors = {"scale": make.factor(scale, mean=1), "shift": make.factor(shift)}

        def ours(x: Tensor) -> Any:
            return op(
                x, *added, length, **given, eps=1e-5, dim=dim, **factors, activation=activation
            )

        def stock(x: Tensor) -> Any:
            total = x + added[0] if adds else x
            y = stock_norm(total.movedim(dim, -1), (length,), **given, eps=1e-5).movedim(-1, dim)
            y = activate(scaled_and_shifted(y, *factors.values()), activation)
            y = y.contiguous() if x.is_contiguous() else y
            return (y, total) if adds else y

        return ours, stock

    return build


_layer, _add_layer = (
    _builder(layer_norm, F.layer_norm, False),
    _builder(add_layer_norm, F.layer_norm, True),
)
_rms, _add_rms = _builder(rms_norm, F.rms_norm, False), _builder(add_rms_norm, F.rms_norm, True)
_workload = partial(Workload.of, dtype=torch.bfloat16)

FAMILY = Family(
    "layer_norm",
    LayerNormProblem,
    expected,
    backward=lambda problem: [problem.backward()],
    ops={
        "layer_norm": _layer,
        "rms_norm": _rms,
        "add_layer_norm": _add_layer,
        "add_rms_norm": _add_rms,
    },
    workloads=(
        _workload("ln-96", _layer, (128, 56, 56, 96)),
        _workload("ln-1024", _layer, (64, 1024, 1024)),
        _workload("ln-nchw", _layer, (64, 192, 56, 56), dim=1),
        _workload("ln-add-320", _add_layer, (32, 4096, 320), (4, 8)),
        _workload("ln-modulated", _layer, (4, 4096, 3072), weight=False, scale="row", shift="row"),
        _workload("rms-4096", _rms, (16384, 4096)),
        _workload("rms-add-4096", _add_rms, (16384, 4096), (4, 8)),
        _workload("rms-video", _rms, (1, 96, 4, 480, 832), dim=1, activation="silu"),
    ),
    samples=(
        "layer_norm shape=3x5x8 scale=row shift=row activation=silu",
        "rms_norm shape=2x6x2x4 dim=1",
        "add_layer_norm shape=2x6x8 dim=1",
        "add_rms_norm shape=5x12",
    ),
)
