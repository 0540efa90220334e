"""`patch` on the speech models of transformers, and on the models of diffusers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from zoos import assert_stays_right, sampled

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.usefixtures("full_precision")]
SAMPLE = {"Wav2Vec2ConformerModel", "SpeechT5HifiGan", "AutoencoderDC"}


def from_sound(model, x):
    """These want a leaf, and draw their masks from NumPy."""
    np.random.seed(0)
    return model(x.detach())


def encoding(model, x):
    return model.encoder(x)


def coding(model, x):
    return model.decoder(model.encoder(x))


def by_the_mode(model, x):
    return model.decode(model.encode(x).latent_dist.mode())


def denoising(model, x):
    return model(x, torch.tensor([5, 700]))


def prompted(model, x):
    return model(x, timestep=torch.tensor([5, 700]), encoder_hidden_states=x.new_ones(2, 3, 8))


LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
WAVES = LAYERS | {
    "conv_dim": (16, 16, 16),
    "conv_stride": (5, 2, 2),
    "conv_kernel": (10, 3, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
VIDEO = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}
HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 12}

# By class: the shape of an input, how the model is called, and its configuration.
SPEECH = {
    f"{name}Model": ((2, 800), from_sound, WAVES)
    for name in ("Wav2Vec2", "Wav2Vec2Conformer", "Hubert", "WavLM", "Data2VecAudio", "SEW")
} | {
    "Wav2Vec2BertModel": ((2, 40, 160), from_sound, LAYERS),
    "ParakeetEncoder": ((2, 64, 80), None, LAYERS | {"subsampling_conv_channels": 16}),
    "WhisperModel": ((2, 80, 40), encoding, {"d_model": 48, "max_source_positions": 20}),
    "Speech2TextModel": ((2, 40, 80), encoding, {"d_model": 32, "encoder_layers": 2}),
    "ASTModel": ((2, 64, 128), None, LAYERS | {"max_length": 64}),
    "EncodecModel": ((2, 1, 1280), coding, {"num_filters": 4, "norm_type": "time_group_norm"}),
    "DacModel": ((2, 1, 2048), coding, {"encoder_hidden_size": 4, "decoder_hidden_size": 32}),
    "SpeechT5HifiGan": ((2, 8, 80), None, {"upsample_initial_channel": 32}),
}
DIFFUSION = {
    "AutoencoderTiny": ((2, 3, 32, 32), coding, {}),
    "AsymmetricAutoencoderKL": ((2, 3, 16, 16), by_the_mode, {}),
    "AutoencoderKLCogVideoX": ((1, 3, 5, 32, 32), by_the_mode, VIDEO),
    "AutoencoderKLHunyuanVideo": ((1, 3, 5, 32, 32), by_the_mode, VIDEO),
    "AutoencoderDC": (
        (2, 3, 16, 16),
        None,
        {"latent_channels": 4, "attention_head_dim": 4}
        | {
            f"{side}_{option}": value
            for side in ("encoder", "decoder")
            for option, value in (
                ("block_types", ("ResBlock", "EfficientViTBlock")),
                ("block_out_channels", (8, 8)),
                ("layers_per_block", (1, 1)),
                ("qkv_multiscales", ((), (5,))),
            )
        },
    ),
    "UNet1DModel": ((2, 2, 512), denoising, {"extra_in_channels": 64}),
    "UNet2DModel": (
        (2, 3, 16, 16),
        denoising,
        {"block_out_channels": (32, 32, 32, 32), "resnet_time_scale_shift": "scale_shift"},
    ),
    "UNet3DConditionModel": (
        (2, 4, 2, 8, 8),
        prompted,
        VIDEO | {"cross_attention_dim": 8, "attention_head_dim": 4},
    ),
    "WanTransformer3DModel": ((2, 16, 2, 8, 8), prompted, HEADS | {"text_dim": 8, "ffn_dim": 32}),
}


class Calling(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        found = tree_leaves(self.call(self.model, x) if self.call else self.model(x))
        return [each for each in found if torch.is_tensor(each) and each.is_floating_point()]


@pytest.mark.parametrize("name", sampled(SPEECH, SAMPLE))
def test_speech(programs, name):
    kind = getattr(pytest.importorskip("transformers"), name)
    shape, call, options = SPEECH[name]
    assert_stays_right(Calling(kind(kind.config_class(**options)), call), shape)
    assert programs


@pytest.mark.parametrize("name", sampled(DIFFUSION, SAMPLE))
def test_diffusion(programs, name):
    shape, call, options = DIFFUSION[name]
    assert_stays_right(
        Calling(getattr(pytest.importorskip("diffusers"), name)(**options), call), shape
    )
    assert programs
