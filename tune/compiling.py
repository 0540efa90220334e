"""Compiles the kernels of many candidates at once, for as long as the caller can wait."""

import os
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from types import TracebackType

from hybridops import _backends
from hybridops._backends import Candidate
from hybridops._plan import Plan
from hybridops.tune.entry import LATE


class Compilation:
    """Starts with each backend's best guess. Leaving the block drops what is unfinished."""

    def __init__(self, plans: Mapping[Candidate, Plan], architecture: int) -> None:
        names = [candidate.backend for candidate in plans]
        ranks = {candidate: names[:i].count(names[i]) for i, candidate in enumerate(plans)}
        by_rank = sorted(plans, key=ranks.__getitem__)
        kernels = dict.fromkeys(each.kernel for c in by_rank for each in plans[c].launches)
        self._pool = futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16))
        self._stop = threading.Event()
        started = {
            kernel: self._pool.submit(_backends.binary, kernel, architecture, self._stop)
            for kernel in kernels
        }
        self._needs = {c: [started[each.kernel] for each in plans[c].launches] for c in plans}

    def __enter__(self) -> "Compilation":
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._stop.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _obstacle(self, candidate: Candidate) -> str | None:
        needs = self._needs[candidate]
        errors = [each.exception() for each in needs if each.done() and each.exception()]
        if errors:
            return f"it does not compile: {errors[0]}"
        return None if all(each.done() for each in needs) else LATE

    def wait(self, deadline: float | None) -> dict[Candidate, str]:
        """Why some candidates are not ready. It waits past the deadline only while none is."""
        every = {each for needs in self._needs.values() for each in needs}
        patience = None if deadline is None else max(deadline - time.monotonic(), 0)
        pending = futures.wait(every, patience).not_done
        while pending and all(map(self._obstacle, self._needs)):
            pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED).not_done
        return {each: why for each in self._needs if (why := self._obstacle(each))}
