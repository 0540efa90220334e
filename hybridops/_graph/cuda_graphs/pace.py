"""Measures, without waiting, whether the GPU waits for the host."""

import time
from typing import Any

import torch

from hybridops._runtime import backends

# The shares of the host's time by which the GPU may fall behind it: if it has kept up all along,
# and if it has only waited in forward. A network's first layers often end backward with a lag.
_SHARE, _SHARE_AFTER_WAITING = 0.15, 0.35
_LATENCY = 50e-6


class Pace:
    """Make it before forward's launches. Call `stop` after them, and again after backward's."""

    def __init__(self, index: int) -> None:
        self._index, self._marks = index, list[tuple[Any, Any]]()
        self._mark()
        self._began = time.perf_counter()

    def stop(self) -> None:
        self.host_seconds = time.perf_counter() - self._began
        self._mark()

    def _mark(self) -> None:
        # An event on an idle stream gives the host's time on the GPU's clock.
        idle = backends.module("cuda", "host.driver").private_stream(self._index, Pace)
        queued, done = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        queued.record(torch.cuda.ExternalStream(idle, self._index))
        done.record(torch.cuda.current_stream(self._index))
        self._marks.append((queued, done))

    def is_the_hosts(self) -> bool | None:
        """None until the GPU has finished."""
        if len(self._marks) < 2 or not all(e.query() for mark in self._marks for e in mark):
            return None
        before, *lags = (queued.elapsed_time(done) / 1e3 for queued, done in self._marks)
        usual, most = (each * self.host_seconds for each in (_SHARE, _SHARE_AFTER_WAITING))
        # Without a wait, the lag that the step before has left is still there.
        allowed = most if lags[0] < 2 * _LATENCY else usual + min(before, most)
        return bool(lags[-1] < allowed + _LATENCY)
