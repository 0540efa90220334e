"""A ResampleProblem by PyTorch's ops, in float32. It checks the kernels, and stands in for them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.graphs import aten
from hybridops._base.tensors import in_layout
from hybridops._ops.resample.problem import ResampleProblem

_LINEAR = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"


def name_in_aten(kind: str, is_max: bool, variant: bool, rank: int) -> str:
    """ATen has no pools of rank 1."""
    if kind == "window":
        return f"max_pool{rank}d_with_indices" if is_max else f"avg_pool{rank}d"
    if kind == "adaptive":
        return f"adaptive_max_pool{rank}d" if is_max else f"_adaptive_avg_pool{rank}d"
    if kind == "nearest":
        return f"_upsample_nearest_exact{rank}d" if variant else f"upsample_nearest{rank}d"
    if kind == "pad":
        return f"reflection_pad{rank}d" if variant else f"replication_pad{rank}d"
    return _LINEAR[rank - 1]


def _options(problem: ResampleProblem) -> tuple[Any, ...]:
    """What both of ATen's directions take, after their tensors and any sizes."""
    rule = problem.rule
    if not rule.window:
        return *[rule.variant] * (rule.kind == "linear"), *rule.factors
    *window, dilation = zip(*rule.window, strict=True)
    if rule.kind == "pad":
        ends = [*zip(window[2], problem.inputs, problem.outputs, strict=True)][::-1]
        return ([n for pad, inputs, outputs in ends for n in (pad, outputs - inputs - pad)],)
    axes = zip(problem.inputs, rule.window, strict=True)
    whole = tuple((n + 2 * pad - gap * (k - 1) - 1) // by + 1 for n, (k, by, pad, gap) in axes)
    ceils = whole != problem.outputs
    return (
        (*window, dilation, ceils) if rule.is_max else (*window, ceils, rule.variant, rule.divisor)
    )


def _forward(problem: ResampleProblem, x: Tensor) -> tuple[Tensor, Tensor | None]:
    rule, name = problem.rule, name_in_aten(*problem.rule[:3], x.dim() - 2)
    found = getattr(aten, name)(x, *[problem.outputs] * (not rule.window), *_options(problem))
    return found if rule.is_max else (found, None)


def _backward(problem: ResampleProblem, gradient: Tensor, winners: Tensor | None) -> Tensor:
    shape, name = problem[2:4] + problem.inputs, name_in_aten(*problem.rule[:3], gradient.dim() - 2)
    given = [problem.outputs, shape] if problem.rule.factors else [gradient.new_empty(shape)]
    indices = [] if winners is None else [winners.long().contiguous()]
    found: Tensor = getattr(aten, f"{name}_backward")(
        gradient, *given, *_options(problem), *indices
    )
    return found


def _source(problem: ResampleProblem, memory: Tensor) -> Tensor:
    return memory.as_strided(problem[2:4] + problem.planes[0], problem.strides).float().contiguous()


def run(problem: ResampleProblem, tensors: Sequence[Any], _: Sequence[float]) -> None:
    source, result, winners = _source(problem, tensors[0]), *tensors[1:]
    if problem.direction == "backward":
        result.copy_(_backward(problem, source, winners))
        return
    y, indices = _forward(problem, source)
    result.copy_(y)
    if winners is not None:
        winners.copy_(indices)


def _flat(x: Any, channels_last: bool | None) -> Tensor:
    return in_layout(x, bool(channels_last)).as_strided([x.numel()], [1])


def expected(problem: ResampleProblem, given: Mapping[str, Tensor]) -> dict[str, Any]:
    source, winners = _source(problem, given["source"]), None
    if problem.direction == "forward":
        result, winners = _forward(problem, source)
    else:
        if problem.rule.is_max:  # each winner must lie in its window
            shape = problem[2:4] + problem.inputs
            winners = _forward(problem, torch.arange(math.prod(shape)).view(shape).sin())[1]
            given["winners"].copy_(_flat(winners, problem.saves_last))
        result = _backward(problem, source, winners)
    return {
        "result": _flat(result, problem.channels_last),
        "winners": None if winners is None else _flat(winners, problem.saves_last),
    }
