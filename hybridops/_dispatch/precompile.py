"""Has the workers start on the problems that are known, or likely, to follow the one that runs."""

import threading
from collections.abc import Callable, Iterable

import torch

from hybridops._base import settings
from hybridops._base.family import FAMILIES, family_of
from hybridops._base.plan import Problem
from hybridops._runtime import building
from hybridops._runtime.executable import Tensors
from hybridops.tune import collector
from hybridops.tune.plan_search import PlanSearch

# Each gives the problems that it expects after one that has come with these tensors.
FORECASTS: list[Callable[[Problem, Tensors], Iterable[Problem]]] = []

# What has been seen to for each problem: itself, what follows it, and its backward too.
_ITSELF, _SUCCESSORS, _BACKWARD = 1, 2, 3
_done: dict[tuple[Problem, str, int], int] = {}
_MAX_DONE = 4096


class _Thread(threading.local):
    # Whether the op that is running will have a backward.
    differentiates = False


thread = _Thread()


def forget() -> None:
    _done.clear()


def look_ahead(problem: Problem, setting: str, index: int, tensors: Tensors) -> None:
    extent = _BACKWARD if thread.differentiates else _SUCCESSORS
    if index < 0 or (before := _done.get((problem, setting, index), 0)) >= extent:
        return
    if len(_done) > _MAX_DONE:
        forget()
    _done[problem, setting, index] = extent
    coming: list[Problem] = []
    # With a warm cache, forecasts would cost more than they save.
    if before < _SUCCESSORS and building.seconds_waited():
        coming += (each for forecast in FORECASTS for each in forecast(problem, tensors))
    if extent == _BACKWARD:
        coming += FAMILIES[family_of(problem)].backward(problem)
    for each in coming:
        if (each, setting, index) not in _done:
            _done[each, setting, index] = _ITSELF
            _compile(PlanSearch(each, setting, index))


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
