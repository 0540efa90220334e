"""Trains and runs a small model of transformers: language_models.py NAME stock|ours RESULTS."""

import sys

import torch

from hybridops._dispatch import dispatcher
from hybridops.compat import causal_conv1d
from parity import DEVICE

ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}
SIZES = {
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 8},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": ATTENTION
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    | {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def results_of(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    shared = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
    config = AutoConfig.for_model(name, **shared, **SIZES[name])
    model = AutoModelForCausalLM.from_config(config).to(DEVICE)
    tokens = torch.randint(3, 99, (2, 21), device=DEVICE)
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.eval().generate(tokens, min_new_tokens=6, max_new_tokens=6, **options)
    return {
        "loss": loss.detach(),
        "gradients": {name: each.grad for name, each in model.named_parameters()},
        "tokens": generated.sequences,
        "logits": generated.logits,
        "problems": {type(each).__name__ for each in dispatcher.winners()},
    }


if __name__ == "__main__":
    name, side, path = sys.argv[1:]
    if side == "ours":
        assert causal_conv1d.install()
    torch.save(results_of(name), path)
