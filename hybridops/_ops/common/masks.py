"""What backward keeps of a ReLU: one bit for each element, in the order of memory."""

import torch
from torch import Tensor

from hybridops._base.plan import divide_up


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def new_mask(x: Tensor) -> Tensor:
    return x.new_empty(divide_up(x.numel(), 8), dtype=torch.uint8)


def packed(opened: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(opened.flatten().to(torch.uint8), (0, -opened.numel() % 8))
    return padded.view(-1, 8).mul_(_bits(opened.device)).sum(1, dtype=torch.uint8)


def unpacked(mask: Tensor, like: Tensor) -> Tensor:
    """With the shape and the strides of a dense tensor."""
    return ((mask[:, None] & _bits(mask.device)) != 0).as_strided(like.shape, like.stride())
