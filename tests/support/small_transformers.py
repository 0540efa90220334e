"""Tiny transformers of the usual libraries, each with its inputs and its number of norms."""

import pytest
import torch


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaModel(config), {"inputs_embeds": torch.randn(2, 5, 32)}, 5


def vit():
    model = pytest.importorskip("timm").create_model("test_vit", img_size=32, depth=2)
    return model, {"x": torch.randn(2, 3, 32, 32)}, 5


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "sample_size": 4}
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(num_layers=2, **sizes)
    labels = dict.fromkeys(["timestep", "class_labels"], torch.tensor([1, 2]))
    return model, {"hidden_states": torch.randn(2, 4, 4, 4), **labels}, 5
