"""Modules that load the state dicts of their plain PyTorch counterparts."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import Activation, name_of
from hybridops._ops.depthwise2d.function import Size, depthwise_conv2d
from hybridops._ops.entropy.linear import linear_cross_entropy
from hybridops._ops.entropy.op import cross_entropy
from hybridops._ops.layer_norm.functions import layer_norm, rms_norm
from hybridops._ops.norm.batch_norm import State, batch_norm
from hybridops._ops.norm.group_norm import check_groups, group_norm
from hybridops._ops.norm.instance_norm import arguments_of, instance_norm
from hybridops._ops.reparameterize.op import draw_like, reparameterize, sample
from hybridops._ops.sync_norm import ranks
from hybridops._ops.sync_norm.op import step_together
from hybridops._runtime.torch_private import (
    AnyBatchNorm,
    AnyInstanceNorm,
    check_rank,
    unbatched_rank,
)
from hybridops.nn import _conv_block, _separable_block, _sync_conversion, _vae

__all__ = [
    "VAE",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "ConvTransposeNormPool2d",
    "CrossEntropyLoss",
    "DepthwiseConv2d",
    "DepthwiseSeparableBlock1d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "SyncBatchNorm",
]

_CONVERTER = torch.nn.SyncBatchNorm.convert_sync_batchnorm.__code__


class _Activated(torch.nn.Module):
    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        name = name_of(activation)
        super().__init__(*args, **kwargs)
        self.activation = name

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class _BatchNorm(_Activated, AnyBatchNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        check_rank(self, x)
        return State(self).step(x, batch_norm, residual=residual, activation=self.activation)

    def named_children(self) -> Iterator[tuple[str, torch.nn.Module]]:
        # This is the only call that torch's converter makes on the module which it replaces.
        converting = not torch.compiler.is_compiling() and sys._getframe(1).f_code is _CONVERTER
        if converting and self.activation is not None:
            raise TypeError(
                f"convert_sync_batchnorm would drop the fused {self.activation} of {self}; "
                "use hybridops.nn.SyncBatchNorm.convert_sync_batchnorm"
            )
        return super().named_children()


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` with `activation=`, and `forward(x, residual=None)`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` with `activation=`, and `forward(x, residual=None)`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` with `activation=`, and `forward(x, residual=None)`."""


