"""Casts the weights of several convolutions, or their gradients, and changes their layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hybridops._base.tensors import empty_in_layout, in_layout
from hybridops._dispatch import dispatcher
from hybridops._ops.weights.problem import WeightsProblem, channels_in_a_thread


def kind_of_weight(shape: Sequence[int]) -> tuple[int, int] | None:
    """Those of one kind can share a launch. None if the general kernels suit it better."""
    taps = math.prod(shape[2:])
    vector = channels_in_a_thread(shape[1], taps) if len(shape) > 2 else 1
    return (taps, vector) if vector > 1 else None


def turn(
    tensors: Sequence[Tensor], dtype: torch.dtype, *, channels_last: bool, setting: str
) -> tuple[Tensor, ...]:
    """From the other layout into this one. The tensors have one dtype, and are of one kind."""
    first, sources = tensors[0], [in_layout(each, not channels_last) for each in tensors]
    results = tuple(empty_in_layout(x, x.shape, channels_last, dtype) for x in tensors)
    filters, channels = (tuple(each.shape[dim] for each in tensors) for dim in (0, 1))
    taps = math.prod(first.shape[2:])
    problem = WeightsProblem(
        "forward" if channels_last else "backward", filters, channels, taps, first.dtype, dtype
    )
    dispatcher.run(problem, setting, (*sources, *results))
    return results
