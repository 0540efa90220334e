"""Times whole models: eager, patched, compiled, and both. It needs torchvision and diffusers.

python benchmarks/models.py resnet50 --compile
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import hybridops

LAYOUTS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
WARM_UP, ROUNDS, STEPS = 4, 7, 5


def build(name: str, batch: int | None, layout: str) -> tuple[torch.nn.Module, torch.Tensor]:
    if name == "decoder":
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        from stable_diffusion_decoding import random_vae

        model = random_vae().decoder.eval().bfloat16().requires_grad_(False)
        x = torch.randn(batch or 4, 4, 64, 64, dtype=torch.bfloat16)
    else:
        if name.startswith("timm/"):
            from timm import create_model
        else:
            from torchvision.models import get_model as create_model

        model = create_model(name.removeprefix("timm/"))
        x = torch.randn(batch or 256, 3, 224, 224)
    order = LAYOUTS[layout]
    return model.to("cuda", memory_format=order), x.to("cuda", memory_format=order)


def as_step(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], None]:
    parameters = list(model.parameters())

    def train() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        for each in parameters:
            each.grad = None

    def decode() -> None:
        with torch.no_grad():
            model(x)

    return train if model.training else decode


def seconds(step: Callable[[], None], count: int = 1) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def peak_mebibytes(step: Callable[[], None]) -> float:
    """Above what the models and the input take."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def compare(model: torch.nn.Module, x: torch.Tensor, compiles: bool) -> None:
    models = {"eager": model, "patched": hybridops.patch(copy.deepcopy(model))}
    if compiles:
        models |= {
            f"{name}, compiled": torch.compile(each, fullgraph=True, dynamic=False)
            for name, each in models.items()
        }
    steps = {name: as_step(each, x) for name, each in models.items()}
    for step in steps.values():
        step()
        hybridops.finish_tuning()
        seconds(step, WARM_UP)
    rounds = [[seconds(step, STEPS) for step in steps.values()] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for (name, step), taken in zip(steps.items(), times, strict=True):
        speed = f"{1e3 * taken:.1f} ms, {times[0] / taken:.2f} x eager"
        print(f"  {name}: {speed}, peak {peak_mebibytes(step):.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", help="decoder, for Stable Diffusion's; torchvision's NAME; timm/NAME"
    )
    parser.add_argument("--batch", type=int)
    parser.add_argument("--layout", choices=LAYOUTS, default="channels_last")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    torch.backends.cudnn.benchmark = True
    model, x = build(options.model, options.batch, options.layout)
    print(torch.cuda.get_device_name(), options.model, tuple(x.shape), options.layout, flush=True)
    compare(model, x, options.compile)


if __name__ == "__main__":
    main()
