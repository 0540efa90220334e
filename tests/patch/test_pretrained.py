"""`patch` on small checkpoints, whose weights have the outliers that random ones lack."""

import copy

import pytest
import torch

import hybridops
from compiling import assert_near
from parity import DEVICE
from routines import gradients
from zoos import pretrained

pytestmark = [pytest.mark.usefixtures("full_precision"), pytest.mark.long]
LINES = ["The cat sleeps on the sofa.", "Prices rose."]


def load(kind, name, **options):
    return getattr(pytest.importorskip("transformers"), kind).from_pretrained(
        pretrained(name), **options
    )


def assert_as_stock(routine, model):
    found = [routine(each.to(DEVICE)) for each in (hybridops.patch(copy.deepcopy(model)), model)]
    assert_near(*found, 1e-3)


def test_a_sentence_encoder(programs):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = load("AutoTokenizer", name)(LINES, padding=True, return_tensors="pt").to(DEVICE)
    with torch.no_grad():
        assert_as_stock(lambda model: model(**tokens).last_hidden_state, load("AutoModel", name))
    assert len(programs) == 1


def test_a_language_model_and_its_gradients(programs):
    def routine(model):
        logits = model(ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
        return logits, gradients(model)

    name = "distilbert/distilgpt2"
    ids = load("AutoTokenizer", name)(LINES[:1], return_tensors="pt").input_ids.to(DEVICE)
    model = load("AutoModelForCausalLM", name).requires_grad_(False)
    model.transformer.h[0].requires_grad_()  # all gradients would take the interpreter minutes
    assert_as_stock(routine, model)
    assert programs


@torch.no_grad()
def test_a_speech_models_decoder(programs):
    model = load("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny").to(DEVICE)
    heard = model.model.encoder(torch.randn(1, 80, 3000, device=DEVICE)).last_hidden_state[:, :16]
    ids = torch.tensor([[50258, 50259, 50359]], device=DEVICE)
    assert_as_stock(
        lambda each: each(encoder_outputs=(heard,), decoder_input_ids=ids).logits, model
    )
    assert programs


def test_a_classifier(programs):
    name = pretrained("timm/resnet18.a1_in1k")
    model = pytest.importorskip("timm").create_model(f"hf_hub:{name}", pretrained=True)
    x = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        assert_as_stock(lambda each: each(x.to(DEVICE)), model.eval())
    assert len(programs) == 1
