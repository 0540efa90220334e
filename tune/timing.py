"""Times work on the GPU. The tuner and the benchmark both measure this way."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from hybridops._base.plan import describe_device
from hybridops._runtime import torch_private

FLUSH_BYTES = 192 << 20
_CYCLES_PER_SECOND = 2e9  # at least any GPU's clock, so that a spin lasts no less than asked


class Timer:
    """Holds the buffer that flushes L2, on the current device."""

    def __init__(self) -> None:
        l2_bytes = describe_device(torch.cuda.current_device()).l2_bytes
        size = max(FLUSH_BYTES, 2 * l2_bytes) // 4
        self._flush = torch.zeros(size, dtype=torch.float32, device="cuda")

    def device_microseconds(self, call: Callable[[], object], repeats: int = 15) -> float:
        """The median time between events around the call, each time from a cold L2."""
        call()
        began = time.perf_counter()
        call()
        head_start = min(2 * (time.perf_counter() - began) + 1e-4, 0.02)
        events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(repeats)
        ]
        for start, end in events:
            # Reading leaves no dirty lines for the call to write back.
            self._flush.sum()
            # The host queues the whole call meanwhile, so that gaps between launches do not count.
            torch_private.spin(int(head_start * _CYCLES_PER_SECOND))
            start.record()
            call()
            end.record()
        events[-1][1].synchronize()
        return 1e3 * statistics.median(float(start.elapsed_time(end)) for start, end in events)


def copy_microseconds(timer: Timer, bytes_moved: float) -> float:
    """The copy floor: the time to read half of these bytes, and to write them."""
    source = torch.randn(max(int(bytes_moved) // 8, 1), device="cuda")
    return timer.device_microseconds(functools.partial(torch.empty_like(source).copy_, source))


def wall_microseconds(call: Callable[[], object], calls: int = 20, repeats: int = 3) -> float:
    """The time of one call among many that are made back to back."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times) / calls
