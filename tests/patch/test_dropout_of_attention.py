"""While it is traced, transformers builds masks that it otherwise skips. No draw may change."""

import pytest
import torch

from parity import DEVICE
from routines import assert_as_stock

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("full_precision")]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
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
