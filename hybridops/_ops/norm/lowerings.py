"""Torch's batch, group and instance norms as our op, before autograd sees them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.patterns import Lowering
from hybridops._base.tensors import dense, is_dense
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.common import strides
from hybridops._ops.common.patterns import is_readable, like_stock
from hybridops._ops.norm import op


def _lower(
    stock: Tensor, x: Tensor, arguments: tuple[Any, ...], groups: int, keeps_layout: bool = False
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
    return y if keeps_layout else like_stock(y, stock)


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
    return _lower(
        stock, input, (running_mean, running_var, weight, bias, training, momentum, eps), 0
    )


def _group_norm(
    stock: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Tensor | None:
    # The forecast of some torches misses that.
    keeps_layout = strides.group_norm_keeps_layout(input) and is_dense(input) and input.dim() > 3
    return _lower(
        stock, input, (None, None, weight, bias, True, 0.0, eps), num_groups, keeps_layout
    )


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
    return _lower(stock, input, arguments, input.shape[1] if use_input_stats else 0)


LOWERINGS = (
    Lowering((F.batch_norm,), _batch_norm),
    Lowering((F.group_norm,), _group_norm),
    Lowering((F.instance_norm,), _instance_norm),
)
