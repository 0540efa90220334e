"""Measures the tuner on the benchmark's workloads, from an empty cache and with no shipped table.

It reports the first calls' seconds, and how far first sight and the heuristic trail the thorough
level. Arguments are patterns of workloads. The cache folder keeps what it has compiled and tuned.
"""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

from hybridops._base import settings
from hybridops._base.workload import Workload
from hybridops._dispatch import dispatcher
from hybridops._runtime import host
from hybridops.tune import archive, bench, cache, hints, script, workloads
from hybridops.tune.timing import Timer

_WAYS = ("first sight", "thorough", "heuristic")


@contextlib.contextmanager
def _choosing(way: str) -> Iterator[None]:
    """Each way has entries of its own."""
    digest = cache._kernel_digest if way == "thorough" else lambda _: way
    dispatcher.forget()
    with (
        mock.patch.object(cache, "_kernel_digest", digest),
        mock.patch.object(hints, "_table", return_value={}),
        mock.patch.dict(os.environ, HYBRIDOPS_AUTOTUNE="wait" if way == "first sight" else "0"),
    ):
        yield


def _first_calls(workload: Workload) -> list[float]:
    """The seconds for each new problem, with those that it needs tuned first."""
    seconds, settle = [], dispatcher._settle

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        found = settle(*arguments)  # type: ignore[arg-type]
        seconds.append(time.perf_counter() - began)
        return found

    instance = workload.build("cuda")
    with _choosing("first sight"), mock.patch.object(dispatcher, "_settle", timed):
        for name in bench.passes(workload):
            bench.as_call(instance.ours, instance, name != "forward")()
    return seconds


def _times(workload: Workload) -> Iterator[tuple[str, list[float]]]:
    with _choosing("thorough"):
        for job in script.jobs_of(workload, "auto"):
            script.finish(job, "thorough")
    instance, timer = workload.build("cuda"), Timer()
    for name in bench.passes(workload):
        call, times = bench.as_call(instance.ours, instance, name != "forward"), []
        for way in _WAYS:
            with _choosing(way):
                call()
                times.append(timer.device_microseconds(call))
        yield name, times


def main(patterns: Sequence[str]) -> None:
    if any(archive.own_files("kernels")):
        raise SystemExit("Set HYBRIDOPS_CACHE_DIR to an empty folder.")
    host.runtime()
    chosen, ratios = workloads.select(patterns), []
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores")
    for workload in chosen:
        seconds = " ".join(f"{each:.1f}" for each in _first_calls(workload))
        print(f"{workload.name}: first calls {seconds} s", flush=True)
    print(f"Microseconds: {', '.join(_WAYS)}")
    for workload in chosen:
        for name, times in _times(workload):
            print(workload.name, name, *(f"{each:.1f}" for each in times), flush=True)
            ratios.append([each / times[1] for each in times])
    for way, column in zip(_WAYS, zip(*ratios, strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{way}: geometric mean {mean:.3f}, worst {max(column):.2f}")


if __name__ == "__main__":
    with settings.waiting():
        main(sys.argv[1:])
