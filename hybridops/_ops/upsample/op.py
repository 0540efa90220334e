"""`upsample_nearest`: its checks, its composition, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from hybridops._base.tensors import (
    check_input,
    dense,
    empty_in_layout,
    in_layout,
    is_dense,
    size_as_number,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import strides
from hybridops._ops.layout.op import arranged
from hybridops._ops.upsample.problem import UpsampleProblem
from hybridops._runtime.replaying.replay import replayed

# Of the product of the factors. The kernels count the copies of a value in 32 bits.
MAX_COPIES = 1 << 30


def _problem(
    direction: Literal["forward", "backward"], x: Tensor, factors: Sequence[int]
) -> UpsampleProblem:
    """x is the small tensor."""
    height, width = (1, *x.shape[2:])[-2:]
    inner = 1 if x.is_contiguous() else x.shape[1]
    planes = x.numel() // (height * width * inner)
    return UpsampleProblem(direction, planes, height, width, inner, (1, 1, *factors)[-3:], x.dtype)


def _grown(x: Tensor, factors: Sequence[int]) -> list[int]:
    return [*x.shape[:2], *[n * k for n, k in zip(x.shape[2:], factors, strict=True)]]


def _forward(x: Tensor, factors: Sequence[int], setting: str) -> Results:
    x = dense(x)
    y = empty_in_layout(x, _grown(x, factors), not x.is_contiguous())
    dispatcher.run(_problem("forward", x, factors), setting, (x, y))
    return (y,)


def _backward(grad_y: Tensor, factors: Sequence[int], channels_last: bool, setting: str) -> Results:
    sizes = (n // k for n, k in zip(grad_y.shape[2:], factors, strict=True))
    # Of the two tensors, the small one is the cheaper to bring into another layout.
    grad_y = grad_y if is_dense(grad_y) else in_layout(grad_y, channels_last)
    grad_x = empty_in_layout(grad_y, (*grad_y.shape[:2], *sizes), not grad_y.is_contiguous())
    problem = _problem("backward", grad_x, factors)
    if not grad_y.is_contiguous():  # a single position has both layouts
        inner = grad_y.shape[1]
        problem = problem._replace(inner=inner, planes=problem.planes * problem.inner // inner)
    dispatcher.run(problem, setting, (grad_y, grad_x))
    return (arranged(grad_x, channels_last, setting),)


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    x, factors, setting = inputs
    ctx.options = factors, not dense(x).is_contiguous(), setting


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    if not operators.composes_backward():
        return upsample.backward(grad_y, *ctx.options)
    for axis, factor in enumerate(ctx.options[0], 2):
        grad_y = grad_y.unflatten(axis, (-1, factor)).sum(axis + 1)
    return (grad_y,)


upsample = operators.Operator("upsample", (_forward, 1), (_backward, 1), _save, _gradients)


def _compose(x: Tensor, factors: Sequence[int]) -> Tensor:
    """Unlike `interpolate`, this keeps the dtype under autocast."""
    y = x
    for axis, factor in enumerate(factors, 2):
        y = y.repeat_interleave(factor, axis)
    return in_layout(y, not x.is_contiguous())


def whole_factors(scale_factor: Any, count: int) -> list[int] | None:
    """So many integers of at least 1; or None, if it does not stand for those."""
    given = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * count
    given = [size_as_number(each) for each in given]
    for each in given:
        if not (isinstance(each, int | float) and 1 <= each <= MAX_COPIES and each == int(each)):
            return None
    factors = [int(each) for each in given]
    return factors if len(factors) == count and math.prod(factors) <= MAX_COPIES else None


@replayed
def upsample_nearest(x: Tensor, scale_factor: float | Sequence[float]) -> Tensor:
    """Computes `interpolate(x, scale_factor=scale_factor, mode="nearest")`, for whole factors.

    x has 1 to 3 spatial dimensions. The result has its dtype and its memory format.
    """
    check_input(x)
    if not 3 <= x.dim() <= 5 or 0 in x.shape[1:]:
        raise RuntimeError(
            "x must be (N, C, *) with 1 to 3 spatial dimensions, of which only N may be 0, "
            f"but has shape {tuple(x.shape)}"
        )
    if (factors := whole_factors(scale_factor, x.dim() - 2)) is None:
        raise ValueError(
            f"scale_factor is {scale_factor!r}, but must be a whole number of at least 1, or "
            f"{x.dim() - 2} of them, with a product of at most 2^30"
        )
    setting, x = dispatcher.kernel_setting(x), x if is_dense(x) else strides.as_suggested(x)
    if setting is None or x.numel() == 0:
        return _compose(x, factors)
    return upsample(operators.wants_gradient(x), x, factors, setting)
