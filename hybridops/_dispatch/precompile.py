"""Has the workers start on the problems that are known, or likely, to follow the one that runs."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from hybridops._base import settings
from hybridops._base.family import FAMILIES, family_of
from hybridops._base.plan import Problem
from hybridops._runtime import backends, building, torch_private
from hybridops.tune import collector
from hybridops.tune.plan_search import PlanSearch

# The problems that have been seen to, and for each whether its backward has too.
_done: dict[tuple[Problem, str, int], bool] = {}
_MAX_DONE = 4096


class _Thread(threading.local):
    # Whether the op that is running will have a backward.
    differentiates = False
    # The setting for which a call on fake tensors has its kernels compiled.
    announced: str | None = None


thread = _Thread()


def forget() -> None:
    _done.clear()


def _order(problem: Problem, setting: str, index: int) -> None:
    if len(_done) > _MAX_DONE:
        forget()
    if (problem, setting, index) not in _done:
        _done[problem, setting, index] = False
        _compile(PlanSearch(problem, setting, index))


def look_ahead(problem: Problem, setting: str, index: int) -> None:
    """It is about to run."""
    if index >= 0 and thread.differentiates and not _done.get((problem, setting, index)):
        _done[problem, setting, index] = True
        for each in FAMILIES[family_of(problem)].backward(problem):
            _order(each, setting, index)


@contextlib.contextmanager
def announcing(setting: str) -> Iterator[None]:
    thread.announced = setting
    try:
        yield
    finally:
        thread.announced = None


def announce(problem: Problem, index: int) -> None:
    """It has come with fake tensors."""
    if thread.announced and backends.usable(thread.announced, index):
        with torch_private.without_dispatch_modes():
            _order(problem, thread.announced, index)


def _compile(search: PlanSearch) -> None:
    """What its first call will ask for."""
    if torch.are_deterministic_algorithms_enabled():
        wanted = search.likely[:1]
    elif settings.waits() and settings.tunes() and not (collector.is_on() or search.known()):
        wanted = search.likely
    else:
        wanted = [search.foremost()]
        # In a slow first step, that may not be ready in time.
        is_slow = settings.tunes() and building.seconds_waited() and not search.is_ready(*wanted)
        if is_slow and (generic := search.generic()):
            wanted = [generic, *wanted]
    search.compile(wanted, building.Urgency.SOON)
