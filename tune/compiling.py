"""Compiles the kernels of many candidates at once, for as long as the caller can wait."""

import os
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from types import TracebackType

from hybridops import _backends
from hybridops._backends import Candidate
from hybridops._plan import Kernel, Plan
from hybridops.tune.entry import LATE

# A call has waited in vain for these, and no other call of this process will.
_too_slow: set[Kernel] = set()


class Compilation:
    """Starts with each backend's best guess. Leaving the block drops what is unfinished."""

    def __init__(
        self, plans: Mapping[Candidate, Plan], architecture: int, deadline: float | None
    ) -> None:
        def is_hopeless(plan: Plan) -> bool:
            kernels = _too_slow.intersection(each.kernel for each in plan.launches)
            return not all(_backends.is_compiled(each, architecture) for each in kernels)

        self._deadline = deadline
        self._skipped = {c: LATE for c in plans if deadline is not None and is_hopeless(plans[c])}
        plans = {each: plan for each, plan in plans.items() if each not in self._skipped}
        names = [candidate.backend for candidate in plans]
        ranks = {candidate: names[:i].count(names[i]) for i, candidate in enumerate(plans)}
        by_rank = sorted(plans, key=ranks.__getitem__)
        kernels = dict.fromkeys(each.kernel for c in by_rank for each in plans[c].launches)
        self._pool = futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16))
        self._stop = threading.Event()
        self._started = {
            kernel: self._pool.submit(_backends.binary, kernel, architecture, self._stop)
            for kernel in kernels
        }
        self._needs = {c: [self._started[each.kernel] for each in plans[c].launches] for c in plans}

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

    def wait(self) -> dict[Candidate, str]:
        """Why some candidates are not ready. It waits past the deadline only while none is."""
        patience = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        pending = futures.wait(self._started.values(), patience).not_done
        while pending and all(map(self._obstacle, self._needs)):
            pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED).not_done
        _too_slow.update(kernel for kernel, future in self._started.items() if future.running())
        return self._skipped | {c: why for c in self._needs if (why := self._obstacle(c))}
