"""The three ways to a plan: recall the winner, find it by timing, or guess."""

import functools
import logging
from collections.abc import Sequence
from typing import Protocol

import torch

from hybridops import _backends
from hybridops._backends import Candidate
from hybridops._executable import Executable, Tensors
from hybridops._plan import BackendError, Operand, Problem, describe_device
from hybridops.tune import cache
from hybridops.tune.timing import Timer

_log = logging.getLogger("hybridops")

# Every candidate is timed briefly; those within this factor of their backend's best, at length.
_SHORTLIST = 1.08
_SCRATCH_SCALAR = 0.1


def _scratch(operand: Operand, generator: torch.Generator) -> torch.Tensor:
    """Inputs are random, because zeros run faster than real data."""
    tensor = torch.empty(operand.elements, dtype=operand.dtype, device=generator.device)
    if operand.role == "output":
        return tensor
    if not tensor.is_floating_point():
        return tensor.zero_()
    return (
        tensor.normal_(generator=generator)
        if operand.wide
        else tensor.uniform_(0.5, 1.5, generator=generator)
    )


class Runnable(Protocol):
    candidate: Candidate
    device: torch.device

    def __call__(self, tensors: Tensors, scalars: Sequence[float]) -> None: ...


def time_all(problem: Problem, loaded: Sequence[Runnable]) -> dict[Candidate, float]:
    """Times each on scratch tensors; none, if those do not fit."""
    try:
        with torch.cuda.device(loaded[0].device):
            return _time_all(problem, loaded)
    except torch.OutOfMemoryError:
        _log.info("there is too little free memory to tune %s", problem)
        return {}


def _time_all(problem: Problem, loaded: Sequence[Runnable]) -> dict[Candidate, float]:
    generator = torch.Generator(loaded[0].device).manual_seed(0)
    tensors = [each and _scratch(each, generator) for each in problem.operands().values()]
    scalars = [_SCRATCH_SCALAR] * len(problem.scalars)
    timer = Timer()
    calls = {each.candidate: functools.partial(each, tensors, scalars) for each in loaded}
    times = {}
    for candidate, call in calls.items():
        try:
            times[candidate] = timer.device_microseconds(call, repeats=3)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _log.info("%s is passed over for %s: %s", candidate, problem, error)
    for candidate, rough in list(times.items()):
        best = min(time for rival, time in times.items() if rival.backend == candidate.backend)
        if rough <= _SHORTLIST * best:
            times[candidate] = timer.device_microseconds(calls[candidate], repeats=9)
    return times


class PlanSearch:
    """Chooses among the candidates of these backends, on the device with this index."""

    def __init__(self, problem: Problem, backends: Sequence[str], index: int) -> None:
        self.problem, self.backends, self.index = problem, backends, index
        self.device = describe_device(index)
        self.offered = [
            each for name in backends for each in _backends.candidates(problem, name, self.device)
        ]

    def _load(self, candidate: Candidate) -> Executable | None:
        try:
            return Executable(self.problem, candidate, self.index)
        except RuntimeError as error:
            _log.info("%s is passed over for %s: %s", candidate, self.problem, error)
            return None

    def recall(self) -> Executable | None:
        winner = cache.load(self.problem, self.backends, self.device, self.offered)
        return winner and self._load(winner)

    def guess(self) -> Executable:
        """The first candidate that loads."""
        failure = None
        for candidate in self.offered:
            try:
                return Executable(self.problem, candidate, self.index)
            except RuntimeError as error:
                failure = failure or error
        names = " or ".join(self.backends) or "any backend"
        raise BackendError(
            f"no kernel of {names} could be loaded for {self.problem}: {failure}"
        ) from failure

    def tune(self) -> Executable | None:
        """Times the candidates on scratch tensors, and stores the winner. None if it cannot."""
        problem, device = self.problem, self.device
        if _backends.runtime():
            plans = (_backends.plan(problem, each, device) for each in self.offered)
            _backends.compile_ahead(plans, device.architecture)
        loaded = {each: found for each in self.offered if (found := self._load(each))}
        if not loaded:
            return None
        times = time_all(problem, list(loaded.values()))
        if not times:
            return None
        cache.save(problem, self.backends, device, times)
        # The same timings settle what each backend would choose by itself.
        for name in self.backends if len(self.backends) > 1 else ():
            if own := {each: time for each, time in times.items() if each.backend == name}:
                cache.save(problem, (name,), device, own)
        return loaded[min(times, key=times.__getitem__)]
