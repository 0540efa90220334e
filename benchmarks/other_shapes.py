"""Measures `auto` away from the benchmark: on odd shapes, and at ten times a workload's size.

The odd shapes are in no shipped table, so they are tuned on first sight.
"""

from collections.abc import Iterator

import torch

from hybridops._base import settings
from hybridops._base.workload import Workload
from hybridops.tune import bench, workloads
from hybridops.tune.timing import Timer

_FP16 = torch.float16
# Each is the op of a workload, with another shape and perhaps another dtype.
_ODD = (
    ("bn-nchw-56", (63, 250, 55, 55), None),
    ("bn-nchw-56", (127, 250, 55, 55), _FP16),
    ("bn-nchw-56", (1, 96, 1000, 1000), _FP16),
    ("bn-nhwc-28", (250, 120, 29, 29), _FP16),
    ("bn-nhwc-112", (250, 24, 113, 113), None),
    ("bn-nhwc-14-res", (255, 960, 15, 15), _FP16),
    ("gn-nchw-64", (15, 320, 65, 65), _FP16),
    ("gn-nchw-512", (1, 128, 1001, 1001), _FP16),
    ("gn-nhwc-64", (15, 320, 65, 65), _FP16),
    ("gn-nhwc-512", (1, 256, 500, 500), _FP16),
    ("dw-9-gelu", (31, 1000, 2047), None),
    ("dw-4-causal", (1, 4096, 16383), _FP16),
    ("nll", (4099, 12287), _FP16),
)
# Ten times these fit in memory, and their own size hides the launch.
_GROWN = "bn-nchw-56", "bn-nhwc-14-res", "gn-nchw-512", "gn-nhwc-512", "tail", "dw-9-gelu", "nll"


def _odd() -> Iterator[Workload]:
    for name, shape, dtype in _ODD:
        (like,) = workloads.select([name])
        yield like.changed(shape=shape, dtype=dtype or like.options["dtype"])


def _cost(workload: Workload) -> tuple[float, int]:
    """The time of forward plus backward, and the most memory that they take besides the inputs."""
    instance, timer = workload.build("cuda"), Timer()
    call = bench.as_call(instance.ours, instance, backward=True)
    time = timer.device_microseconds(call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return time, torch.cuda.max_memory_allocated() - before


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; microseconds and times the floor, in both passes")
    for workload in _odd():
        rows = bench.measure(workload, ["auto"])
        times = [(row["device_us"]["auto"], row["floor_us"]) for row in rows]
        cells = (f"{time:.1f} {time / floor:.2f}" for time, floor in times)
        print(workload.name, workload.options, *cells, sep="  ", flush=True)
    print("At ten times the batch: the growth of the time, and of the peak memory")
    for workload in workloads.select(_GROWN):
        batch, *rest = workload.options["shape"]
        grown = workload.changed(shape=(10 * batch, *rest))
        pairs = zip(_cost(workload), _cost(grown), strict=True)
        print(workload.name, *(f"{large / small:.2f}" for small, large in pairs), flush=True)


if __name__ == "__main__":
    with settings.waiting():
        main()
