"""What `nn.ConvTransposeNormPool2d` runs: cuDNN's convolution, and the fused rest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.tensors import check_companion, check_input, in_layout
from hybridops._dispatch import dispatcher
from hybridops._ops.common import strides
from hybridops._ops.common.modules import can_fuse, is_plain
from hybridops._ops.convolution.op import convolve
from hybridops._ops.layout.op import convert
from hybridops._ops.norm.batch_norm import State
from hybridops._ops.pool.functions import norm_and_pool


def _check(x: Tensor, conv: torch.nn.ConvTranspose2d) -> None:
    if x.dim() != 4:
        raise ValueError(f"x must be (N, C, H, W), but has shape {tuple(x.shape)}")
    check_companion("conv_transpose.weight", conv.weight, x)
    if x.shape[1] != conv.in_channels:
        raise RuntimeError(f"x has {x.shape[1]} channels, but in_channels is {conv.in_channels}")


def forward(
    x: Tensor, conv: torch.nn.ConvTranspose2d, first: torch.nn.Module, second: torch.nn.GroupNorm
) -> Tensor:
    check_input(x)
    setting = dispatcher.kernel_setting(x)
    fusible = can_fuse(
        setting, batch_norm=(first, torch.nn.BatchNorm2d), group_norm=(second, torch.nn.GroupNorm)
    )
    x = strides.for_group_norm(x) if x.dim() == 4 else x
    channels_last = not x.is_contiguous()
    plain = is_plain(conv, torch.nn.ConvTranspose2d)
    if plain:
        _check(x, conv)
    if not fusible:
        pooled = F.max_pool2d(first(conv(x)).tanh(), 2)
        return in_layout(second(pooled).to(pooled.dtype), channels_last)

    if plain and setting is not None:
        y, shift = convolve(x, conv, setting), conv.bias
    else:
        y, shift = conv(x), None
    y = State(first).step(
        y,
        norm_and_pool,
        activation="tanh",
        pooling=(2, None, 0),
        group_norm=(second.num_groups, second.weight, second.bias, second.eps),
        shift=shift,
    )
    if setting is None:
        return in_layout(y, channels_last)
    return convert(y, channels_last, setting)
