"""Whole models with random weights, and their inputs. One in evaluation mode is for inference."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# By their places, or by their names.
Inputs = tuple[Tensor, ...] | dict[str, Any]


class Case(NamedTuple):
    model: nn.Module
    inputs: Inputs
    # Whether its users would choose that layout.
    channels_last: bool = True


def sd_autoencoder() -> Any:
    import diffusers

    return diffusers.AutoencoderKL(
        block_out_channels=[128, 256, 512, 512],
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        layers_per_block=2,
    )


def _sd_decoder(batch: int = 4) -> Case:
    decoder = sd_autoencoder().decoder
    return Case(decoder.bfloat16().eval(), (torch.randn(batch, 4, 64, 64).bfloat16(),))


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


def _sd_unet(batch: int = 16) -> Case:
    import diffusers

    model = diffusers.UNet2DConditionModel(cross_attention_dim=768).bfloat16().eval()
    latents, prompt = torch.randn(batch, 4, 64, 64), torch.randn(batch, 77, 768)
    return Case(model, (latents.bfloat16(), torch.tensor([500] * batch), prompt.bfloat16()))


class VideoDecoder(nn.Module):
    """The half of an autoencoder that makes frames."""

    def __init__(self, autoencoder: nn.Module) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents, return_dict=False)[0]


def _wan_decoder(batch: int = 1) -> Case:
    import diffusers

    model = VideoDecoder(diffusers.AutoencoderKLWan()).bfloat16().eval()
    return Case(model, (torch.randn(batch, 16, 3, 60, 104).bfloat16(),), channels_last=False)


class Encoder(nn.ModuleList):
    """Layers that may each give their attention's weights too."""

    def forward(self, frames: Tensor) -> Tensor:
        for layer in self:
            frames = layer(frames)
            frames = frames[0] if isinstance(frames, tuple) else frames
        return frames


def _conformer(batch: int = 128) -> Case:
    from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as library

    config = library.Wav2Vec2ConformerConfig(
        hidden_size=512,
        intermediate_size=2048,
        num_attention_heads=8,
        hidden_act="swish",
        conv_depthwise_kernel_size=31,
        position_embeddings_type=None,
    )
    layers = [library.Wav2Vec2ConformerEncoderLayer(config) for _ in range(6)]
    return Case(Encoder(layers), (torch.randn(batch, 250, 512),), channels_last=False)


def _llama(batch: int = 8, length: int = 1024) -> Case:
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    config = transformers.LlamaConfig(
        num_hidden_layers=8, vocab_size=1000, use_cache=False, **sizes
    )
    tokens = torch.randint(1000, (batch, length))
    return Case(transformers.LlamaModel(config), (tokens,), channels_last=False)


def _llama_token(batch: int = 1) -> Case:
    case = _llama(batch, length=1)
    case.model.bfloat16().eval()
    return case


def _dit(batch: int = 64) -> Case:
    import diffusers

    model, labels = diffusers.DiTTransformer2DModel(num_layers=8), torch.tensor([500] * batch)
    return Case(model, (torch.randn(batch, 4, 32, 32), labels, labels), channels_last=False)


def _padded_tokens(batch: int) -> tuple[Tensor, Tensor]:
    """Half of the sequences have 128 tokens, and the others 96."""
    lengths = 128 - 32 * (torch.arange(batch) % 2)
    return torch.randint(30000, (batch, 128)), (torch.arange(128) < lengths[:, None]).long()


def _bert(batch: int = 32) -> Case:
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    return Case(model, _padded_tokens(batch), channels_last=False)


def _minilm(batch: int = 32) -> Case:
    import transformers

    config = transformers.BertConfig(num_hidden_layers=6, hidden_size=384, intermediate_size=1536)
    model = transformers.BertModel(config).bfloat16().eval()
    return Case(model, _padded_tokens(batch), channels_last=False)


