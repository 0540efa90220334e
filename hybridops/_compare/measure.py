"""The errors, the times and the memory of steps."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from hybridops._compare.step import Step

# By then a model has its capture. The warm-up lasts until it has its CUDA graphs too.
FIRST_STEPS = 3
_WARM_UP, _MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 6, 3, 50, 2.0


class Profile(NamedTuple):
    """Milliseconds of all kernels, and each of torch's ops with its calls and milliseconds.

    Without a GPU there are no kernels, and an op's time is the processor's.
    """

    device_ms: float | None
    ops: dict[str, tuple[int, float]]


def error(found: Sequence[Tensor | None], exact: Sequence[Tensor | None]) -> float | None:
    """The norm of the difference, over that of `exact`; or None, if they cannot be compared.

    A gradient that is absent is zero. Values that are equal have no error, also infinite ones.
    """
    if len(found) != len(exact) or all(each is None for each in exact):
        return None
    difference = size = 0.0
    for a, b in zip(found, exact, strict=True):
        if a is not None and b is not None and a.shape != b.shape:
            return None
        a, b = (torch.zeros(()) if each is None else each.double() for each in (a, b))
        same = (a == b) | (a.isnan() & b.isnan())
        difference += float((a - b).masked_fill(same, 0).square().sum())
        size += float(b.nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(difference / (size or 1))


def _milliseconds(step: Step) -> float:
    with step.prepared() as inputs:
        began = time.perf_counter()
        step.run(inputs)
        return 1e3 * (time.perf_counter() - began)


def first_ms(step: Step) -> list[float]:
    with step.held.kept():
        return [_milliseconds(step) for _ in range(FIRST_STEPS)]


def wall_ms(steps: Sequence[Step]) -> list[float]:
    """They take turns, so that a change in the machine's load meets them all."""
    for step in [*steps] * _WARM_UP:
        _milliseconds(step)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS
    while len(rounds) < (_MAX_ROUNDS if time.monotonic() < deadline else _MIN_ROUNDS):
        rounds.append([_milliseconds(step) for step in steps])
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def peak_mib(step: Step) -> float | None:
    """Above what the weights and the inputs take."""
    if step.device.type != "cuda":
        return None
    with step.prepared() as inputs:
        torch.cuda.reset_peak_memory_stats(step.device)
        before = torch.cuda.memory_allocated(step.device)
        step.run(inputs)
        return (torch.cuda.max_memory_allocated(step.device) - before) / 2**20


def _covered(spans: list[tuple[float, float]]) -> float:
    """A kernel may start before the one ahead of it has ended, and that time counts once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def profile(step: Step) -> Profile:
    is_gpu = step.device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_gpu]
    profiler = torch.profiler.profile(activities=activities, acc_events=True)
    with step.prepared() as inputs, profiler:
        step.run(inputs)
    ops = {
        each.key.removeprefix("aten::"): (each.count, microseconds / 1e3)
        for each in profiler.key_averages()
        if each.key.startswith("aten::")
        and (microseconds := each.self_device_time_total if is_gpu else each.self_cpu_time_total)
    }
    kernels = [
        (each.time_range.start, each.time_range.end)
        for each in profiler.events()
        if each.device_type.name == "CUDA" and not each.is_user_annotation
    ]
    return Profile(_covered(kernels) / 1e3 if is_gpu else None, ops)
