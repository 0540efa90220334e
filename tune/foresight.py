"""Compiles in the background what a later call will need.

A network's first forward pass meets its layers one by one, and leaves most cores idle. Meanwhile
they can make the kernels of its backward pass.
"""

import contextlib
import os
import threading
from collections.abc import Iterable

from hybridops import _backends
from hybridops._plan import Kernel

_lock = threading.Lock()
# The last is taken first, as backward takes the layers.
_wanted: list[tuple[Kernel, int]] = []
_workers: set[threading.Thread] = set()


def spare_cores() -> int:
    """The call that is waiting has up to 16 kernels of its own to compile."""
    cores = len(os.sched_getaffinity(0))
    return min(cores // 2, 16) if cores >= 4 else 0


def _next() -> tuple[Kernel, int] | None:
    with _lock:
        if _wanted and threading.main_thread().is_alive():
            return _wanted.pop()
        _workers.discard(threading.current_thread())
        return None


def _work() -> None:
    while job := _next():
        # The call that needs the kernel will try again, and report what goes wrong.
        with contextlib.suppress(Exception):
            _backends.binary(*job, stop=threading.Event())


def compile_soon(kernels: Iterable[Kernel], architecture: int) -> None:
    """A program that ends waits only for those that have begun."""
    with _lock, contextlib.suppress(RuntimeError):  # no thread may be had
        _wanted.extend((each, architecture) for each in reversed(list(kernels)))
        for _ in range(min(len(_wanted), spare_cores() - len(_workers))):
            worker = threading.Thread(target=_work, name="hybridops-compiler", daemon=False)
            worker.start()
            _workers.add(worker)
