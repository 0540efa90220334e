"""Whole models with random weights, and their inputs. One in evaluation mode is for inference."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Case(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]


def _sd_decoder(batch: int = 4) -> Case:
    import diffusers

    vae = diffusers.AutoencoderKL(
        block_out_channels=[128, 256, 512, 512],
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        layers_per_block=2,
    )
    return Case(vae.decoder.bfloat16().eval(), (torch.randn(batch, 4, 64, 64).bfloat16(),))


def _ddpm(batch: int = 64) -> Case:
    import diffusers

    down = ["DownBlock2D", "DownBlock2D", "DownBlock2D", "AttnDownBlock2D"]
    model = diffusers.UNet2DModel(
        block_out_channels=[128, 256, 256, 512],
        down_block_types=down,
        up_block_types=[name.replace("Down", "Up") for name in reversed(down)],
        attention_head_dim=64,
    )
    return Case(model, (torch.randn(batch, 3, 64, 64), torch.tensor([500] * batch)))


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers = nn.Sequential()
    for width, step in ((inputs, stride), (outputs, 1)):
        layers.append(nn.Conv3d(width, outputs, 3, stride=step, padding=1))
        layers.append(nn.InstanceNorm3d(outputs, affine=True))
        layers.append(nn.LeakyReLU(inplace=True))
    return layers


class VolumeUNet(nn.Module):
    """Segments scans of 4 channels into 8 classes."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320)) -> None:
        super().__init__()
        self.stem = _stage(4, widths[0])
        self.encoders, self.expanders, self.decoders = (nn.ModuleList() for _ in range(3))
        for narrow, wide in pairwise(widths):
            self.encoders.append(_stage(narrow, wide, stride=2))
            self.expanders.insert(0, nn.ConvTranspose3d(wide, narrow, 2, stride=2))
            self.decoders.insert(0, _stage(2 * narrow, narrow))
        self.classifier = nn.Conv3d(widths[0], 8, 1)

    def forward(self, scan: Tensor) -> Tensor:
        features = [self.stem(scan)]
        for encoder in self.encoders:
            features.append(encoder(features[-1]))
        y = features.pop()
        for expander, decoder in zip(self.expanders, self.decoders, strict=True):
            y = decoder(torch.cat((expander(y), features.pop()), dim=1))
        return self.classifier(y)


def _unet3d(batch: int = 2) -> Case:
    return Case(VolumeUNet(), (torch.randn(batch, 4, 128, 128, 128),))


def _detection_fpn(batch: int = 8) -> Case:
    from torchvision.models.detection import backbone_utils

    model = backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    return Case(model, (torch.randn(batch, 3, 800, 1216),))


def _classifier(name: str, batch: int = 256) -> Case:
    if name.startswith("timm/"):
        from timm import create_model
    else:
        from torchvision.models import get_model as create_model

    return Case(create_model(name.removeprefix("timm/")), (torch.randn(batch, 3, 224, 224),))


NAMED: dict[str, Callable[..., Case]] = {
    "sd-decoder": _sd_decoder,
    "ddpm": _ddpm,
    "unet3d": _unet3d,
    "detection-fpn": _detection_fpn,
}


def build(name: str, batch: int | None, channels_last: bool, device: str = "cuda") -> Case:
    """Any other name is that of one of torchvision's classifiers, or timm/NAME."""
    sizes = [batch] if batch else []
    model, (x, *others) = NAMED[name](*sizes) if name in NAMED else _classifier(name, *sizes)
    last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    order = last if channels_last else torch.contiguous_format
    inputs = x.to(device, memory_format=order), *(each.to(device) for each in others)
    return Case(model.to(device, memory_format=order), inputs)
