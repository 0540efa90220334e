"""Measures, without waiting, whether the GPU waits for the host."""

import time

import torch

from hybridops._runtime import backends

# The GPU keeps up if it ends within this share of the host's time after it, or these seconds.
_SHARE, _LATENCY = 0.15, 50e-6


class Pace:
    """Make it before forward's launches. Call `stop` after them, and again after backward's."""

    def __init__(self, index: int) -> None:
        self._index, self._began = index, time.perf_counter()

    def stop(self) -> None:
        self.host_seconds = time.perf_counter() - self._began
        # An event on an idle stream gives the host's time on the GPU's clock.
        idle = backends.module("cuda", "host.driver").private_stream(self._index, Pace)
        self._queued, self._done = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._queued.record(torch.cuda.ExternalStream(idle, self._index))
        self._done.record(torch.cuda.current_stream(self._index))

    def is_the_hosts(self) -> bool | None:
        """None until the GPU has finished."""
        if not (self._done.query() and self._queued.query()):
            return None
        lag = self._queued.elapsed_time(self._done) / 1e3
        return bool(lag < _SHARE * self.host_seconds + _LATENCY)
