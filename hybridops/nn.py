"""Modules that load the state dicts of their plain PyTorch counterparts."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hybridops import _activations, _batch_norm, _group_norm

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm"]

_CONVERTER = torch.nn.SyncBatchNorm.convert_sync_batchnorm.__code__


def _step(norm: Any, op: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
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
    y = op(x, *targets, norm.weight, norm.bias, training, momentum, norm.eps, **options)
    # Only now, so that a call which is refused changes nothing.
    if counter is not None:
        counter.add_(1)
    if averaging:
        mean.add_((targets[0] - mean) / counter)
        var.add_((targets[1] - var) / counter)
    return y


class _Activated(torch.nn.Module):
    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        _activations.check_activation(activation)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class _BatchNorm(_Activated, torch.nn.modules.batchnorm._BatchNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(x)
        return _step(self, _batch_norm.batch_norm, x, residual=residual, activation=self.activation)

    def named_children(self) -> Iterator[tuple[str, torch.nn.Module]]:
        # This is the only call that torch's converter makes on the module which it replaces.
        converting = not torch.compiler.is_compiling() and sys._getframe(1).f_code is _CONVERTER
        if converting and self.activation is not None:
            raise TypeError(
                f"convert_sync_batchnorm would drop the fused {self.activation} of {self}; "
                "use activation=None and a separate activation layer"
            )
        return super().named_children()


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` with `activation=`, and `forward(x, residual=None)`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` with `activation=`, and `forward(x, residual=None)`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` with `activation=`, and `forward(x, residual=None)`."""


class GroupNorm(_Activated, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` with `activation=`, and `forward(x, residual=None)`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = self.num_groups, self.weight, self.bias, self.eps
        return _group_norm.group_norm(x, *arguments, residual=residual, activation=self.activation)
