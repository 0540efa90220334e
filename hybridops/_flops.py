"""Has `FlopCounterMode` count our convolutions and products as it counts torch's.

Importing its module would import Triton, so the formulas are entered once someone else has.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_MODULE = "torch.utils.flop_counter"


def _project(x: Tensor, weight: Tensor, *_: Any, out_val: Any) -> int:
    return 2 * x.numel() * weight.shape[0]


def _project_backward(grad_y: Tensor, x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    wanted: Sequence[bool] = rest[2]
    return sum(wanted[:2]) * _project(x, weight, out_val=None)


def _depthwise(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * weight.shape[-1]


def _depthwise_backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    *_: Any,
    out_val: Any,
) -> int:
    """By torch's own formula, whose count for the weight of a grouped convolution has varied."""
    for_x = x.requires_grad or (input_bias is not None and input_bias.requires_grad)
    channels = x.shape[1]
    shapes = x.shape, torch.Size((channels, 1, weight.shape[-1]))
    geometry = (1,), (0,), (1,), False, (0,), channels
    formula = sys.modules[_MODULE].flop_registry[torch.ops.aten.convolution_backward]
    wanted = for_x, weight.requires_grad, False
    count: int = formula(grad_y.shape, *shapes, None, *geometry, wanted, out_val=shapes)
    return count


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    formulas = _project, _project_backward, _depthwise, _depthwise_backward
    return {getattr(torch.ops.hybridops, each.__name__[1:]): each for each in formulas}


def enter_formulas() -> None:
    """For the counters to come, and for those that are running: each has a copy of the registry."""
    if module := sys.modules.get(_MODULE):
        counters: list[Any] = [
            getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()
        ]
        for holder in (module, *(each for each in counters if hasattr(each, "flop_registry"))):
            for op, formula in _formulas().items():
                holder.flop_registry.setdefault(op, formula)
