"""Times the whole models in one run: eager, patched and compiled, from their first step on.

python benchmarks/suite.py --jobs 3 --json models.json

Each contender has a process of its own, whose caches are empty. Nothing else runs while one is
timed, except that the first steps under torch.compile of `--jobs` models run at once.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import hybridops
import models
import start
import zoo

# The arguments of `zoo.build`.
CASES: dict[str, dict[str, Any]] = {
    "resnet50": {"name": "resnet50"},
    "resnet50-16": {"name": "resnet50", "batch": 16},
    "resnet50-infer": {"name": "resnet50", "inference": True},
    "efficientnet-b0": {"name": "efficientnet_b0"},
    "mobilenet-v3": {"name": "timm/mobilenetv3_large_100"},
    "convnext-tiny": {"name": "timm/convnext_tiny", "batch": 128},
    "resnet50-1": {"name": "resnet50", "batch": 1, "channels_last": False, "inference": True},
    "resnet50-plain": {"name": "resnet50", "batch": 128, "channels_last": False},
    "densenet121": {"name": "densenet121", "batch": 128},
    "sd-unet-2": {"name": "sd-unet", "batch": 2, "channels_last": False},
    "bert-finetune": {"name": "bert"},
    "minilm-embed": {"name": "minilm"},
} | {
    name: {"name": name}
    for name in (
        "detection-fpn",
        "unet3d",
        "conformer",
        "sd-decoder",
        "sd-unet",
        "ddpm",
        "wan-decoder",
        "flux",
        "darknet",
        "vocoder",
    )
}
# The host sets their pace, so torch.compile is better with its CUDA graphs.
WITH_GRAPHS = "resnet50-16", "resnet50-1", "sd-unet-2", "bert-finetune", "minilm-embed"
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "patched": hybridops.patch,
    "compiled": lambda model: torch.compile(model, dynamic=False, mode=_held["mode"]),
}

# What one contender's process holds.
_held: dict[str, Any] = {}


def _build(name: str, cache: str, tunes: bool) -> str:
    os.environ["HYBRIDOPS_AUTOTUNE"] = str(int(tunes))
    os.environ.update({each: os.path.join(cache, each) for each in start.CACHES})
    _held["mode"] = "reduce-overhead" if name in WITH_GRAPHS else None
    _held["case"] = zoo.build(**CASES[name])
    return torch.cuda.get_device_name()


def _first_step(contender: str) -> float:
    def begin() -> None:
        _held["step"] = models.as_step(CONTENDERS[contender](model), inputs)
        _held["step"]()

    model, inputs, _ = _held["case"]
    seconds = models.seconds(begin)
    torch.cuda.empty_cache()
    return seconds


def _settle() -> None:
    hybridops.finish_tuning()
    models.seconds(_held["step"], models.WARM_UP)


def _round() -> float:
    return 1e3 * models.seconds(_held["step"], models.STEPS)


def _load_profiler() -> None:
    """That takes seconds, and may slow later launches."""
    models.kernel_milliseconds(lambda: torch.ones(1, device="cuda"), count=1)


def _on_the_device() -> dict[str, float]:
    found = {"device_ms": sum(models.kernel_milliseconds(_held["step"]).values())}
    found["peak_mib"] = models.peak_mebibytes(_held["step"])
    torch.cuda.empty_cache()
    return found


def _walls(processes: Sequence[ProcessPoolExecutor]) -> list[float]:
    """They take turns, so that a change in the machine's load meets them all."""
    rounds = [[each.submit(_round).result() for each in processes] for _ in range(models.ROUNDS)]
    for each in processes:
        each.submit(torch.cuda.empty_cache).result()
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@contextlib.contextmanager
def _processes(count: int) -> Iterator[list[ProcessPoolExecutor]]:
    """New processes that end together, because one that has compiled takes seconds to exit."""
    spawn = multiprocessing.get_context("spawn")
    started = [ProcessPoolExecutor(1, spawn) for _ in range(count)]
    try:
        yield started
    finally:
        with ThreadPoolExecutor(count) as threads:
            [*threads.map(ProcessPoolExecutor.shutdown, started)]


def measure(names: Sequence[str], tuned: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The GPU's name, and the figures by model and contender."""
    pairs = [(name, contender) for name in names for contender in CONTENDERS]
    with tempfile.TemporaryDirectory() as cache, _processes(len(pairs)) as started:
        process = dict(zip(pairs, started, strict=True))
        built = [
            process[n, c].submit(_build, n, os.path.join(cache, n, c), n in tuned) for n, c in pairs
        ]
        (gpu,) = {each.result() for each in built}
        first = {}
        for name, contender in sorted(pairs, key=lambda pair: [*CONTENDERS].index(pair[1])):
            first[name, contender] = process[name, contender].submit(_first_step, contender)
            if contender != "compiled":
                first[name, contender].result()
        seconds = {pair: each.result() for pair, each in first.items()}
        for each in process.values():
            each.submit(_settle).result()
            each.submit(torch.cuda.empty_cache).result()
        walls = [ms for name in names for ms in _walls([process[name, c] for c in CONTENDERS])]
        for loading in [each.submit(_load_profiler) for each in process.values()]:
            loading.result()
        rows: dict[str, Any] = {name: {} for name in names}
        for (name, contender), wall in zip(pairs, walls, strict=True):
            found = process[name, contender].submit(_on_the_device).result()
            rows[name][contender] = {"wall_ms": wall, **found, "first_s": seconds[name, contender]}
    return gpu, rows


def summary(rows: dict[str, Any]) -> str:
    """A table in Markdown: wall ms / kernel ms (first step), and then the mean gains."""
    lines = [f"| model | {' | '.join(CONTENDERS)} |", "|---" * (1 + len(CONTENDERS)) + "|"]
    for name, row in rows.items():
        cells = (
            "{wall_ms:.1f} / {device_ms:.1f} ({first_s:.1f} s)".format(**row[c]) for c in CONTENDERS
        )
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    lines.append("")
    for peer in ("eager", "compiled"):
        gains = [row[peer]["wall_ms"] / row["patched"]["wall_ms"] for row in rows.values()]
        mean = statistics.geometric_mean(gains)
        lines.append(
            f"Patched is {mean:.2f} times as fast as {peer}, and at least {min(gains):.2f}."
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--jobs", type=int, default=1, help="how many models compile at once")
    parser.add_argument("--json", type=Path, help="write the figures, after each group of models")
    parser.add_argument("--tune", nargs="*", default=[*CASES], help="only these models are tuned")
    options = parser.parse_args()
    if unknown := [name for name in (*options.names, *options.tune) if name not in CASES]:
        parser.error(f"there is no model named {unknown[0]}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    names = [*dict.fromkeys(options.names or CASES)]
    report: dict[str, Any] = {"torch": torch.__version__, "jobs": options.jobs, "models": {}}
    report["tuned"] = [name for name in names if name in options.tune]
    for place in range(0, len(names), options.jobs):
        report["gpu"], rows = measure(names[place : place + options.jobs], options.tune)
        rows |= report["models"]
        report["models"] = {name: rows[name] for name in CASES if name in rows}
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    print(report["gpu"], summary(report["models"]), sep="\n\n")


if __name__ == "__main__":
    main()
