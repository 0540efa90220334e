"""While it is traced, transformers builds masks that it otherwise skips. No draw may change."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hybridops
from hybridops._runtime import torch_private
from parity import DEVICE
from routines import assert_as_stock

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("full_precision")]
OTHERS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
NARROW = {"any": None, "no-cudnn": OTHERS}


@pytest.fixture(params=["float32", *(pytest.param(e, marks=pytest.mark.gpu) for e in NARROW)])
def dtype(request):
    with sdpa_kernel(NARROW[request.param]) if NARROW.get(request.param) else nullcontext():
        yield torch.bfloat16 if request.param in NARROW else torch.float32


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_seed_gives_stocks_dropout(programs, family, has_mask, dtype):
    transformers = pytest.importorskip("transformers")

    def make():
        sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
        rates = {"attn_pdrop": 0.5, "attention_probs_dropout_prob": 0.5, "initializer_range": 0.2}
        config = transformers.AutoConfig.for_model(family, vocab_size=32, **sizes, **rates)
        config.intermediate_size, config.use_cache = 32, False
        return transformers.AutoModel.from_config(config, dtype=dtype).train()

    def embedding(model):
        ids = torch.arange(16, device=DEVICE).view(2, 8)
        yield model(ids, attention_mask=torch.ones_like(ids) if has_mask else None)[0]

    assert_as_stock(embedding, make, 1e-3 if dtype == torch.float32 else 0.15)
    assert programs


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_mask_that_would_change_the_kernel_is_built_by_the_stock_code(
    kernels, monkeypatch, has_mask
):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(torch_private, "mask_changes_attention", lambda *_: True)
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = hybridops.patch(transformers.BertModel(config).to(DEVICE))
    ids = torch.arange(16, device=DEVICE).view(2, 8)
    report = hybridops.patch_report(model, ids, (ids < 14).long() if has_mask else None)
    assert ("encoder" if has_mask else "") in [each.name for each in report.graphs]
