"""The three ways to a winner: recall it, find it by trial, or guess."""

import abc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from hybridops._base import log
from hybridops._base.plan import BackendError, Plan, Tunable, describe_device
from hybridops._runtime import backends, building
from hybridops._runtime.backends import Candidate
from hybridops.tune import cache, hints, trial
from hybridops.tune.compiling import Compilation
from hybridops.tune.entry import LEVELS, Findings, Json, describe, find, nearest, record

# While a call waits: the seconds after which no candidate is waited for, and none is tried.
COMPILE_SECONDS = 2.0
TRIAL_SECONDS = 3.5

_FATAL = "its trial ended the CUDA context of an earlier process"

_Tunable = TypeVar("_Tunable", bound=Tunable)


class Answer(NamedTuple):
    """What `Search.load` gave, and how it was found. A fallback is not the best guess."""

    loaded: Any
    how: str
    is_final: bool = True
    is_fallback: bool = False


class Search(abc.ABC, Generic[_Tunable]):
    """Chooses among the `offered` candidates, best guess first, on the device with this index.

    Its entries in the cache are those for these `backends`.
    """

    backends: Sequence[str]
    # The candidates that the quick level tries.
    likely: Sequence[Candidate]
    # Why the last `tune` gave nothing.
    obstacle = "a newer release has an entry in its place"
    is_short = False

    def __init__(self, problem: _Tunable, setting: str, index: int) -> None:
        self.problem, self.setting, self.index = problem, setting, index
        self.device = describe_device(index)
        self._began = time.monotonic()
        self._fatal: list[Candidate] = []
        # For a trial in several slices: what the earlier ones found, and when this one ends.
        self._earlier = Findings()
        self._until: float | None = None

    @property
    def offered(self) -> Sequence[Candidate]:
        return self.likely

    def _find(self, timing: Json) -> Candidate | None:
        return find(timing, self.likely) or find(timing, self.offered)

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

    @abc.abstractmethod
    def scratch_bytes(self) -> int: ...

    def plans(self, candidates: Iterable[Candidate]) -> dict[Candidate, Plan]:
        """A library's candidates have none, and need no compiler."""
        return {}

    def is_ready(self, candidate: Candidate) -> bool:
        plans = self.plans([candidate]).values()
        return not any(backends.missing(each, self.device.architecture) for each in plans)

    def compile(self, candidates: Iterable[Candidate], urgency: building.Urgency) -> Compilation:
        return Compilation(self.plans(candidates), self.device.architecture, urgency)

    def fallback(self) -> Answer | None:
        """What can run sooner than the foremost candidate, if that is worth it."""
        return None

    def last_resort(self) -> Any:
        """What runs if no candidate loads, or none passes its trial. With None, the call raises."""
        return None

    def adapt(self, timed: Sequence[Json]) -> Candidate | None:
        """The candidate for this size, from the ranking for another."""
        return next(filter(None, (nearest(each, self.offered) for each in timed)), None)

    def deadline(self, seconds: float, hurried: bool) -> float | None:
        return self._began + seconds if hurried else None

    def race(
        self,
        calls: Mapping[Candidate, Callable[[], object]],
        fault: Callable[[Candidate], str | None],
        level: str,
        hurried: bool,
    ) -> Findings:
        deadline = self._until or self.deadline(TRIAL_SECONDS, hurried)
        return trial.race(calls, fault, level, deadline, self._earlier)

    def _tell(self, candidate: Candidate, why: str) -> None:
        level = logging.WARNING if why.startswith(trial.WRONG) else logging.INFO
        log.once(f"{describe(self.problem)} passes over {candidate}: {why}", level)

    def stored(self) -> Json | None:
        """The cache's entry for this very problem, provided that its winner is still offered."""
        entry = cache.load(self.problem, self.backends, self.device)
        return entry if entry and self._find(entry["winner"]) else None

    def _cached(self) -> Iterator[Candidate | None]:
        if entry := self.stored():
            yield self._find(entry["winner"])

    def _recollections(self, may_tune: bool) -> Iterator[tuple[Candidate | None, str]]:
        for candidate in self._cached():
            yield candidate, "from the cache"
        for hint in hints.load(self.problem, self.device):
            yield self._find(hint), "from the shipped table"
        if entry := cache.load_bucket(self.problem, self.backends, self.device):
            yield self.adapt(entry["timed"]), "as tuned for a similar size"
        if not may_tune and (timed := hints.load_bucket(self.problem, self.device)):
            yield self.adapt(timed), hints.SIMILAR

    def known(self, may_tune: bool = True) -> Candidate | None:
        """What `recall` tries first."""
        return next((each for each, _ in self._recollections(may_tune) if each), None)

    def foremost(self) -> Candidate:
        """What `untried` tries first."""
        return self.known(may_tune=False) or next(self._in_order())

    def untried(self, reason: str = "until it is tuned") -> Answer:
        """The best that can be had without a trial."""
        if recalled := self.recall(may_tune=False):
            return Answer(*recalled, is_final=recalled[1] != hints.SIMILAR)
        return Answer(self.guess(), f"by the heuristic, {reason}", is_final=False)

    def answer(self, found: Findings) -> Answer:
        if not found.times:
            return Answer(self.last_resort(), "as no candidate passed its trial")
        winner, *others = found.ranked()
        how = f"tuned, at {found.times[winner]:.1f} µs"
        how += f" against {found.times[others[0]]:.1f} for {others[0]}" if others else ""
        return Answer(self.load(winner), how)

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

    def _in_order(self) -> Iterator[Candidate]:
        yield from self.likely
        yield from (each for each in self.offered if each not in self.likely)

    def guess(self) -> Any:
        """The first candidate that loads."""
        failure = None
        for candidate in self._in_order():
            try:
                return self.load(candidate)
            except RuntimeError as error:
                self._tell(candidate, f"it does not load: {error}")
                failure = failure or error
        if resort := self.last_resort():
            log.once(f"{describe(self.problem)} has no kernel: {failure}", logging.WARNING)
            return resort
        names = " or ".join(self.backends) or "any backend"
        raise BackendError(
            f"no kernel of {names} could be loaded for {describe(self.problem)}: {failure}"
        ) from failure

    def resume(self, earlier: Findings, until: float) -> Findings | None:
        """As `tune`, but it stops about then. Only complete findings are stored."""
        self._earlier, self._until = earlier, until
        return self.tune("quick", hurried=False)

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
                    self._earlier = Findings()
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
            self.is_short = isinstance(error, torch.OutOfMemoryError)
            self.obstacle = "there is too little free memory" if self.is_short else str(error)
            log.once(f"{describe(self.problem)} cannot be tuned: {self.obstacle}")
            return None
        if self._until and not found.is_complete():
            return found
        found.rejected |= dict.fromkeys(self._fatal, _FATAL)
        for candidate, why in found.rejected.items():
            self._tell(candidate, why)
        if not found.times:
            reasons = "; ".join(dict.fromkeys(found.rejected.values()))
            if self.last_resort():
                self.obstacle = f"no candidate passed its trial: {reasons}"
                return found
            raise BackendError(
                f"no candidate passed its trial for {describe(self.problem)}: {reasons}. "
                "HYBRIDOPS_BACKEND=torch runs PyTorch's own ops instead."
            )
        self.save(found, level)
        return found

    def save(self, found: Findings, level: str) -> None:
        entry = cache.make_entry(self.problem, self.backends, self.device, found, level)
        cache.put(entry, replaces_up_to=len(LEVELS))
