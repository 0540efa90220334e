"""Times each op through each interface, on a small and a large size that no workload has.

python benchmarks/interfaces.py 'gn-*' rope
"""

import argparse
import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import hybridops
from hybridops._base.workload import Instance, Workload
from hybridops.tune import bench, workloads
from hybridops.tune.timing import Timer, copy_microseconds, wall_microseconds

_SMALL = 1 << 19
# A graph is captured, measured and recorded within so many calls.
_WARM_UP = 10
# By the workloads that they stand for. Each takes the input's shape.
_MODULES: dict[str, Callable[[Any], torch.nn.Module]] = {
    "bn-nhwc-28": lambda shape: hybridops.nn.BatchNorm2d(shape[1], activation="relu"),
    "gn-few": lambda shape: hybridops.nn.GroupNorm(32, shape[1], activation="silu"),
    "in-3d": lambda shape: hybridops.nn.InstanceNorm3d(
        shape[1], affine=True, activation="leaky_relu"
    ),
    "ln-1024": lambda shape: hybridops.nn.LayerNorm(shape[-1]),
    "rms-4096": lambda shape: hybridops.nn.RMSNorm(shape[-1]),
    "dw2-7": lambda shape: hybridops.nn.DepthwiseConv2d(shape[1], 7, padding=3),
}


def resized(workload: Workload) -> Iterator[Workload]:
    """The second axis stays unless it is long, as channels must fit their groups."""
    shape = [*workload.options["shape"]]
    free = [axis for axis in range(len(shape)) if axis != 1]
    for axis in {free[0], free[-1]}:
        shape[axis] = max(shape[axis] * 3 // 4, 1)
    yield workload.changed(shape=tuple(shape))
    while math.prod(shape) > _SMALL:
        axes = range(len(shape)) if shape[1] > 1024 and len(shape) > 2 else free
        longest = max(axes, key=lambda axis: shape[axis] * (4 if axis < 2 else 1))
        shape[longest] = max(shape[longest] // 4 * 2, 1)
    yield workload.changed(shape=tuple(shape))


def _ways(workload: Workload, instance: Instance) -> Iterator[tuple[str, str, Instance]]:
    """Each is an interface and a backend, and has its model as `ours`."""
    yield "eager", "torch", replace(instance, ours=instance.stock)
    for backend in ("cuda", "triton"):
        yield "function", backend, instance
        if make := _MODULES.get(workload.name):
            module = make(instance.x.shape).to(instance.x.device, instance.parameters[0].dtype)
            own = tuple(module.parameters())
            yield "module", backend, replace(instance, ours=module, parameters=own)
        yield "patch", backend, replace(instance, ours=hybridops.patch(copy.copy(instance.stock)))
    torch.compiler.reset()
    compiled = torch.compile(instance.stock, backend="hybridops")
    yield "backend", "auto", replace(instance, ours=compiled)


def measure(workload: Workload, alone: Callable[[], Any] = contextlib.nullcontext) -> str:
    """Microseconds on the device and of wall time, with backward if the workload has one."""
    instance, timer, cells = workload.build("cuda"), Timer(), []
    if workload.crossings:
        with alone():
            moved = workload.crossings[workload.training] * instance.x.nbytes
            cells.append(f"floor {copy_microseconds(timer, moved):.0f}")
    for interface, backend, way in _ways(workload, instance):
        with hybridops.use_backend(backend):
            call = bench.as_call(way.ours, way, workload.training)
            call()
            hybridops.finish_tuning()
            for _ in range(_WARM_UP):
                call()
            with alone():
                times = timer.device_microseconds(call, 7), wall_microseconds(call, 10)
        cells.append("{}/{} {:.0f}/{:.0f}".format(interface, backend, *times))
    return f"{workload.name} {workload.options['shape']}: {', '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", help="as for `hybridops bench`")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}; microseconds on the device / of wall time")
    for workload in workloads.select(options.patterns):
        for each in resized(workload):
            print(measure(each), flush=True)


if __name__ == "__main__":
    main()
