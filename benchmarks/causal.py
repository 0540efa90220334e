"""Measures the stand-in for causal_conv1d: packed sequences, a step of decoding, and models.

Transformers chooses its convolution at import, so each side of each model has a process.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base import settings
from hybridops._base.workload import Instance
from hybridops.compat import causal_conv1d
from hybridops.tune import bench
from hybridops.tune.timing import Timer, wall_microseconds

_ON_GPU: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 2048}
_MODELS: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 32, "head_dim": 64, "state_size": 16, "n_groups": 1, "chunk_size": 32},
    "lfm2": _ATTENTION | {"layer_types": ["conv"] * 3 + ["full_attention"]},
    "qwen3_next": _ATTENTION | {"mlp_only_layers": [0, 1, 2, 3]},
}
_NEW_TOKENS = 32


def _wall(call: Callable[[], object], repeats: int) -> float:
    for _ in range(4):
        call()
    return statistics.median(wall_microseconds(call, repeats, 1) for _ in range(5))


def _packed() -> None:
    """The shape of dw-4-last, with sequences of 16 to 512 tokens."""
    x = torch.randn(8, 2048, 4096, **_ON_GPU).mT
    weight, bias = (torch.randn(4096, *each, **_ON_GPU).requires_grad_() for each in ((4,), ()))
    lengths = torch.randint(16, 512, (128,), generator=torch.Generator().manual_seed(0))
    ids = torch.repeat_interleave(lengths)[: 8 * 2048].view(8, -1).int().cuda()
    for name, seq_idx in (("whole", None), ("with seq_idx", ids)):
        options = {"weight": weight, "bias": bias, "seq_idx": seq_idx, "activation": "silu"}
        model: Any = functools.partial(causal_conv1d.causal_conv1d_fn, **options)
        instance = Instance(model, model, x, (weight, bias), ())
        calls = [bench.as_call(model, instance, backward) for backward in (False, True)]
        print(
            name, *(f"{Timer().device_microseconds(each):.1f}" for each in calls), "us of the GPU"
        )


def _stock_update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, _: str) -> Tensor:
    joined = torch.cat((state, x), -1)
    state.copy_(joined[..., 1:])
    return F.silu(F.conv1d(joined, weight[:, None], bias, groups=len(weight))[..., -1:])


def _update() -> None:
    for batch in (1, 64):
        shapes = (batch, 4096, 1), (batch, 4096, 4), (4096, 4), (4096,)
        given = *(torch.randn(each, **_ON_GPU) for each in shapes), "silu"
        functions: Any = causal_conv1d.causal_conv1d_update, _stock_update
        ours, stock = (_wall(functools.partial(each, *given), 200) for each in functions)
        print(f"update of {batch}: {ours:.1f} us of wall time, and PyTorch's {stock:.1f}")


def _time_model(name: str) -> list[float]:
    """Milliseconds of a training step, and of a generated token."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 1024, "hidden_size": 1024, "num_hidden_layers": 4} | _MODELS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes)).to(**_ON_GPU)
    tokens = torch.randint(3, 1024, (8, 1024), device="cuda")
    step = _wall(lambda: model(tokens, labels=tokens, use_cache=False).loss.backward(), 2)
    counts = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    generation = _wall(functools.partial(model.eval().generate, tokens[:, :16], **counts), 1)
    return [step / 1e3, generation / 1e3 / _NEW_TOKENS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", nargs="?", choices=("stock", "ours"), help="time only the models")
    if side := parser.parse_args().side:
        if side == "ours":
            causal_conv1d.install(force=True)
        print(json.dumps({name: _time_model(name) for name in _MODELS}))
        return
    print(torch.cuda.get_device_name())
    _packed()
    _update()
    for side in ("stock", "ours"):
        output = subprocess.check_output([sys.executable, __file__, side])
        for name, (step, token) in json.loads(output.splitlines()[-1]).items():
            print(f"{name}, {side}: {step:.1f} ms a training step, {token:.2f} ms a token")


if __name__ == "__main__":
    with settings.waiting():
        main()
