"""The search among the configurations of our own kernels."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from hybridops._base import settings
from hybridops._base.family import FAMILIES, family_of
from hybridops._base.plan import Device, Plan, Problem, torch_device
from hybridops._runtime import backends, building, sharing
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Composed, Executable
from hybridops.tune import cache, search, trial
from hybridops.tune.entry import LATE, Findings
from hybridops.tune.search import Answer, Search

# Once first calls have waited so long for compilers, the next ones take generic kernels.
GUESS_SECONDS = 1.5


class PlanSearch(Search[Problem]):
    """Among the configurations of the backends that the setting allows."""

    def __init__(self, problem: Problem, setting: str, index: int) -> None:
        super().__init__(problem, setting, index)
        self._names = backends.usable(setting, index)
        self._gather()

    def _gather(self) -> None:
        self._barred = sharing.barred(self.index)
        self._offered: list[Candidate] | None = None
        usual = self.harmless(self._asked(backends.candidates))
        self.likely = self._allowed(usual)
        if len(self.likely) < len(usual):  # the thorough level's take the places of barred ones
            self.likely = self.offered[: len(usual)]
        # The best of fewer candidates is stored apart from the best of all.
        is_fewer = self._barred and self.offered != self._every
        self._marks = [f"no {kind}" for kind in self._barred] if is_fewer else []
        self.backends = [*self._names, *self._marks]

    def _asked(self, ask: Callable[[Problem, str, Device], list[Candidate]]) -> list[Candidate]:
        return [each for name in self._names for each in ask(self.problem, name, self.device)]

    def _allowed(self, candidates: list[Candidate]) -> list[Candidate]:
        def is_allowed(candidate: Candidate) -> bool:
            plan = backends.plan(self.problem, candidate, self.device)
            return sharing.kinds_in(plan).isdisjoint(self._barred)

        return list(filter(is_allowed, candidates)) if self._barred else candidates

    @functools.cached_property
    def _every(self) -> list[Candidate]:
        """The thorough level's are costly to list, and a first call seldom needs them."""
        both = self._asked(backends.candidates) + self._asked(backends.extra_candidates)
        return self.harmless(dict.fromkeys(both))

    @property
    def offered(self) -> Sequence[Candidate]:
        if self._offered is None:
            self._offered = self._allowed(self._every)
        return self._offered

    def _cached(self) -> Iterator[Candidate | None]:
        yield from super()._cached()
        if self._marks and (entry := cache.load(self.problem, self._names, self.device)):
            yield from map(self._find, entry["timed"])

    def load(self, candidate: Candidate) -> Executable:
        return Executable(self.problem, candidate, self.index)

    def scratch_bytes(self) -> int:
        return trial.scratch_bytes(self.problem.operands().values())

    def plans(self, candidates: Iterable[Candidate]) -> dict[Candidate, Plan]:
        """Those that run in Triton's interpreter need no compiler."""
        compiled = (c for c in candidates if c.backend != "triton" or not settings.interpreting())
        return {each: backends.plan(self.problem, each, self.device) for each in compiled}

    def generic(self) -> Candidate | None:
        return backends.generic_candidate(self.problem, self._names[0], self.device)

    def last_resort(self) -> Composed | None:
        run = FAMILIES[family_of(self.problem)].fallback
        return Composed(self.problem, run) if run and self.setting == "auto" else None

    def fallback(self) -> Answer | None:
        foremost, first = self.foremost(), next(self._in_order())
        if self.is_ready(foremost):
            return None
        if composed := self.last_resort():
            return Answer(composed, f"while {foremost} compiles", False, is_fallback=True)
        # The first backend's compiler is by far the quicker.
        chosen = foremost if foremost.backend == first.backend else first
        generic = self.generic()
        is_late = building.seconds_waited() > GUESS_SECONDS
        if generic and not self.is_ready(chosen) and (is_late or self.is_ready(generic)):
            chosen = generic
        if chosen == foremost:
            return None
        try:
            return Answer(self.load(chosen), f"while {foremost} compiles", False, is_fallback=True)
        except RuntimeError as error:
            self._tell(chosen, f"it does not load: {error}")
            return None

    def measure(self, level: str, hurried: bool, seed: int) -> Findings:
        tried = self.likely if level == "quick" else self.offered
        compilation = self.compile(tried, building.Urgency.NOW)
        bench = trial.Bench(self.problem, torch_device(self.index), seed)
        rejected = compilation.wait(self.deadline(search.COMPILE_SECONDS, hurried))
        if rejected.get(tried[0]) != LATE:
            rejected.pop(tried[0], None)  # if the workers have failed at it, this process tries
        loaded = {}
        for candidate in tried:
            try:
                if candidate not in rejected:
                    loaded[candidate] = self.load(candidate)
            except RuntimeError as error:
                rejected[candidate] = f"it does not load: {error}"
        calls = {candidate: bench.call(each) for candidate, each in loaded.items()}
        found = self.race(calls, lambda each: bench.fault(loaded[each]), level, hurried)
        if self._barred != sharing.barred(self.index):
            # The driver has refused a candidate, so what was timed in its place was another.
            self._gather()
            self._earlier = Findings()
            return self.measure(level, hurried, seed)
        found.rejected |= rejected
        return found

    def save(self, found: Findings, level: str) -> None:
        super().save(found, level)
        # The same trial settles what each backend would choose by itself.
        for name in self._names if len(self._names) > 1 else ():
            own = found.of_backend(name)
            if own.times and own.is_complete():
                entry = cache.make_entry(
                    self.problem, [name, *self._marks], self.device, own, level
                )
                cache.put(entry, replaces_up_to=cache.effort(entry))
