"""Measures workloads beside the copy floor and their peers."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import hybridops
from hybridops._base.tensors import in_layout
from hybridops._base.workload import Instance, Model, Workload
from hybridops._dispatch import dispatcher
from hybridops.tune.timing import Timer, copy_microseconds, wall_microseconds

FORMAT = 1
PASSES = ("forward", "forward+backward")
PEERS = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def environment() -> dict[str, Any]:
    return {
        "format": FORMAT,
        "gpu": torch.cuda.get_device_name(),
        "hybridops": hybridops.__version__,
        "torch": str(torch.__version__),
        "triton": importlib.metadata.version("triton"),
    }


def passes(workload: Workload) -> tuple[str, ...]:
    return PASSES if workload.training else PASSES[:1]


def as_call(model: Model, instance: Instance, backward: bool) -> Callable[[], Sequence[Tensor]]:
    """A call that returns the outputs, and then the gradients of the inputs and the parameters."""
    leaves = [each.requires_grad_() for each in instance.leaves]

    def outputs() -> Sequence[Tensor]:
        found = model(instance.x)
        return found if isinstance(found, tuple) else (found,)

    @torch.no_grad()
    def forward() -> Sequence[Tensor]:
        return outputs()

    if not backward:
        return forward

    @functools.cache
    def gradient(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The same values for every model and dtype, in the layout of its own output."""
        generator = torch.Generator(leaves[0].device).manual_seed(0)
        values = torch.randn(shape, device=generator.device, generator=generator).bfloat16()
        if instance.gradient and values.dim() > 2:
            return in_layout(values.to(dtype), instance.gradient == "channels_last")
        return values.new_empty_strided(shape, strides, dtype=dtype).copy_(values)

    def both() -> Sequence[Tensor]:
        found = outputs()
        incoming = [gradient(y.shape, y.stride(), y.dtype) for y in found]
        return *found, *torch.autograd.grad(found, leaves, incoming)

    return both


@contextlib.contextmanager
def _contender(name: str, instance: Instance) -> Iterator[Model]:
    searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        if name not in PEERS:
            dispatcher.forget()
            with hybridops.use_backend(name):
                yield instance.ours
        elif mode := PEERS[name]:
            torch.compiler.reset()
            yield torch.compile(instance.stock, mode=mode, dynamic=False)
        else:
            yield instance.stock
    finally:
        torch.backends.cudnn.benchmark = searching


def measure(workload: Workload, contenders: Sequence[str]) -> list[dict[str, Any]]:
    """One row for each pass. A contender is a backend setting, or one of PEERS."""
    timer, instance = Timer(), workload.build("cuda")
    rows = []
    for number, name in enumerate(passes(workload)):
        moved = workload.crossings and workload.crossings[number] * instance.x.nbytes
        row: dict[str, Any] = {
            "workload": workload.name,
            "pass": name,
            "floor_us": moved and round(copy_microseconds(timer, moved), 1),
            "device_us": {},
            "wall_us": {},
            "winners": {},
        }
        for contender in contenders:
            with _contender(contender, instance) as model:
                call = as_call(model, instance, backward=number == 1)
                call()
                row["device_us"][contender] = round(timer.device_microseconds(call), 1)
                calls = 20 if row["device_us"][contender] < 1000 else 3
                row["wall_us"][contender] = round(wall_microseconds(call, calls), 1)
            if contender not in PEERS:
                row["winners"][contender] = [str(each) for each in dispatcher.winners().values()]
        rows.append(row)
    return rows
