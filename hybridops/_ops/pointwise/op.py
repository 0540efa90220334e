"""Runs an expression on tensors of any sizes and strides."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybridops._base.plan import torch_device
from hybridops._dispatch import dispatcher
from hybridops._ops.pointwise.expression import Expression
from hybridops._ops.pointwise.problem import arrange
from hybridops._runtime.replaying.replay import replayed

# For each dimension of a tensor, the axes of the space into which it splits, outermost first.
Axes = tuple[tuple[int, ...], ...]


class Fusion(NamedTuple):
    """An expression, and where its operands lie in its space. It holds no size.

    Each result is made with its dimensions in an `order`, outermost first. One that has None in
    that place is given by the caller, after the inputs.
    """

    expression: Expression
    operands: tuple[Axes, ...]
    orders: tuple[tuple[int, ...] | None, ...]
    reduced: tuple[int, ...]
    summed: tuple[int, ...]
    paired: int | None = None


def _strides(tensor: Tensor, axes: Axes, shape: Sequence[int]) -> list[int]:
    found = [0] * len(shape)
    for stride, parts in zip(tensor.stride(), axes, strict=True):
        for axis in reversed(parts):
            found[axis], stride = stride, stride * shape[axis]
    return found


def run(
    expression: Expression,
    shape: Sequence[int],
    operands: Sequence[Tensor],
    strides: Sequence[Sequence[int]],
    scalars: Sequence[float],
    setting: str,
    reduced: Sequence[int] = (),
    summed: Sequence[int] = (),
    paired: int | None = None,
) -> None:
    """Each operand has `strides` for the axes of the `shape`."""
    aligned = [each.data_ptr() % 16 == 0 for each in operands]
    problem = arrange(expression, shape, strides, reduced, summed, aligned, paired)
    dispatcher.run(problem, setting, operands, [each * 1.0 for each in scalars])


@functools.lru_cache(maxsize=4096)
def launcher(fusion: Fusion) -> Callable[..., tuple[Tensor, ...]]:
    """Like layers get the same function, and so share its tapes."""
    expression, inputs = fusion.expression, fusion.expression.inputs

    @replayed
    def fused(
        index: int, shape: Sequence[int], scalars: Sequence[float], *tensors: Tensor, setting: str
    ) -> tuple[Tensor, ...]:
        device, given, results = torch_device(index), iter(tensors[inputs:]), []
        for result, axes, order in zip(
            expression.results, fusion.operands[inputs:], fusion.orders, strict=True
        ):
            sizes = [math.prod(shape[axis] for axis in parts) for parts in axes]
            results.append(
                next(given)
                if order is None
                else torch.empty_permuted(sizes, order, dtype=result.dtype, device=device)
            )
        if 0 in shape:  # a symbolic size may come to that. Only a sum is then left to write.
            return tuple(each.zero_() for each in results)
        operands = *tensors[:inputs], *results
        strides = [_strides(*each, shape) for each in zip(operands, fusion.operands, strict=True)]
        roles = fusion.reduced, fusion.summed, fusion.paired
        run(expression, shape, operands, strides, scalars, setting, *roles)
        return tuple(results)

    return fused
