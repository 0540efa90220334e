"""Finds the lines of a file that are closest to a question, with and without `hybridops.patch`.

pip install transformers
python examples/sentence_embedding.py sentence-transformers/all-MiniLM-L6-v2 README.md "Which GPUs?"
"""

import argparse
import time
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import hybridops
from text_files import lines_of

BATCH, PASSES = 32, 6


def embed(model: Any, tokens: Any) -> torch.Tensor:
    """The mean over each line's tokens, with a length of 1."""
    states, mask = model(**tokens).last_hidden_state, tokens["attention_mask"]
    return F.normalize((states.float() * mask[..., None]).sum(1), dim=-1)


def embed_all(name: str, model: Any, batches: list[Any]) -> torch.Tensor:
    for _ in range(PASSES if model.device.type == "cuda" else 1):
        hybridops.finish_tuning()  # only for the timing: embedding need not wait
        began = time.perf_counter()
        vectors = torch.cat([embed(model, each) for each in batches]).cpu()
    print(f"{name}: {1e3 * (time.perf_counter() - began):.1f} ms for {len(vectors)} lines")
    return vectors


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("text", help="a file with one sentence on each line")
    parser.add_argument("question")
    options = parser.parse_args()
    try:
        lines = [options.question, *lines_of(options.text)]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    has_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if has_gpu else ("cpu", torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModel.from_pretrained(options.model, dtype=dtype).to(device)
    groups = (lines[start : start + BATCH] for start in range(0, len(lines), BATCH))
    batches = [
        tokenizer(each, padding=True, truncation=True, return_tensors="pt").to(device)
        for each in groups
    ]
    expected = embed_all("eager", model, batches)
    vectors = embed_all("patched", hybridops.patch(model), batches)
    print(f"the least cosine between the two is {(vectors * expected).sum(1).min():.4f}")
    for score, place in zip(*(vectors[1:] @ vectors[0]).topk(min(3, len(lines) - 1)), strict=True):
        print(f"{score:.3f}  {lines[1 + place]}")


if __name__ == "__main__":
    main()
