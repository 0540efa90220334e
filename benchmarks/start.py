"""Times the first step in new processes: eager, and then ours on an empty and on a warm cache.

python benchmarks/start.py group_norm resnet50@96 sd-decoder --cores 16 --cores 4
python benchmarks/start.py resnet50@96 --steady 90
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import hybridops
import models
import zoo

CACHES = "HYBRIDOPS_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR"
# After a steady run, a step's time is the median of so many rounds of so many steps.
ROUNDS, STEPS = 21, 8


def _first_step(name: str, is_ours: bool) -> Callable[[], Callable[[], None]]:
    """What makes the step. For us that includes `patch`."""
    if name != "group_norm":
        name, _, batch = name.partition("@")
        options = zoo.CASES.get(name, {"name": name}) | ({"batch": int(batch)} if batch else {})
        model, inputs, _ = zoo.build(**options)
        return lambda: models.as_step(hybridops.patch(model) if is_ours else model, inputs)
    x = torch.randn(12, 320, 48, 48, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight, bias = (x.new_ones(320).requires_grad_() for _ in range(2))

    def step() -> None:
        if is_ours:
            y = hybridops.group_norm(x, 32, weight, bias, activation="silu")
        else:
            y = F.silu(F.group_norm(x, 32, weight, bias))
        y.sum().backward()

    return lambda: step


def _measure(name: str, is_ours: bool, steady: float, finishes: bool) -> None:
    """Prints its times. Then, for each line that it reads, it times one more round."""
    make = _first_step(name, is_ours)
    torch.cuda.synchronize()
    began = time.perf_counter()
    step = make()
    models.seconds(step)
    first, later = time.perf_counter() - began, []
    while time.perf_counter() < began + first + steady:
        later.append(models.seconds(step))
    if finishes:
        hybridops.finish_tuning()
    print(json.dumps({"first": first, "later": later}), flush=True)
    for _ in sys.stdin:
        print(models.seconds(step, STEPS), flush=True)


@contextlib.contextmanager
def _apart(cache: str, cores: int, *arguments: Any, mode: str = "1") -> Iterator[dict[str, Any]]:
    """The times of a new process, and a function that has it time another round."""

    def ask() -> float:
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    variables = {name: os.path.join(cache, name) for name in CACHES} | {"HYBRIDOPS_AUTOTUNE": mode}
    with subprocess.Popen(
        [sys.executable, __file__, "--child", json.dumps(arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
        preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]),
    ) as child:
        yield json.loads(child.stdout.readline()) | {"ask": ask}


def first_steps(name: str, cores: int, warms: bool) -> None:
    ways = {"eager": ("eager", False, False), "empty cache": ("ours", True, warms)}
    ways |= {"warm cache": ("ours", True, False)} if warms else {}
    figures = []
    with tempfile.TemporaryDirectory() as cache:
        for way, (folder, is_ours, finishes) in ways.items():
            with _apart(f"{cache}/{folder}", cores, name, is_ours, 0, finishes) as found:
                figures.append(f"{way} {found['first']:.2f} s")
    print(f"{name}, {cores} cores: {', '.join(figures)}", flush=True)


def steady_steps(name: str, cores: int, seconds: float) -> None:
    """The process under `wait` finds the kernels compiled, so that none is late for its trial.

    The two then take turns, so that a drift of the machine's speed reaches both.
    """
    with (
        tempfile.TemporaryDirectory() as cache,
        _apart(f"{cache}/cold", cores, name, True, seconds, False) as cold,
    ):
        shutil.copytree(f"{cache}/cold", f"{cache}/wait", ignore=shutil.ignore_patterns("tuning"))
        with _apart(f"{cache}/wait", cores, name, True, 1, False, mode="wait") as waiting:
            rounds = [(cold["ask"](), waiting["ask"]()) for _ in range(ROUNDS)]
    later, tenths = cold["later"], collections.defaultdict(list)
    for end, taken in zip(itertools.accumulate(later), later, strict=True):
        tenths[end // 10].append(1e3 * taken)
    medians = " ".join(f"{statistics.median(each):.1f}" for each in tenths.values())
    ours, due = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
    print(
        f"{name}, {cores} cores: the first step takes {cold['first']:.1f} s, and the longest after "
        f"it {max(later):.2f} s.\n  The median step of each 10 s, in ms: {medians}\n"
        f"  Then a step takes {ours:.2f} ms, and {due:.2f} ms under HYBRIDOPS_AUTOTUNE=wait.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", help="group_norm; or a MODEL of suite.py or models.py, or MODEL@BATCH"
    )
    parser.add_argument("--cores", type=int, action="append", help="only the first gets a warm run")
    parser.add_argument("--steady", type=float, metavar="SECONDS", help="go on training instead")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if options.child:
        return _measure(*options.child)
    print(torch.cuda.get_device_name(), flush=True)
    for name in options.names:
        for place, cores in enumerate(options.cores or [len(os.sched_getaffinity(0))]):
            if options.steady:
                steady_steps(name, cores, options.steady)
            else:
                first_steps(name, cores, warms=place == 0)


if __name__ == "__main__":
    main()
