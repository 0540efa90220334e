"""`batch_norm`: its checks, its PyTorch composition, and how a module keeps its statistics."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops import _dispatch, _norm, _operator
from hybridops._activations import activate, check_activation
from hybridops._shortcut import replayed
from hybridops._tensors import check_input, check_number, check_per_channel, conform_residual


def check_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    whole_batch: bool = True,
) -> None:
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
    check_number("momentum", momentum)
    check_number("eps", eps)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm eps must be positive, but got {eps}")


def reference(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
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
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Computes `activation(batch_norm(x) + residual)` for x of shape (N, C) or (N, C, *).

    The positional arguments are those of `torch.nn.functional.batch_norm`, and training updates
    the running statistics in the same way. The result has the dtype and the memory format of x.
    """
    check_batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    check_activation(activation)
    residual = conform_residual(residual, x)
    setting = _dispatch.kernel_setting(x)
    if x.numel() == 0:
        return _operator.empty_result(x, weight, bias, residual)
    if setting is None:
        arguments = running_mean, running_var, weight, bias, training, momentum, eps
        return reference(x, *arguments, residual=residual, activation=activation)
    tensors = x, running_mean, running_var, weight, bias, residual
    return _norm.normalize(*tensors, 0, not training, momentum, eps, activation, setting)


def step(norm: Any, op: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    """Calls an op that starts with BatchNorm's arguments, and keeps the module's statistics."""
    tracking = norm.training and norm.track_running_stats
    mean, var = norm.running_mean, norm.running_var
    if norm.training and not tracking:
        mean = var = None
    counter = norm.num_batches_tracked if tracking else None
    averaging = norm.momentum is None and counter is not None and mean is not None
    # The cumulative average's weight is on the device, and reading it would synchronise.
    targets = (mean.clone(), var.clone()) if averaging else (mean, var)
    momentum = float(averaging) if norm.momentum is None else norm.momentum
    training = norm.training or (mean is None and var is None)
    try:
        return op(x, *targets, norm.weight, norm.bias, training, momentum, norm.eps, **options)
    except (TypeError, ValueError, RuntimeError):
        counter = None  # a call that is refused changes nothing
        raise
    finally:
        # A checkpoint ends its recomputation with an exception of its own, after the op has run.
        if counter is not None:
            counter.add_(1)
            if averaging:
                mean.add_((targets[0] - mean) / counter)
                var.add_((targets[1] - var) / counter)
