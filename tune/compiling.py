"""Compiles many kernels at once: for a call that waits, and ahead of one that is yet to come."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from types import TracebackType

from hybridops._base.plan import Binary, Kernel, Plan
from hybridops._runtime import backends
from hybridops._runtime.backends import Candidate
from hybridops.tune.entry import LATE

# A call has waited in vain for these, and no other call of this process will.
_too_slow: set[Kernel] = set()


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), 16)


def spare_cores() -> int:
    """A call that waits may want all the others. There are none once the program has ended."""
    cores = len(os.sched_getaffinity(0))
    return min(cores // 2, 16) if cores >= 4 and threading.main_thread().is_alive() else 0


class _Queue:
    """Up to `width()` threads take the latest batch first, as backward takes the layers."""

    def __init__(self, width: Callable[[], int]) -> None:
        self._width = width
        self._empty()
        os.register_at_fork(after_in_child=self._empty)  # the child has none of the threads

    def _empty(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self._jobs: list[tuple[futures.Future[Binary], Kernel, int, threading.Event]] = []

    def add(
        self, kernels: Iterable[Kernel], architecture: int, stop: threading.Event
    ) -> dict[Kernel, futures.Future[Binary]]:
        batch = {kernel: futures.Future[Binary]() for kernel in kernels}
        with self._lock:
            self._jobs += [(batch[each], each, architecture, stop) for each in reversed(batch)]
            for _ in range(min(len(self._jobs), self._width() - self._threads)):
                threading.Thread(target=self._work, name="hybridops-compiler", daemon=False).start()
                self._threads += 1
        return batch

    def _work(self) -> None:
        while True:
            with self._lock:
                if not (self._jobs and self._width()):
                    self._threads -= 1
                    return
                future, kernel, architecture, stop = self._jobs.pop()
            try:
                if not stop.is_set() and future.set_running_or_notify_cancel():
                    future.set_result(backends.binary(kernel, architecture, stop))
            except Exception as error:  # each compiler has exceptions of its own
                future.set_exception(error)


_urgent, _ahead = _Queue(_cores), _Queue(spare_cores)


def precompile(kernels: Iterable[Kernel], architecture: int) -> None:
    """A program that ends waits only for those that have begun. An error is left to the call that
    needs the kernel.
    """
    with contextlib.suppress(RuntimeError):  # no thread may be had
        _ahead.add(kernels, architecture, threading.Event())


class Compilation:
    """Starts with each backend's best guess. Leaving the block drops what is unfinished."""

    def __init__(
        self, plans: Mapping[Candidate, Plan], architecture: int, deadline: float | None
    ) -> None:
        def is_hopeless(plan: Plan) -> bool:
            kernels = _too_slow.intersection(each.kernel for each in plan.launches)
            return not all(backends.is_compiled(each, architecture) for each in kernels)

        self._deadline, self._stop = deadline, threading.Event()
        self._skipped = {c: LATE for c in plans if deadline is not None and is_hopeless(plans[c])}
        plans = {each: plan for each, plan in plans.items() if each not in self._skipped}
        names = [candidate.backend for candidate in plans]
        ranks = {candidate: names[:i].count(names[i]) for i, candidate in enumerate(plans)}
        by_rank = sorted(plans, key=ranks.__getitem__)
        kernels = (each.kernel for c in by_rank for each in plans[c].launches)
        self._started = _urgent.add(kernels, architecture, self._stop)
        self._needs = {c: [self._started[each.kernel] for each in plans[c].launches] for c in plans}

    def __enter__(self) -> "Compilation":
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._stop.set()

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