def _flux(batch: int = 1) -> Case:
    import diffusers

    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4).bfloat16().eval()
    patches, words = torch.randn(batch, 4096, 64), torch.randn(batch, 512, 4096)
    given = (each.bfloat16() for each in (patches, words, torch.randn(batch, 768)))
    places = torch.randint(64, (4096, 3)).float(), torch.zeros(512, 3)
    return Case(model, (*given, torch.full((batch,), 0.5), *places), channels_last=False)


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


def _darknet(batch: int = 32) -> Case:
    import timm

    images = torch.randn(batch, 3, 640, 640)
    return Case(timm.create_model("cs3darknet_m"), (images,), channels_last=False)


def _vocoder(batch: int = 16) -> Case:
    import transformers

    config = transformers.SpeechT5HifiGanConfig(initializer_range=0.04)
    model = transformers.SpeechT5HifiGan(config).bfloat16().eval()
    return Case(model, (torch.randn(batch, 800, 80).bfloat16(),), channels_last=False)


def _classifier(name: str, batch: int = 256) -> Case:
    if name.startswith("timm/"):
        from timm import create_model
    else:
        from torchvision.models import get_model as create_model

    return Case(create_model(name.removeprefix("timm/")), (torch.randn(batch, 3, 224, 224),))


NAMED: dict[str, Callable[..., Case]] = {
    "sd-decoder": _sd_decoder,
    "ddpm": _ddpm,
    "sd-unet": _sd_unet,
    "wan-decoder": _wan_decoder,
    "conformer": _conformer,
    "llama": _llama,
    "llama-token": _llama_token,
    "dit": _dit,
    "bert": _bert,
    "minilm": _minilm,
    "flux": _flux,
    "unet3d": _unet3d,
    "detection-fpn": _detection_fpn,
    "darknet": _darknet,
    "vocoder": _vocoder,
}
# The arguments of `build`, for the named models of suite.py.
CASES: dict[str, dict[str, Any]] = {
    "resnet50": {"name": "resnet50"},
    "resnet50-16": {"name": "resnet50", "batch": 16},
    "resnet50-infer": {"name": "resnet50", "inference": True},
    "efficientnet-b0": {"name": "efficientnet_b0"},
    "mobilenet-v3": {"name": "timm/mobilenetv3_large_100"},
    "convnext-tiny": {"name": "timm/convnext_tiny", "batch": 128},
    "resnet50-1": {"name": "resnet50", "batch": 1, "channels_last": False, "inference": True},
    "resnet50-plain": {"name": "resnet50", "batch": 128, "channels_last": False},
    "densenet121": {"name": "densenet121", "batch": 128},
    "sd-unet-2": {"name": "sd-unet", "batch": 2, "channels_last": False},
    "vit-b": {"name": "timm/vit_base_patch16_224", "batch": 64, "channels_last": False},
    "swin-t": {"name": "timm/swin_tiny_patch4_window7_224", "batch": 96, "channels_last": False},
    "bert-finetune": {"name": "bert"},
    "minilm-embed": {"name": "minilm"},
} | {
    name: {"name": name}
    for name in (
        "detection-fpn",
        "unet3d",
        "conformer",
        "sd-decoder",
        "sd-unet",
        "ddpm",
        "wan-decoder",
        "flux",
        "darknet",
        "vocoder",
    )
}


def build(
    name: str,
    batch: int | None = None,
    channels_last: bool = True,
    inference: bool = False,
    device: str = "cuda",
) -> Case:
    """Any other name is that of one of torchvision's classifiers, or timm/NAME."""
    sizes = [batch] if batch else []
    case = NAMED[name](*sizes) if name in NAMED else _classifier(name, *sizes)
    model, (x, *others) = case[:2]
    channels_last = channels_last and case.channels_last
    last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    order = last if channels_last else torch.contiguous_format
    inputs = x.to(device, memory_format=order), *(each.to(device) for each in others)
    if inference:
        model.bfloat16().eval()
        inputs = tuple(each.bfloat16() if each.is_floating_point() else each for each in inputs)
    return Case(model.to(device, memory_format=order), inputs, channels_last)
