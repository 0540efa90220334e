"""One problem's way to its winner, in steps that are short enough to take between calls."""

import functools
import time
from collections.abc import Container
from typing import Any

from hybridops._base import store
from hybridops._runtime.building import Urgency
from hybridops.tune import cache, isolation
from hybridops.tune.entry import Findings
from hybridops.tune.search import Answer, Search

# In seconds: when memory is looked at again, and when another process's trial is given up on.
_RETRY, _PATIENCE = 5.0, 30.0


class Task:
    """While it `is_fallback`, the problem does not even run on its best guess yet.

    One trial serves a bucket. So a task that finds its own among the `busy` ones waits its turn.
    """

    def __init__(self, search: Search[Any], first: Answer, busy: Container[str]) -> None:
        self.search, self.is_fallback, self._latest = search, first.is_fallback, first
        self._found, self._retry_at = Findings(), 0.0
        self._recalled, self.scratch_bytes = search.known(), search.scratch_bytes()
        # Processes with the same GPUs take one problem each, and find the others' in the cache.
        self.bucket = cache.bucket_name(search.problem, search.backends, search.device)
        self.claim = store.Claim(self.bucket, patience=_PATIENCE)
        self._is_queued = self.bucket in busy
        self._compile()

    def _compile(self) -> None:
        search = self.search
        self.compilation = (
            search.compile([search.foremost()], Urgency.SOON)
            if self.is_fallback
            else search.compile(() if self._is_queued else search.likely, Urgency.LATER)
        )

    @property
    def runs_on_its_fallback(self) -> bool:
        """One that only waits for a winner from elsewhere keeps its guess meanwhile."""
        return self._latest.is_fallback

    def is_short_of_memory(self) -> bool:
        return time.monotonic() < self._retry_at

    def best_guess(self) -> Answer:
        """This waits for the compiler, if it must."""
        self._latest, self.is_fallback = self.search.untried(), False
        if not self._latest.is_final:
            self._compile()
        return self._latest

    def advance(self, until: float, insists: bool) -> Answer | None:
        """A better answer, if there is one by about then. One that `insists` tries any memory."""
        search = self.search
        if self.is_fallback:
            return self.best_guess()
        # Another process may have found the winner meanwhile, or this one for a similar size.
        if (known := search.known()) and known != self._recalled:
            self._recalled, self.is_fallback = known, True
            self._compile()
            return self.best_guess() if search.is_ready(known) else None
        if self._is_queued:
            self._is_queued = False
            self._compile()
            if not self.compilation.is_done():
                return None
        if not (insists or isolation.has_room(search.index, self.scratch_bytes)):
            self._retry_at = time.monotonic() + _RETRY
            return None
        if not self.claim.take():
            return None
        trial = functools.partial(search.resume, self._found, until)
        with isolation.apart(search.index):
            found = isolation.outside_any_pool(search.index, trial)
        if found is None and search.is_short and not insists:
            self._retry_at = time.monotonic() + _RETRY
            self.claim.release()
            return None
        if found is None:
            return self._latest._replace(is_final=True)
        self._found = found
        return search.answer(found) if found.is_complete() else None
