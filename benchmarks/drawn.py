"""Models that nobody has tuned for, drawn by a seed from four libraries. Their weights are random.

A model is named KIND/NAME/MODE, such as state-space/mamba/train. It has the widths of its library's
default configuration, and fewer layers if those would hold too many parameters.
"""

import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from zoo import Case, Inputs

MODES = "train", "infer"
_DEPTHS = "num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"


class Size(NamedTuple):
    """The most parameters that a model should have, and a factor for its batch and its lengths."""

    parameters: float
    factor: float

    def of(self, usual: int, least: int = 2) -> int:
        return max(round(usual * self.factor), least)


USUAL = Size(7.5e8, 1)


class Kind(NamedTuple):
    names: Callable[[], Sequence[str]]
    build: Callable[[str, Size], tuple[nn.Module, Inputs]]


def _fitted(make: Callable[..., nn.Module], depths: dict[str, int], size: Size) -> nn.Module:
    """Halves the depths until the model is small enough. Two layers may hold twice as much."""
    while True:
        with torch.device("meta"):
            count = sum(each.numel() for each in make(**depths).parameters())
        is_shallow = max(depths.values(), default=0) <= 2
        if count <= size.parameters * (1 + is_shallow):
            return make(**depths)
        if is_shallow:
            raise MemoryError(f"it has {count:,} parameters")
        depths = {name: max(each // 2, 2) for name, each in depths.items()}


def _timm_names() -> Sequence[str]:
    import timm

    return timm.list_models(exclude_filters="test_*")


def _timm(name: str, size: Size) -> tuple[nn.Module, Inputs]:
    import timm

    model = _fitted(functools.partial(timm.create_model, name), {}, size)
    shape = model.pretrained_cfg["input_size"]
    return model, (torch.randn(size.of(64 * 224**2 // shape[-1] ** 2), *shape),)


def _torchvision(package: str, batch: int, *shape: int) -> Kind:
    def names() -> Sequence[str]:
        from torchvision import models

        return models.list_models(getattr(models, package, models))

    def build(name: str, size: Size) -> tuple[nn.Module, Inputs]:
        from torchvision import models

        options = {"weights_backbone": None} if package == "segmentation" else {}
        with torch.device("cpu"):  # some work out their widths with tensors
            model = models.get_model(name, **options)
        return model.to(torch.get_default_device()), (torch.randn(size.of(batch), *shape),)

    return Kind(names, build)


def _tokens(config: Any, size: Size) -> Inputs:
    """A quarter of every second sequence is padding."""
    places = getattr(config, "max_position_embeddings", 0)  # some models skip the first few
    length, batch = size.of(504 if places in range(512, 520) else 512, 16), size.of(8)
    words = min(config.get_text_config().vocab_size, 1000)
    tokens, labels = (torch.randint(10, words, (batch, length)) for _ in range(2))
    mask = torch.arange(length) < length - length // 4 * (torch.arange(batch)[:, None] % 2)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def _sound(config: Any, size: Size) -> Inputs:
    batch = size.of(8)
    if not hasattr(config, "num_mel_bins"):
        return {"input_values": torch.randn(batch, size.of(160_000, 8000))}
    frames = 2 * getattr(config, "max_source_positions", 1500)
    return {"input_features": torch.randn(batch, config.num_mel_bins, frames)}


def _speech(config: Any, size: Size) -> Inputs:
    return _sound(config, size) | {"labels": torch.randint(4, 30, (size.of(8), size.of(64, 8)))}


def _waves(config: Any, size: Size) -> Inputs:
    channels = getattr(config, "audio_channels", 1)
    return (torch.randn(size.of(8), channels, size.of(120_000, 9600)),)


def _images(config: Any, size: Size) -> Inputs:
    side = getattr(config, "image_size", 512)
    return {"pixel_values": torch.randn(size.of(8), 3, side, side)}


def _clips(config: Any, size: Size) -> Inputs:
    side = config.image_size
    return {"pixel_values": torch.randn(size.of(4, 1), config.num_frames, 3, side, side)}


def _transformers(
    task: str, inputs: Callable[[Any, Size], Inputs], suits: Callable[[Any], bool] = bool
) -> Kind:
    """`task` follows AutoModel in the name of a class. `suits` chooses among its configurations."""

    def names() -> Sequence[str]:
        import transformers

        configs = getattr(transformers, f"AutoModel{task}")._model_mapping
        return sorted({each.model_type for each in configs.keys() if suits(each)})  # noqa: SIM118

    def build(name: str, size: Size) -> tuple[nn.Module, Inputs]:
        import transformers

        def make(**depths: int) -> nn.Module:
            config = transformers.AutoConfig.for_model(name, **depths)
            return getattr(transformers, f"AutoModel{task}").from_config(config)

        usual = vars(transformers.AutoConfig.for_model(name))
        model = _fitted(make, {each: usual[each] for each in _DEPTHS if usual.get(each)}, size)
        model.config.use_cache = False
        for each in ("pad_token_id", "decoder_start_token_id"):  # which a checkpoint would give
            setattr(model.config, each, getattr(model.config, each, None) or 0)
        return model, inputs(model.config, size)

    return Kind(names, build)


def _has(*words: str) -> Callable[[Any], bool]:
    """Whether one of a configuration's options has one of these in its name."""
    return lambda kind: any(
        word in option for option in inspect.signature(kind).parameters for word in words
    )


_has_experts, _has_states = _has("expert"), _has("state_size", "mamba", "conv_kernel", "conv_L")


def _denoising(latents: Sequence[int], words: Sequence[int], **others: int) -> Callable[..., Any]:
    """The shapes are those of one sample."""

    def inputs(size: Size) -> Inputs:
        shapes = {"hidden_states": latents, "encoder_hidden_states": words}
        shapes |= {name: [width] for name, width in others.items()}
        tensors = {name: torch.randn(size.of(2, 1), *each) for name, each in shapes.items()}
        return tensors | {"timestep": torch.full((size.of(2, 1),), 500)}

    return inputs


def _frames(size: Size) -> Inputs:
    side = size.of(256, 32)
    return (torch.randn(1, 3, 9, side, side),)


def _pictures(size: Size) -> Inputs:
    return (torch.randn(size.of(4), 3, size.of(512, 64), size.of(512, 64)),)


_AUTOENCODERS: dict[str, Callable[[Size], Inputs]] = {
    **dict.fromkeys(("AutoencoderTiny", "AutoencoderDC", "VQModel"), _pictures),
    **dict.fromkeys(
        (f"AutoencoderKL{each}" for each in ("CogVideoX", "HunyuanVideo", "LTXVideo", "Mochi")),
        _frames,
    ),
    "AutoencoderOobleck": lambda size: (torch.randn(size.of(4), 2, 2048 * size.of(64)),),
}
_DENOISERS: dict[str, Callable[[Size], Inputs]] = {
    "AuraFlowTransformer2DModel": _denoising((4, 64, 64), (256, 2048)),
    "CogVideoXTransformer3DModel": _denoising((3, 16, 60, 90), (226, 4096)),
    "SanaTransformer2DModel": _denoising((32, 32, 32), (300, 2304)),
    "SD3Transformer2DModel": _denoising((16, 64, 64), (333, 4096), pooled_projections=2048),
    "WanTransformer3DModel": _denoising((16, 8, 32, 32), (512, 4096)),
}


def _diffusers(inputs: dict[str, Callable[[Size], Inputs]]) -> Kind:
    def build(name: str, size: Size) -> tuple[nn.Module, Inputs]:
        import diffusers

        options = inspect.signature(kind := getattr(diffusers, name)).parameters.items()
        depths = {n: e.default for n, e in options if n.startswith("num") and n.endswith("layers")}
        return _fitted(kind, depths, size), inputs[name](size)

    return Kind(lambda: [*inputs], build)


KINDS = {
    "timm": Kind(_timm_names, _timm),
    "language": _transformers(
        "ForCausalLM", _tokens, lambda each: not (_has_experts(each) or _has_states(each))
    ),
    "autoencoder": _diffusers(_AUTOENCODERS),
    "torchvision": _torchvision("", 64, 3, 224, 224),
    "encoder": _transformers("ForMaskedLM", _tokens),
    "speech": _transformers("ForCTC", _sound),
    "experts": _transformers("ForCausalLM", _tokens, _has_experts),
    "segmentation": _torchvision("segmentation", 8, 3, 512, 512),
    "state-space": _transformers("ForCausalLM", _tokens, _has_states),
    "codec": _transformers("", _waves, _has("codebook_size")),
    "encoder-decoder": _transformers("ForSeq2SeqLM", _tokens),
    "video": _torchvision("video", 8, 3, 16, 224, 224),
    "denoiser": _diffusers(_DENOISERS),
    "transcription": _transformers("ForSpeechSeq2Seq", _speech),
    "dense-prediction": _transformers("ForSemanticSegmentation", _images),
    "video-transformer": _transformers("ForVideoClassification", _clips),
}


def draw(seed: int) -> Iterator[list[str]]:
    """For each kind in turn, without end: its names in a random order, each with a mode."""
    generator = random.Random(seed)
    for kind in itertools.cycle(KINDS):
        names = generator.sample(found := KINDS[kind].names(), len(found))
        mode = generator.choice(MODES)
        yield [f"{kind}/{name}/{mode}" for name in names]


def is_name(name: str) -> bool:
    kind, *rest = name.split("/")
    return kind in KINDS and len(rest) == 2 and rest[1] in MODES


def build(name: str, size: Size = USUAL, device: str = "cuda") -> Case:
    """For inference, the model and its inputs are in bfloat16."""
    kind, name, mode = name.split("/")
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = KINDS[kind].build(name, size)
    model.to(device).train(mode == "train")  # some make a parameter on the CPU regardless
    if not model.training:
        model.bfloat16()
        if isinstance(inputs, dict) and not getattr(model.config, "is_encoder_decoder", False):
            inputs.pop("labels", None)
        inputs = tree_map(lambda x: x.bfloat16() if x.is_floating_point() else x, inputs)
    return Case(model, inputs, channels_last=False)