class SyncBatchNorm(_BatchNorm, torch.nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` with `activation=`, and `forward(x, residual=None)`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not ranks.has_company(self):
            return super().forward(x, residual)
        check_rank(self, x)
        return step_together(self, x, residual=residual, activation=self.activation)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: torch.nn.Module, process_group: Any = None
    ) -> torch.nn.Module:
        """Replaces each BatchNorm with one of this class, which shares its tensors and activation.

        One with a forward of its own, such as timm's with its activation, raises a `TypeError`.
        """
        return _sync_conversion.convert(cls, module, process_group)


class GroupNorm(_Activated, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` with `activation=`, and `forward(x, residual=None)`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = self.num_groups, self.weight, self.bias, self.eps
        return group_norm(x, *arguments, residual=residual, activation=self.activation)


class _InstanceNorm(_Activated, AnyInstanceNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        check_rank(self, x)
        if x.dim() == unbatched_rank(self):
            return self.forward(x[None], residual)[0]
        if self.affine and x.shape[1] != self.num_features:
            raise ValueError(
                f"x has {x.shape[1]} channels, but num_features is {self.num_features}"
            )
        return instance_norm(x, *arguments_of(self), residual=residual, activation=self.activation)


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` with `activation=`, and `forward(x, residual=None)`."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` with `activation=`, and `forward(x, residual=None)`."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` with `activation=`, and `forward(x, residual=None)`."""


class _AlongAxes(_Activated):
    def __init__(self, *args: Any, dim: int = -1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dim = dim

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dim={self.dim}"


class LayerNorm(_AlongAxes, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` with `activation=`, and `dim=` for the last of its axes."""

    def forward(self, x: Tensor) -> Tensor:
        arguments = self.normalized_shape, self.weight, self.bias, self.eps
        return layer_norm(x, *arguments, dim=self.dim, activation=self.activation)


class RMSNorm(_AlongAxes, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` with `activation=`, and `dim=` for the last of its axes."""

    def forward(self, x: Tensor) -> Tensor:
        arguments = self.normalized_shape, self.weight, self.eps
        return rms_norm(x, *arguments, dim=self.dim, activation=self.activation)


class DepthwiseConv2d(_Activated, torch.nn.Conv2d):
    """`torch.nn.Conv2d` with one group for each channel, and `activation=`."""

    def __init__(
        self,
        channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: str | Size = 0,
        dilation: Size = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = None,
    ) -> None:
        sizes = channels, channels, kernel_size, stride, padding, dilation, channels
        super().__init__(*sizes, bias, device=device, dtype=dtype, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        options: dict[str, Any] = {"stride": self.stride, "padding": self.padding}
        options |= {"dilation": self.dilation, "activation": self.activation}
        return depthwise_conv2d(x, self.weight, self.bias, **options)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` for class indices, with `softcap=` and a result in float32."""

    def __init__(self, *args: Any, softcap: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.softcap = softcap

    def _options(self) -> dict[str, Any]:
        names = "weight", "ignore_index", "reduction", "label_smoothing", "softcap"
        return {name: getattr(self, name) for name in names}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, **self._options())


class LinearCrossEntropyLoss(CrossEntropyLoss):
    """A `linear` layer and the cross-entropy of its logits, which it never holds whole."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weight, bias = self.linear.weight, self.linear.bias
        return linear_cross_entropy(input, weight, target, linear_bias=bias, **self._options())


class ConvTransposeNormPool2d(torch.nn.Module):
    """`ConvTranspose2d`, `BatchNorm2d`, tanh, `MaxPool2d(2)` and `GroupNorm`, in that order."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        *,
        num_groups: int,
    ) -> None:
        super().__init__()
        check_groups(num_groups, (0, out_channels))
        self.conv_transpose = torch.nn.ConvTranspose2d(
            in_channels, out_channels, kernel_size, stride, padding
        )
        self.batch_norm = torch.nn.BatchNorm2d(out_channels)
        self.group_norm = torch.nn.GroupNorm(num_groups, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return _conv_block.forward(x, self.conv_transpose, self.batch_norm, self.group_norm)


class DepthwiseSeparableBlock1d(torch.nn.Module):
    """`x + project_back(gelu(depthwise(pointwise(x))))`: each a `Conv1d`, with "same" padding."""

    def __init__(self, channels: int, expanded_channels: int, kernel_size: int) -> None:
        super().__init__()
        wide = expanded_channels
        self.pointwise = torch.nn.Conv1d(channels, wide, 1)
        self.depthwise = torch.nn.Conv1d(wide, wide, kernel_size, padding="same", groups=wide)
        self.project_back = torch.nn.Conv1d(wide, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return _separable_block.forward(x, self.pointwise, self.depthwise, self.project_back)


class VAE(torch.nn.Module):
    """A variational autoencoder with a Gaussian latent, for values between 0 and 1."""

    def __init__(self, input_dim: int, hidden_dim: int, latent_dim: int) -> None:
        super().__init__()
        self.input_dim, self.hidden_dim, self.latent_dim = input_dim, hidden_dim, latent_dim
        self.encoder = torch.nn.Sequential(torch.nn.Linear(input_dim, hidden_dim), torch.nn.ReLU())
        self.fc_mu = torch.nn.Linear(hidden_dim, latent_dim)
        self.fc_logvar = torch.nn.Linear(hidden_dim, latent_dim)
        self.decoder = torch.nn.Sequential(
            torch.nn.Linear(latent_dim, hidden_dim),
            torch.nn.ReLU(),
            torch.nn.Linear(hidden_dim, input_dim),
            torch.nn.Sigmoid(),
        )

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latent's mu and logvar. x is (N, *), with `input_dim` values in each sample."""
        x = _vae.flattened(x, self.input_dim)
        mu, logvar, _ = _vae.encode(x, self.encoder, self.fc_mu, self.fc_logvar)
        if logvar is None:
            mu, logvar = mu.chunk(2, 1)
        return mu, logvar

    def decode(self, z: Tensor) -> Tensor:
        """The probabilities, of shape (*, input_dim), for z of shape (*, latent_dim)."""
        _vae.check_latent(z, self.latent_dim)
        return _vae.decode(z, self.decoder)

    def sample(self, num_samples: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Decodes so many draws from the prior."""
        like = next(self.decoder.parameters()).new_empty((num_samples, self.latent_dim))
        return self.decode(draw_like(like, generator))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's ELBO, reconstruction loss and KL divergence; `elbo = -(recon + kl)`."""
        encodes = type(self).encode is _ENCODE and "encode" not in self.__dict__
        decodes = type(self).decode is _DECODE and "decode" not in self.__dict__
        plain = encodes and decodes and not torch.compiler.is_compiling()
        if plain and (parameters := _vae.plain_parameters(self)):
            return _vae.forward(x, noise, self.input_dim, parameters)
        x = _vae.flattened(x, self.input_dim)
        if encodes:
            mu, logvar, x = _vae.encode(x, self.encoder, self.fc_mu, self.fc_logvar)
            z, kl = sample(mu, logvar, noise, None)
        else:
            z, kl = reparameterize(*self.encode(x), noise)
        recon, elbo = _vae.losses(x, z, kl, self.decoder if decodes else self.decode)
        return elbo, recon, kl


# `forward` does the work of these two itself, unless one has been replaced.
_ENCODE, _DECODE = VAE.encode, VAE.decode
