"""Torch's batch, group and instance norms as our op, before autograd sees them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base import sizes
from hybridops._base.patterns import Lowering
from hybridops._base.tensors import dense
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.common import strides
from hybridops._ops.common.patterns import is_readable, like_stock, suggested_order
from hybridops._ops.norm import op


def _order_of_result(x: Tensor, arguments: tuple[Any, ...], kind: str) -> Sequence[int]:
    """Torch's own forecast of that is not always right."""
    if kind == "batch" and strides.batch_norm_keeps_order(x, *arguments):
        return sizes.order_of(torch.empty_like(x))
    keeps_layout = kind == "batch" or (kind == "group" and strides.group_norm_keeps_layout(x))
    return suggested_order(x) if keeps_layout else range(x.dim())


def _lower(
    stock: Tensor, x: Tensor, arguments: tuple[Any, ...], groups: int, kind: str
) -> Tensor | None:
    """The patterns then give this plain norm its neighbours."""
    mean, var, weight, bias, training, momentum, eps = arguments
    are_numbers = all(isinstance(each, float | int | torch.SymFloat) for each in (momentum, eps))
    if not (are_numbers and is_readable(x, mean, var, weight, bias, stock)):
        return None
    if (mean is None) != (var is None) or (mean is not None and mean.dtype != var.dtype):
        return None
    tensors = dense(x.to(stock.dtype)), mean, var, weight, bias, None, None, None, None
    options = int(groups), not training, float(momentum), float(eps), None, False
    wanted = operators.wants_gradient(x, weight, bias)
    y = op.modulated(wanted, *tensors, *options, dispatcher.kernel_setting(x))
    return like_stock(y, stock.dtype, _order_of_result(x, arguments, kind))


def _batch_norm(
    stock: Tensor,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor | None:
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    return _lower(stock, input, arguments, 0, "batch")


def _group_norm(
    stock: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Tensor | None:
    return _lower(stock, input, (None, None, weight, bias, True, 0.0, eps), num_groups, "group")


def _instance_norm(
    stock: Tensor,
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor | None:
    arguments = running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    return _lower(stock, input, arguments, input.shape[1] if use_input_stats else 0, "instance")


LOWERINGS = (
    Lowering((F.batch_norm,), _batch_norm),
    Lowering((F.group_norm,), _group_norm),
    Lowering((F.instance_norm,), _instance_norm),
)
