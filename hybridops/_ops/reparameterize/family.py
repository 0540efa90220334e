"""A Gaussian's sample, and its divergence from the prior."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridops._base.family import Family
from hybridops._base.workload import Model, Option, Tensors
from hybridops._ops.reparameterize.op import reparameterize
from hybridops._ops.reparameterize.problem import ReparameterizeProblem
from hybridops._ops.reparameterize.reference import compose, expected


def _reparameterize(make: Tensors, halves: bool = False) -> tuple[Model, Model]:
    if halves and make.channels % 2:
        raise ValueError(f"shape has {make.channels} channels, which make no two halves")
    logvar = None if halves else make.leaf()
    noise = make.fixed(*(make.x.chunk(2, 1)[0] if halves else make.x).shape)

    def arguments(x: Tensor) -> Sequence[Tensor]:
        return *(torch.chunk(x, 2, 1) if logvar is None else (x, logvar)), noise

    return lambda x: reparameterize(*arguments(x)), lambda x: compose(*arguments(x))


def _backward(problem: ReparameterizeProblem) -> list[ReparameterizeProblem]:
    """Training uses both results, and wants no gradient of the noise."""
    return [problem._replace(direction="backward", gradients=(True, True, False))]


FAMILY = Family(
    "reparameterize",
    ReparameterizeProblem,
    expected,
    backward=_backward,
    ops={"reparameterize": _reparameterize},
    options={"halves": Option(bool, "yes if mu and logvar are the halves of one tensor")},
    samples=("reparameterize shape=3x4x6", "reparameterize shape=9x40 halves=yes"),
)
