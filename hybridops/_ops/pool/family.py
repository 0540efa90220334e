"""BatchNorm, an activation and max pooling; and perhaps GroupNorm after them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.family import Family
from hybridops._base.plan import Problem
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.norm.family import affine, batch_norm_arguments
from hybridops._ops.pool import patterns
from hybridops._ops.pool.functions import batch_norm_max_pool2d, batch_norm_pool_group_norm
from hybridops._ops.pool.problem import PoolProblem
from hybridops._ops.pool.reference import expected
from hybridops._ops.pool.schedule import as_norm


def _max_pool(
    make: Tensors,
    mode: str = "train",
    activation: str | None = None,
    kernel_size: int = 2,
    stride: int | None = None,
    padding: int = 0,
) -> tuple[partial[Tensor], Model]:
    norm = batch_norm_arguments(make, mode)
    window: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return (
        partial(batch_norm_max_pool2d, **norm, activation=activation, **window),
        lambda x: F.max_pool2d(activate(F.batch_norm(x, **norm), activation), **window),
    )


def _pool_group_norm(
    make: Tensors,
    groups: int,
    mode: str = "train",
    activation: str | None = "tanh",
    kernel_size: int = 2,
    stride: int | None = None,
    padding: int = 0,
) -> tuple[Model, Model]:
    ours, stock = _max_pool(make, mode, activation, kernel_size, stride, padding)
    weight, bias = affine(make, torch.float32).values()
    ending: dict[str, Any] = {"num_groups": groups, "gn_weight": weight, "gn_bias": bias}
    return (
        partial(batch_norm_pool_group_norm, **ours.keywords, **ending),
        lambda x: F.group_norm(stock(x), groups, weight.to(x.dtype), bias.to(x.dtype)),
    )


def _tail(name: str, shape: tuple[int, ...], **options: Any) -> Workload:
    return Workload.of(name, _pool_group_norm, shape, (1.25, 3.5), groups=8, **options)


def _backward(problem: PoolProblem) -> list[Problem]:
    """A GroupNorm after the pool has a problem of its own, and so a backward."""
    own = PoolProblem("backward", *problem[1:9])
    of_winners = as_norm(problem).backward()._replace(frozen=True)
    return [of_winners, own] if problem.activates else [own]


FAMILY = Family(
    "pool",
    PoolProblem,
    expected,
    backward=_backward,
    ops={"batch_norm_max_pool2d": _max_pool, "batch_norm_pool_group_norm": _pool_group_norm},
    workloads=(
        _tail("tail", (512, 128, 34, 34)),
        _tail("tail-odd", (64, 160, 57, 41), dtype=torch.bfloat16),
    ),
    samples=(
        "batch_norm_max_pool2d shape=2x4x7x8 activation=relu kernel_size=3 stride=2 mode=eval",
        "batch_norm_max_pool2d shape=3x4x4x6 activation=tanh padding=1",
        "batch_norm_pool_group_norm shape=2x8x4x6 groups=2",
        "batch_norm_pool_group_norm shape=2x4x6x4 groups=2 mode=eval",
    ),
    lowerings=patterns.LOWERINGS,
    patterns=patterns.PATTERNS,
    any_strides=patterns.KINDS,
)
