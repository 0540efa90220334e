"""Has `FlopCounterMode` count our convolutions and products as it counts torch's.

Importing its module would import Triton, so the formulas are entered once someone else has.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridops._runtime.torch_private import dispatch_modes

_MODULE = "torch.utils.flop_counter"

# By op. Each takes the op's arguments, and its result as `out_val`.
FORMULAS: dict[Any, Callable[..., int]] = {}


def formula_of(op: Any) -> Callable[..., int]:
    """For one of torch's own ops."""
    formula: Callable[..., int] = sys.modules[_MODULE].flop_registry[op]
    return formula


def of_depthwise_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, input_bias: Tensor | None
) -> int:
    """By torch's own formula, whose count for the weight of a grouped convolution has varied."""
    channels, rank = x.shape[1], x.dim() - 2
    for_x = x.requires_grad or (input_bias is not None and input_bias.requires_grad)
    shapes = x.shape, torch.Size((channels, 1, *weight.shape[-rank:]))
    ones, zeros, wanted = (1,) * rank, (0,) * rank, (for_x, weight.requires_grad, False)
    options = ones, zeros, ones, False, zeros, channels, wanted
    formula = formula_of(torch.ops.aten.convolution_backward)
    return formula(grad_y.shape, *shapes, None, *options, out_val=shapes)


def enter_formulas() -> None:
    """For the counters to come, and for those that are running: each has a copy of the registry."""
    if module := sys.modules.get(_MODULE):
        counters: list[Any] = [getattr(mode, "counter", None) for mode in dispatch_modes()]
        for holder in (module, *(each for each in counters if hasattr(each, "flop_registry"))):
            for op, formula in FORMULAS.items():
                holder.flop_registry.setdefault(op, formula)
