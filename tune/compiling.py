"""Has the workers compile the kernels of many candidates, and tells which are ready."""

import time
import weakref
from collections.abc import Mapping
from concurrent import futures

from hybridops._base.plan import Plan
from hybridops._runtime import backends, building
from hybridops._runtime.backends import Candidate
from hybridops.tune.entry import LATE

# A call has waited in vain for these, and no other call of this process will.
_too_slow = weakref.WeakSet[futures.Future[None]]()


class Compilation:
    """Starts with each backend's best guess. What is unfinished goes on, for the cache."""

    def __init__(
        self, plans: Mapping[Candidate, Plan], architecture: int, urgency: building.Urgency
    ) -> None:
        names = [candidate.backend for candidate in plans]
        ranks = {candidate: names[:i].count(names[i]) for i, candidate in enumerate(plans)}
        self._needs = {
            each: building.submit(backends.missing(plans[each], architecture), urgency)
            for each in sorted(plans, key=ranks.__getitem__)
        }
        self._unseen = [each for needs in self._needs.values() for each in needs]

    def is_done(self) -> bool:
        """This is asked often, so it looks at each finished kernel only once."""
        while self._unseen and self._unseen[-1].done():
            self._unseen.pop()
        return not self._unseen

    def pending(self) -> set[futures.Future[None]]:
        return {each for each in self._unseen if not each.done()}

    def _obstacle(self, candidate: Candidate) -> str | None:
        needs = self._needs[candidate]
        errors = [each.exception() for each in needs if each.done() and each.exception()]
        if errors:
            return f"it does not compile: {errors[0]}"
        return None if all(each.done() for each in needs) else LATE

    def wait(self, deadline: float | None) -> dict[Candidate, str]:
        """Why some candidates are not ready. It waits past the deadline only while none is."""
        if deadline is None:
            futures.wait(self.pending())
        else:
            futures.wait(self.pending().difference(_too_slow), max(deadline - time.monotonic(), 0))
        while (pending := self.pending()) and all(map(self._obstacle, self._needs)):
            futures.wait(pending, return_when=futures.FIRST_COMPLETED)
        _too_slow.update(pending)
        building.defer(pending)
        return {each: why for each in self._needs if (why := self._obstacle(each))}
