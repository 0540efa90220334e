"""`patch` on trained models, whose values are far from those of a random start."""

import copy

import pytest
import torch

import hybridops
from parity import DEVICE, assert_ran

pytestmark = [pytest.mark.portable, pytest.mark.long, pytest.mark.usefixtures("full_precision")]


def pretrained(kind, name):
    transformers = pytest.importorskip("transformers")
    try:
        return getattr(transformers, kind).from_pretrained(name).to(DEVICE).eval()
    except OSError as error:
        pytest.skip(f"the weights of {name} cannot be had: {error}")


def detr():
    model = pretrained("DetrForObjectDetection", "facebook/detr-resnet-50")
    return model, {"pixel_values": torch.randn(1, 3, 32, 64)}, ("logits", "pred_boxes")


def whisper():
    """It is cut to hear less than a second, in the place of thirty."""
    model = pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")
    encoder, positions = model.model.encoder, 24
    table = encoder.embed_positions.weight[:positions]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(table)
    encoder.config.max_source_positions = positions
    tokens = torch.tensor([[model.config.decoder_start_token_id, 50259, 50359]])
    inputs = {"input_features": torch.randn(1, 80, 2 * positions), "decoder_input_ids": tokens}
    return model, inputs, ("logits",)


@pytest.mark.parametrize("make", [detr, whisper])
@torch.no_grad()
def test_the_kernels_give_stocks_results(backend, launches, make):
    plain, inputs, names = make()
    inputs = {name: each.to(DEVICE) for name, each in inputs.items()}
    patched, found, due = hybridops.patch(copy.deepcopy(plain)), {}, plain(**inputs)
    patched.register_forward_hook(lambda _, __, output: found.update(output))
    sites = hybridops.patch_report(patched, **inputs).sites
    for name in names:
        torch.testing.assert_close(found[name], due[name], atol=1e-3, rtol=1e-4)
    assert launches
    assert_ran(launches, backend, directions=["forward"] * (make is detr))  # its resizes
    norms = [site.kernel for site in sites if site.op == "layer_norm"]
    assert len(norms) > 20
    assert all(norms)
