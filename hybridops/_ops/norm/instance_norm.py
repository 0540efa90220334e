"""`instance_norm`: a GroupNorm with one group for each channel, or a BatchNorm in evaluation."""

import math
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import check_input, conform_residual, in_layout, is_dense, widened
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.norm import factors
from hybridops._ops.norm import op as norm
from hybridops._ops.norm.arithmetic import scaled_and_shifted
from hybridops._ops.norm.batch_norm import batch_norm, checked
from hybridops._ops.norm.op import Arguments
from hybridops._runtime.replaying.replay import replayed
from hybridops._runtime.torch_private import parameter


def _stock(x: Tensor, arguments: Arguments) -> Tensor:
    """Stock `instance_norm`, for any mix of dtypes, and in the memory format of x."""
    mean, var, weight, bias = (None if each is None else widened(each) for each in arguments[:4])
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # its backward on a GPU fails on a bias alone
    y = torch.nn.functional.instance_norm(widened(x), mean, var, weight, bias, *arguments[4:])
    for original, updated in zip(arguments[:2], (mean, var), strict=True):
        if original is not None and updated is not None and updated is not original:
            original.copy_(updated)
    return in_layout(y.to(x.dtype), not x.is_contiguous())


@replayed
def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """Computes `activation(instance_norm(x + input_bias) + residual)` for x of shape (N, C, *).

    The positional arguments are those of `torch.nn.functional.instance_norm`, and the running
    statistics are updated in the same way. The result has the dtype and the memory format of x.
    """
    check_input(x)
    if use_input_stats and math.prod(x.shape[2:]) == 1:
        raise ValueError(
            f"Expected more than 1 spatial element when training, got input size {x.shape}"
        )
    x = x if is_dense(x) else x.contiguous()
    arguments = running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    if not use_input_stats:
        return batch_norm(
            x, *arguments, input_bias=input_bias, residual=residual, activation=activation
        )
    arguments, activation = checked(x, arguments), name_of(activation)
    given, residual = factors.checked(x, input_bias, None, None), conform_residual(residual, x)
    setting = dispatcher.kernel_setting(x)
    if x.numel() == 0:
        return operators.empty_result(x, weight, bias, residual, input_bias)
    if setting is None:
        y = _stock(factors.biased(x, given), arguments)
        return activate(scaled_and_shifted(y, None, residual), activation)
    return norm.normalize(x, arguments, x.shape[1], residual, activation, setting, given)


def arguments_of(module: Any) -> tuple[Any, ...]:
    """What an InstanceNorm module's forward passes after x."""
    tensors = [parameter(module, n) for n in ("running_mean", "running_var", "weight", "bias")]
    momentum = module.momentum
    measures = module.training or not module.track_running_stats
    return *tensors, measures, 0.0 if momentum is None else momentum, module.eps
