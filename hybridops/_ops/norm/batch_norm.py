"""`batch_norm`: its checks, its PyTorch composition, and how a module keeps its statistics."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    as_number,
    check_input,
    check_per_channel,
    conform_residual,
    is_dense,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._ops.common import strides
from hybridops._ops.norm import factors
from hybridops._ops.norm import op as norm
from hybridops._ops.norm.arithmetic import scaled_and_shifted
from hybridops._ops.norm.factors import Factors
from hybridops._ops.norm.op import Arguments
from hybridops._ops.scale_shift.function import scale_shift
from hybridops._runtime.replaying.replay import replayed
from hybridops._runtime.torch_private import parameter


def checked(x: Tensor, arguments: Arguments, whole_batch: bool = True) -> Arguments:
    """The same, with the momentum and eps as numbers."""
    running_mean, running_var, weight, bias, training, momentum, eps = arguments
    check_input(x)
    if x.dim() < 2:
        raise ValueError(f"x must be (N, C) or (N, C, *), but has shape {tuple(x.shape)}")
    check_per_channel(
        x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if running_mean is not None and running_var is not None:
        if running_mean.dtype != running_var.dtype:
            raise RuntimeError(
                f"running_mean is {running_mean.dtype}, but running_var is {running_var.dtype}"
            )
        if torch.is_grad_enabled() and (running_mean.requires_grad or running_var.requires_grad):
            raise RuntimeError("running_mean and running_var must not require gradients")
    elif not training:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    elif running_mean is not running_var:
        raise ValueError("running_mean and running_var must both be given, or both be None")
    if training and whole_batch and x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}"
        )
    momentum, eps = as_number("momentum", momentum), as_number("eps", eps)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm eps must be positive, but got {eps}")
    if x.shape[1] == 0:  # which torch refuses with some of the other arguments
        F.batch_norm(x, running_mean, running_var, weight, bias, training)
    return running_mean, running_var, weight, bias, training, momentum, eps


def stock_batch_norm(
    x: Tensor, arguments: Arguments, residual: Tensor | None, activation: str | None
) -> Tensor:
    running_mean, running_var, weight, bias, training, momentum, eps = arguments
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # its backward on a GPU fails on a bias alone
    if x.is_cuda and not torch.compiler.is_compiling() and x.storage_offset() * x.itemsize % 16:
        x = x.clone()  # cuDNN faults on a misaligned input
    tensors = [running_mean, running_var, weight, bias]
    # PyTorch wants one dtype for all four.
    if len({each.dtype for each in tensors if each is not None}) > 1:
        tensors = [None if each is None else each.float() for each in tensors]
    y = F.batch_norm(x, tensors[0], tensors[1], tensors[2], tensors[3], training, momentum, eps)
    for original, widened in zip((running_mean, running_var), tensors, strict=False):
        if training and original is not None and widened is not None and widened is not original:
            original.copy_(widened)
    return activate(y if residual is None else y + residual, activation)


def _normalize(
    x: Tensor,
    arguments: Arguments,
    given: Factors,
    residual: Tensor | None,
    activation: str | None,
    setting: str,
) -> Tensor:
    """The kernels do not tell the samples apart, so a factor that does takes a pass of its own."""
    (mean, var, weight, bias, *options), (input_bias, scale, shift) = arguments, given
    if factors.is_per_sample(input_bias, x.shape[1]):
        x, input_bias = scale_shift(x, shift=input_bias), None
    apart = any([factors.is_per_sample(each, x.shape[1]) for each in (scale, shift)])  # noqa: C419
    if scale is not None and not apart:
        flat = scale.flatten().float()
        weight, bias = (
            flat if weight is None else weight * flat,
            None if bias is None else bias * flat,
        )
    if shift is not None and not apart:
        bias = scaled_and_shifted(shift.flatten().float(), None, bias)
    if bias is None and input_bias is not None and not arguments[4]:
        bias = x.new_zeros(x.shape[1], dtype=torch.float32)  # its gradient gives the input_bias's
    ending = (None, None) if apart else (residual, activation)
    merged = cast(Arguments, (mean, var, weight, bias, *options))
    y = norm.normalize(x, merged, 0, *ending, setting, Factors(input_bias))
    return scale_shift(y, scale, shift, residual=residual, activation=activation) if apart else y


@replayed
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """Computes `activation(batch_norm(x + input_bias) * scale + shift + residual)`.

    x is (N, C) or (N, C, *), and each of `input_bias`, `scale` and `shift` is (C, 1, ...) or
    (N, C, 1, ...). The positional arguments are those of `torch.nn.functional.batch_norm`, and
    training updates the running statistics in the same way. The result has the dtype and the memory
    format of x.
    """
    arguments = checked(x, (running_mean, running_var, weight, bias, training, momentum, eps))
    activation = name_of(activation)
    given = factors.checked(x, input_bias, scale, shift)
    residual, setting = conform_residual(residual, x), dispatcher.kernel_setting(x)
    if x.numel() == 0:
        return operators.empty_result(x, weight, bias, residual, *given)
    if setting is None:
        y = stock_batch_norm(factors.biased(x, given), arguments, None, None)
        y = scaled_and_shifted(y, given.scale, given.shift, residual)
        return activate(y, activation).to(x.dtype)
    if not (is_dense(x) or strides.batch_norm_keeps_order(x, *arguments)):
        x = strides.as_suggested(x)
    return strides.in_order_of(x, _normalize(x, arguments, given, residual, activation, setting))


class State:
    """What a BatchNorm module's forward reads, read once and in torch's order.

    `arguments` are those of `batch_norm`. `counter` is there if the call counts a batch.
    """

    def __init__(self, norm: Any) -> None:
        training, momentum = norm.training, norm.momentum
        tracking = training and norm.track_running_stats
        self.counter = parameter(norm, "num_batches_tracked") if tracking else None
        mean = var = None
        if tracking or not training:
            mean, var = parameter(norm, "running_mean"), parameter(norm, "running_var")
        self._averaging = momentum is None and self.counter is not None and mean is not None
        momentum = float(self._averaging) if momentum is None else momentum
        training = training or (mean is None and var is None)
        weight, bias = parameter(norm, "weight"), parameter(norm, "bias")
        self.arguments: tuple[Any, ...] = mean, var, weight, bias, training, momentum, norm.eps

    def step(self, x: Tensor, op: Callable[..., Tensor], **options: Any) -> Tensor:
        """Calls an op that starts with BatchNorm's arguments, and keeps the module's statistics."""
        arguments, counter = self.arguments, self.counter
        if self._averaging:
            # The cumulative average's weight is on the device, and reading it would synchronise.
            arguments = arguments[0].clone(), arguments[1].clone(), *arguments[2:]
        try:
            return op(x, *arguments, **options)
        except (TypeError, ValueError, IndexError, RuntimeError):
            counter = None  # a call that is refused changes nothing
            raise
        finally:
            # A checkpoint ends its recomputation with its own exception, after the op has run.
            if counter is not None:
                counter.add_(1)
                if self._averaging:
                    for running, latest in zip(self.arguments[:2], arguments[:2], strict=True):
                        running.add_((latest - running) / counter)
