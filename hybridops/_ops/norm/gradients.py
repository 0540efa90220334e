"""Brings an incoming gradient into a layout that a sweep reads."""

import math

from torch import Tensor

from hybridops._ops.layout.op import arranged
from hybridops._ops.norm.problem import can_cross


def for_sweep(grad_y: Tensor, channels_last: bool, setting: str) -> tuple[Tensor, bool]:
    """The gradient, and whether it is crossed: contiguous, beside channels-last tensors."""
    differs = channels_last and grad_y.is_contiguous() and grad_y.dim() > 2
    if differs and can_cross(grad_y.shape[1], math.prod(grad_y.shape[2:])):
        return grad_y, True
    return arranged(grad_y, channels_last, setting), False
