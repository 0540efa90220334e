"""The work of `hybridops tune`: find the problems, and tune those that the cache lacks."""

import collections
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch

import hybridops
from hybridops._base.family import family_of
from hybridops._base.plan import BackendError, Problem
from hybridops._base.workload import Workload
from hybridops._dispatch import dispatcher
from hybridops._ops.registry import FAMILIES
from hybridops._runtime.backends import Candidate
from hybridops.tune import bench, cache, collector
from hybridops.tune.collector import Job
from hybridops.tune.entry import LEVELS, bucket_of, describe_briefly, find
from hybridops.tune.timing import Timer, copy_microseconds


class Outcome(NamedTuple):
    """`best` has the winner and the runner-up, with their microseconds."""

    problem: str
    best: Sequence[tuple[Candidate, float]]
    floor: float | None
    fresh: bool


def _meet(workload: Workload, setting: str) -> list[Job]:
    dispatcher.forget()
    with collector.collecting() as jobs, hybridops.use_backend(setting):
        instance = workload.build("cuda")
        for backward in (False, True)[: 1 + workload.training]:
            bench.as_call(instance.ours, instance, backward)()
    dispatcher.forget()
    return list(dict.fromkeys(jobs))


def jobs_of(workload: Workload, setting: str) -> Iterator[Job]:
    """Tune each before asking for the next: a convolution's route decides what problems follow."""
    first = _meet(workload, setting)
    routes = [job for job in first if family_of(job.problem) == "convolution"]
    yield from routes
    yield from (job for job in (_meet(workload, setting) if routes else first) if job not in routes)


@contextlib.contextmanager
def _leaving_ctrl_c_to_children() -> Iterator[None]:
    """Unlike an ignored signal, a handler is not inherited."""
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def record_program(command: Sequence[str], setting: str) -> tuple[list[Job], int]:
    """Its problems, with one of each bucket first, and its exit status."""
    with tempfile.TemporaryDirectory(prefix="hybridops-", ignore_cleanup_errors=True) as folder:
        variables = os.environ | {collector.VARIABLE: folder, "HYBRIDOPS_BACKEND": setting}
        with _leaving_ctrl_c_to_children():
            try:
                status = subprocess.call(command, env=variables)
            except OSError as error:
                raise OSError(f"{command[0]} could not be started: {error.strerror}") from error
        jobs = collector.read(Path(folder))
    seen: collections.Counter[str] = collections.Counter()

    def turn(job: Job) -> int:
        bucket = f"{family_of(job.problem)} {bucket_of(job.problem)}"
        seen[bucket] += 1
        return seen[bucket]

    return sorted(jobs, key=turn), status


def _index_of(gpu: str) -> int:
    for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
        if torch.cuda.get_device_name(index) == gpu:
            return index
    raise BackendError(f"it was met on {gpu}, which this process cannot see")


def _floor(job: Job, index: int) -> float | None:
    if FAMILIES[family_of(job.problem)].is_library:
        return None
    operands = cast(Problem, job.problem).operands
    moved = sum(each.elements * each.dtype.itemsize for each in operands().values() if each)
    with contextlib.suppress(torch.OutOfMemoryError), torch.cuda.device(index):
        return copy_microseconds(Timer(), moved)
    return None


def finish(job: Job, level: str) -> Outcome:
    """Tunes the problem, unless the cache has it at this level or a higher one."""
    index = _index_of(job.gpu)
    search = job.kind(job.problem, job.setting, index)
    entry = search.stored()
    fresh = entry is None or cache.effort(entry) < LEVELS.index(level)
    if fresh:
        entry = search.stored() if search.tune(level, hurried=False) else None
    if not entry:
        raise BackendError(search.obstacle)
    timed = ((find(each, search.offered), each["microseconds"]) for each in entry["timed"])
    best = [(candidate, time) for candidate, time in timed if candidate][:2]
    return Outcome(describe_briefly(job.problem), best, _floor(job, index), fresh)
