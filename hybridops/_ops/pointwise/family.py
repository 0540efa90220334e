"""Printed expressions: those of `glu`, `gated` and `rope`, and what is elementwise in a graph."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.tensors import widened
from hybridops._base.workload import Model, Option, Tensors, Workload
from hybridops._ops.pointwise import reference
from hybridops._ops.pointwise.gated import gated, glu
from hybridops._ops.pointwise.problem import PointwiseProblem
from hybridops._ops.pointwise.rotary import rope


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


def _rope(
    make: Tensors,
    key_heads: int | None = None,
    rotated: int | None = None,
    interleaved: bool = False,
    transposed: bool = False,
    weight: bool = False,
) -> tuple[Model, Model]:
    """The shape is (batch, length, heads, width). Beside weights, the angles are float32."""
    if len(make.shape) != 4:
        raise ValueError("shape needs a batch size, a length, a number of heads and their width")
    batch, length, heads, width = make.shape
    key, part = make.leaf(batch, length, key_heads or heads, width), rotated or width
    weights: Any = [make.parameter(width, mean=1) if weight else None for _ in "qk"]
    angles = torch.arange(length * part, device=make.device).view(length, 1, part) % 16 / 8 - 1
    cos, sin = (
        each.to(torch.float32 if weight else make.dtype) for each in (angles, angles.flip(2))
    )

    def viewed(x: Tensor) -> Tensor:
        return x.transpose(-3, -2) if transposed else x

    def ours(x: Tensor) -> Any:
        options = {"q_weight": weights[0], "k_weight": weights[1], "interleaved": interleaved}
        return rope(*map(viewed, (x, key, cos, sin)), **options, eps=1e-6)

    def stock(x: Tensor, gains: Tensor | None) -> Tensor:
        y = x if gains is None else F.rms_norm(widened(x), (width,), widened(gains), 1e-6)
        own, dim = y[..., :part], -1 if interleaved else -2
        a, b = own.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
        own = own * viewed(cos) + torch.stack((-b, a), dim).flatten(-2) * viewed(sin)
        return (own if part == width else torch.cat((own, y[..., part:]), -1)).to(x.dtype)

    return ours, lambda x: (stock(viewed(x), weights[0]), stock(viewed(key), weights[1]))


_workload = partial(Workload.of, dtype=torch.bfloat16)
FAMILY = Family(
    "pointwise",
    PointwiseProblem,
    reference.expected,
    # The user's arithmetic may cancel, or may turn a last bit into a whole step.
    outliers=1e-3,
    fallback=reference.run,
    ops={"glu": _glu, "gated": _gated, "rope": _rope},
    options={
        "key_heads": Option(int, "the number of heads of k"),
        "rotated": Option(int, "how much of a head the angles cover"),
        "interleaved": Option(bool, "whether neighbours make a pair"),
        "transposed": Option(bool, "whether the op gets views in which the heads come first"),
    },
    workloads=(
        _workload("glu-gelu", _glu, (16, 4096, 2560), (1.5, 4), activation="gelu"),
        _workload("rope", _rope, (4, 4096, 32, 128), (2.5, 5), key_heads=8, transposed=True),
        _workload("rope-norm", _rope, (2, 4608, 24, 128), (4, 10), interleaved=True, weight=True),
    ),
    samples=(
        "glu shape=3x8x6 dim=1 activation=gelu",
        "gated shape=3x4x8",
        "rope shape=2x5x4x16 key_heads=2",
        "rope shape=2x3x2x8 interleaved=yes weight=yes",
        "rope shape=2x3x2x12 rotated=4 weight=yes",
    ),
)
