"""Times and checks whole models in one run: eager, patched and compiled, from their first step on.

python benchmarks/suite.py --jobs 3 --json models.json
python benchmarks/suite.py --draw 16 --seed 1   # models that nobody has tuned for

Each contender has a process of its own, whose caches are empty. Nothing else runs while one is
timed, except that the first steps under torch.compile of `--jobs` models run at once. It runs in
its default mode and with its CUDA graphs, and the faster of the two counts.
"""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

import drawn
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
CONTENDERS = "eager", "patched", "compiled"
# The last two are the modes of torch.compile.
_WAYS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "patched": hybridops.patch,
    "default": lambda model: torch.compile(model, dynamic=False),
    "reduce-overhead": lambda model: torch.compile(model, dynamic=False, mode="reduce-overhead"),
}

# What one contender's process holds.
_held: dict[str, Any] = {}


def _build(name: str, cache: str, tunes: bool) -> str:
    os.environ["HYBRIDOPS_AUTOTUNE"] = str(int(tunes))
    os.environ.update({each: os.path.join(cache, each) for each in start.CACHES})
    _held["case"] = zoo.build(**CASES[name]) if name in CASES else drawn.build(name)
    return torch.cuda.get_device_name()


def _first_step(way: str) -> float:
    def begin() -> None:
        _held["step"] = models.as_step(_WAYS[way](model), inputs)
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


def _errors() -> dict[str, float]:
    return models.errors(*_held["case"][:2])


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


def _row(process: dict[str, ProcessPoolExecutor], first: dict[str, float]) -> dict[str, Any]:
    """The wall times of one model, for those ways that have taken their first step."""
    for way in first:
        process[way].submit(_settle).result()
        process[way].submit(torch.cuda.empty_cache).result()
    walls = zip(first, _walls([process[way] for way in first]), strict=True)
    return {way: {"wall_ms": wall, "first_s": first[way]} for way, wall in walls}


def _with_the_better_mode(row: dict[str, Any]) -> dict[str, Any]:
    modes = [row.pop(way) | {"mode": way} for way in [*row] if way not in CONTENDERS]
    return row | {"compiled": min(modes, key=lambda each: each["wall_ms"])} if modes else row


def measure(names: Sequence[str], tuned: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The GPU's name, and the figures by model and contender. One that fails has none."""
    pairs = [(name, way) for way in _WAYS for name in names]
    with tempfile.TemporaryDirectory() as cache, _processes(len(pairs)) as started:
        process = dict(zip(pairs, started, strict=True))
        built = [
            process[n, w].submit(_build, n, os.path.join(cache, n, w), n in tuned) for n, w in pairs
        ]
        (gpu,) = {each.result() for each in built}
        steps = {}
        for name, way in pairs:
            steps[name, way] = process[name, way].submit(_first_step, way)
            if way in CONTENDERS:
                wait([steps[name, way]])
        first: dict[str, dict[str, float]] = {name: {} for name in names}
        for (name, way), step in steps.items():
            if error := step.exception():
                print(f"{name} fails ({way}): {error!r:.300}", flush=True)
            else:
                first[name][way] = step.result()
        rows = {n: _row({w: process[n, w] for w in _WAYS}, first[n]) for n in names}
        wait([each.submit(_load_profiler) for each in process.values()])
        for name, way in (each for each in pairs if each[1] in rows[each[0]]):
            rows[name][way] |= process[name, way].submit(_on_the_device).result()
            if way == "patched":
                rows[name][way] |= process[name, way].submit(_errors).result()
    return gpu, {name: _with_the_better_mode(row) for name, row in rows.items()}


def _first_that_runs(names: Iterable[str]) -> str | None:
    """Not every model has defaults that fit together, or takes the inputs of its kind."""
    for name in names:
        try:
            models.run(*drawn.build(name)[:2])
        except Exception as error:
            print(f"{name} is left out, as stock fails: {error!r:.200}", flush=True)
        else:
            return name
    return None


def draw(count: int, seed: int, jobs: int) -> list[str]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
        found = pool.map(_first_that_runs, itertools.islice(drawn.draw(seed), count))
        return [each for each in found if each]


def _is_wrong(row: dict[str, Any]) -> bool:
    figures = row.get("patched", {"output_error": math.inf})
    return any(figures.get(f"{e}_error", 0) > models.MOST_ERROR for e in ("output", "gradient"))


def summary(rows: dict[str, Any]) -> str:
    """A table in Markdown: wall ms / kernel ms (first step). Then the gains, and any faults."""
    lines = [f"| model | {' | '.join(CONTENDERS)} |", "|---" * (1 + len(CONTENDERS)) + "|"]
    cell = "{wall_ms:.1f} / {device_ms:.1f} ({first_s:.1f} s)"
    for name, row in rows.items():
        cells = (cell.format(**row[c]) if c in row else "fails" for c in CONTENDERS)
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    lines.append("")
    for peer in ("eager", "compiled"):
        both = {name: row for name, row in rows.items() if {peer, "patched"} <= row.keys()}
        if gains := {
            n: row[peer]["wall_ms"] / row["patched"]["wall_ms"] for n, row in both.items()
        }:
            mean, least = statistics.geometric_mean(gains.values()), min(gains, key=gains.get)
            lines.append(
                f"Patched is {mean:.2f} times as fast as {peer}, and at least {gains[least]:.2f}, "
                f"on {least}."
            )
    wrong = [name for name, row in rows.items() if _is_wrong(row)]
    return "\n".join([*lines, f"Patched is wrong on {', '.join(wrong) or 'none'}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = f"by default all of {', '.join(CASES)}; or KIND/NAME/MODE, as a draw prints them"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--draw", type=int, default=0, metavar="COUNT", help="add drawn models")
    parser.add_argument("--seed", type=int, default=0, help="that of the draw")
    parser.add_argument("--jobs", type=int, default=1, help="how many models compile at once")
    parser.add_argument("--json", type=Path, help="write the figures, after each group of models")
    parser.add_argument("--tune", nargs="*", help="only these models are tuned")
    options = parser.parse_args()
    given = (*options.names, *(options.tune or ()))
    if unknown := [name for name in given if not (name in CASES or drawn.is_name(name))]:
        parser.error(f"there is no model named {unknown[0]}")
    if options.jobs < 1 or options.draw < 0:
        parser.error("--jobs must be at least 1, and --draw at least 0")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    names = options.names + (draw(options.draw, options.seed, options.jobs) if options.draw else [])
    names = [*dict.fromkeys(names if names or options.draw else CASES)]
    tuned = [name for name in names if options.tune is None or name in options.tune]
    report = {"torch": torch.__version__, "jobs": options.jobs, "tuned": tuned, "models": {}}
    for place in range(0, len(names), options.jobs):
        report["gpu"], rows = measure(names[place : place + options.jobs], tuned)
        report["models"] |= rows
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    print(report.get("gpu"), summary(report["models"]), sep="\n\n")
    sys.exit(any(map(_is_wrong, report["models"].values())))


if __name__ == "__main__":
    main()
