"""Times the first step in new processes: eager, and then ours on an empty and on a warm cache.

python benchmarks/start.py group_norm resnet50@96 sd-decoder --cores 16 --cores 4
python benchmarks/start.py resnet50@96 --steady 90
"""

import argparse
import collections
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import hybridops
import models
import zoo

CACHES = "HYBRIDOPS_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
# A steady run's time for a step is the median of its last so many.
LAST_STEPS = 200


def _first_step(name: str, is_ours: bool) -> Callable[[], Callable[[], None]]:
    """What makes the step. For us that includes `patch`."""
    if name != "group_norm":
        name, _, batch = name.partition("@")
        model, inputs, _ = zoo.build(name, int(batch or 0), channels_last=True)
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


def _measure(name: str, is_ours: bool, steady: float, finishes: bool) -> dict[str, Any]:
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
    device = steady and sum(models.kernel_milliseconds(step, 10).values())
    return {"first": first, "later": later, "device": device}


def _apart(cache: str, cores: int, *arguments: Any, mode: str = "1") -> dict[str, Any]:
    variables = {name: os.path.join(cache, name) for name in CACHES} | {"HYBRIDOPS_AUTOTUNE": mode}
    output = subprocess.check_output(
        [sys.executable, __file__, "--child", json.dumps(arguments)],
        env=os.environ | variables,
        preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]),
    )
    return dict(json.loads(output))


def first_steps(name: str, cores: int, warms: bool) -> None:
    with tempfile.TemporaryDirectory() as cache:
        seconds = {
            "eager": _apart(f"{cache}/eager", cores, name, False, 0, False),
            "empty cache": _apart(cache, cores, name, True, 0, warms),
        }
        if warms:
            seconds["warm cache"] = _apart(cache, cores, name, True, 0, False)
    figures = ", ".join(f"{way} {found['first']:.2f} s" for way, found in seconds.items())
    print(f"{name}, {cores} cores: {figures}", flush=True)


def steady_steps(name: str, cores: int, seconds: float) -> None:
    """The run under `wait` has the kernels compiled, so that none is late for its trial."""
    with tempfile.TemporaryDirectory() as cache:
        for mode, duration in (("1", seconds), ("wait", 10)):
            found = _apart(cache, cores, name, True, duration, False, mode=mode)
            shutil.rmtree(os.path.join(cache, CACHES[0], "tuning"))
            later, usual = found["later"], statistics.median(found["later"][-LAST_STEPS:])
            print(
                f"{name}, {cores} cores, HYBRIDOPS_AUTOTUNE={mode}: the first step takes "
                f"{found['first']:.1f} s, and the longest after it {max(later):.2f} s. "
                f"The last take {1e3 * usual:.2f} ms, with {found['device']:.2f} ms of kernels."
            )
            tenths = collections.defaultdict(list)
            for end, taken in zip(itertools.accumulate(later), later, strict=True):
                tenths[end // 10].append(1e3 * taken)
            medians = " ".join(f"{statistics.median(each):.1f}" for each in tenths.values())
            print(f"  The median step of each 10 s, in ms: {medians}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", help="group_norm; or a MODEL of models.py, or MODEL@BATCH"
    )
    parser.add_argument("--cores", type=int, action="append", help="only the first gets a warm run")
    parser.add_argument("--steady", type=float, metavar="SECONDS", help="go on training instead")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if options.child:
        return print(json.dumps(_measure(*options.child)))
    print(torch.cuda.get_device_name(), flush=True)
    for name in options.names:
        for place, cores in enumerate(options.cores or [len(os.sched_getaffinity(0))]):
            if options.steady:
                steady_steps(name, cores, options.steady)
            else:
                first_steps(name, cores, warms=place == 0)


if __name__ == "__main__":
    main()
