"""The three ways to a winner: recall it, find it by trial, or guess."""

import abc
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from hybridops._base import log
from hybridops._base.plan import BackendError, Problem, Tunable, describe_device, torch_device
from hybridops._runtime import backends, sharing
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Executable
from hybridops.tune import cache, compiling, hints, trial
from hybridops.tune.entry import LATE, LEVELS, Findings, Json, describe, find, nearest, record

# While a call waits: the seconds after which no candidate is waited for, and none is tried.
COMPILE_SECONDS = 2.0
TRIAL_SECONDS = 3.5

_FATAL = "its trial ended the CUDA context of an earlier process"

_Tunable = TypeVar("_Tunable", bound=Tunable)


class Search(abc.ABC, Generic[_Tunable]):
    """Chooses among the `offered` candidates, best guess first, on the device with this index.

    Its entries in the cache are those for these `backends`.
    """

    backends: Sequence[str]
    offered: Sequence[Candidate]
    # Why the last `tune` gave nothing.
    obstacle = "a newer release has an entry in its place"

    def __init__(self, problem: _Tunable, setting: str, index: int) -> None:
        self.problem, self.setting, self.index = problem, setting, index
        self.device = describe_device(index)
        self._began = time.monotonic()
        self._fatal: list[Candidate] = []

    def harmless(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Leaves out those that are known to end the CUDA context."""
        given, known = list(candidates), cache.fatal(self.problem, self.device)
        self._fatal = [each for each in given if known and record(each) in known]
        return [each for each in given if each not in self._fatal]

    @abc.abstractmethod
    def load(self, candidate: Candidate) -> Any:
        """What the op will use, with the `candidate` as an attribute. May raise a RuntimeError."""

    @abc.abstractmethod
    def measure(self, level: str, hurried: bool, seed: int) -> Findings: ...

    def adapt(self, timed: Sequence[Json]) -> Candidate | None:
        """The candidate for this size, from the ranking for another."""
        return next(filter(None, (nearest(each, self.offered) for each in timed)), None)

    def deadline(self, seconds: float, hurried: bool) -> float | None:
        return self._began + seconds if hurried else None

    def _tell(self, candidate: Candidate, why: str) -> None:
        level = logging.WARNING if why.startswith(trial.WRONG) else logging.INFO
        log.once(f"{describe(self.problem)} passes over {candidate}: {why}", level)

    def stored(self) -> Json | None:
        """The cache's entry for this very problem, provided that its winner is still offered."""
        entry = cache.load(self.problem, self.backends, self.device)
        return entry if entry and find(entry["winner"], self.offered) else None

    def _cached(self) -> Iterator[Candidate | None]:
        if entry := self.stored():
            yield find(entry["winner"], self.offered)

    def _recollections(self, may_tune: bool) -> Iterator[tuple[Candidate | None, str]]:
        for candidate in self._cached():
            yield candidate, "from the cache"
        for hint in hints.load(self.problem, self.device):
            yield find(hint, self.offered), "from the shipped table"
        if entry := cache.load_bucket(self.problem, self.backends, self.device):
            yield self.adapt(entry["timed"]), "as tuned for a similar size"
        if not may_tune and (timed := hints.load_bucket(self.problem, self.device)):
            yield self.adapt(timed), hints.SIMILAR

    def recall(self, may_tune: bool) -> tuple[Any, str] | None:
        """A winner that is known without timing, and from where."""
        for candidate, how in self._recollections(may_tune):
            try:
                if candidate:
                    return self.load(candidate), how
            except RuntimeError as error:
                assert candidate
                self._tell(candidate, f"it does not load: {error}")
        return None

    def guess(self) -> Any:
        """The first candidate that loads."""
        failure = None
        for candidate in self.offered:
            try:
                return self.load(candidate)
            except RuntimeError as error:
                self._tell(candidate, f"it does not load: {error}")
                failure = failure or error
        names = " or ".join(self.backends) or "any backend"
        raise BackendError(
            f"no kernel of {names} could be loaded for {describe(self.problem)}: {failure}"
        ) from failure

    def tune(self, level: str, hurried: bool) -> Findings | None:
        """Stores what it finds. None if there can be no trial, as when memory is short."""
        try:
            with (
                torch.cuda.device(self.index),
                torch.no_grad(),
                torch.autocast("cuda", enabled=False),
            ):
                found = self.measure(level, hurried, seed=0)
                if not found.times:
                    # A late one may be right. And a lone sum that cancels by chance fails all.
                    found = self.measure(level, hurried=False, seed=1)
        except trial.ContextLost as error:
            if error.candidate is None:  # a trial inside this one has recorded it
                raise
            cache.add_fatal(self.problem, self.device, error.candidate)
            raise trial.ContextLost(
                f"the trial of {error.candidate} for {describe(self.problem)} has ended this "
                f"process's CUDA context ({error}). Start the program again: that candidate is "
                "recorded in the cache, and will be left out."
            ) from error
        except RuntimeError as error:
            short = isinstance(error, torch.OutOfMemoryError)
            self.obstacle = "there is too little free memory" if short else str(error)
            log.once(f"{describe(self.problem)} cannot be tuned: {self.obstacle}")
            return None
        found.rejected |= dict.fromkeys(self._fatal, _FATAL)
        for candidate, why in found.rejected.items():
            self._tell(candidate, why)
        if not found.times:
            reasons = "; ".join(dict.fromkeys(found.rejected.values()))
            raise BackendError(
                f"no candidate passed its trial for {describe(self.problem)}: {reasons}. "
                "HYBRIDOPS_BACKEND=torch runs PyTorch's own ops instead."
            )
        self.save(found, level)
        return found

    def save(self, found: Findings, level: str) -> None:
        entry = cache.make_entry(self.problem, self.backends, self.device, found, level)
        cache.put(entry, replaces_up_to=len(LEVELS))


class PlanSearch(Search[Problem]):
    """Among the configurations of the backends that the setting allows."""

    def __init__(self, problem: Problem, setting: str, index: int) -> None:
        super().__init__(problem, setting, index)
        self._names = backends.usable(setting, index)
        self._gather()

    def _gather(self) -> None:
        def is_allowed(candidate: Candidate) -> bool:
            plan = backends.plan(self.problem, candidate, self.device)
            return sharing.kinds_in(plan).isdisjoint(self._barred)

        likely, extra = (
            [c for name in self._names for c in ask(self.problem, name, self.device)]
            for ask in (backends.candidates, backends.extra_candidates)
        )
        self._barred, every = (
            sharing.barred(self.index),
            self.harmless(dict.fromkeys(likely + extra)),
        )
        self.offered = list(filter(is_allowed, every)) if self._barred else every
        self._likely = [each for each in likely if each in self.offered]
        # The best of fewer candidates is stored apart from the best of all.
        self._marks = [f"no {kind}" for kind in self._barred] if self.offered != every else []
        self.backends = [*self._names, *self._marks]

    def _cached(self) -> Iterator[Candidate | None]:
        yield from super()._cached()
        if self._marks and (entry := cache.load(self.problem, self._names, self.device)):
            yield from (find(each, self.offered) for each in entry["timed"])

    def load(self, candidate: Candidate) -> Executable:
        return Executable(self.problem, candidate, self.index)

    def precompile(self) -> None:
        """Has the kernels compiled, without waiting, that a first call would ask for."""
        known = next((each for each, _ in self._recollections(may_tune=True) if each), None)
        plans = (
            backends.plan(self.problem, c, self.device)
            for c in ([known] if known else self._likely)
        )
        kernels = dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches)
        compiling.precompile(kernels, self.device.architecture)

    def measure(self, level: str, hurried: bool, seed: int) -> Findings:
        tried = self._likely if level == "quick" else self.offered
        # Without the host runtime, Triton's launcher compiles each kernel as it first runs.
        ahead = tried if backends.runtime() else []
        plans = {each: backends.plan(self.problem, each, self.device) for each in ahead}
        deadline = self.deadline(COMPILE_SECONDS, hurried)
        with compiling.Compilation(plans, self.device.architecture, deadline) as compilation:
            bench = trial.Bench(self.problem, torch_device(self.index), seed)
            rejected = compilation.wait()
        loaded = {}
        for candidate in tried:
            try:
                if candidate not in rejected:
                    loaded[candidate] = self.load(candidate)
            except RuntimeError as error:
                rejected[candidate] = f"it does not load: {error}"
        calls = {candidate: bench.call(each) for candidate, each in loaded.items()}
        deadline = self.deadline(TRIAL_SECONDS, hurried)
        found = trial.race(calls, lambda each: bench.fault(loaded[each]), level, deadline)
        if self._barred != sharing.barred(self.index):
            # The driver has refused a candidate, so what was timed in its place was another.
            self._gather()
            return self.measure(level, hurried, seed)
        found.rejected |= rejected
        return found

    def save(self, found: Findings, level: str) -> None:
        super().save(found, level)
        # The same trial settles what each backend would choose by itself.
        for name in self._names if len(self._names) > 1 else ():
            own = found.of_backend(name)
            if own.times and LATE not in own.rejected.values():
                entry = cache.make_entry(
                    self.problem, [name, *self._marks], self.device, own, level
                )
                cache.put(entry, replaces_up_to=cache.effort(entry))
