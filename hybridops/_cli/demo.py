"""Runs a few of the benchmark's workloads, forward and backward, beside eager PyTorch."""

from dataclasses import dataclass

import torch

from hybridops._base.precision import without_tf32
from hybridops._base.workload import Instance, Workload
from hybridops._dispatch import dispatcher
from hybridops.tune import bench, workloads
from hybridops.tune.timing import Timer

LABELS = ("workload", "input", "winners, from forward to backward")
FIGURES = ("error", "ours, µs", "eager, µs", "speed-up")

_SHOWN = (
    "bn-nchw-56",
    "bn-nhwc-14-res",
    "gn-nhwc-64",
    "tail",
    "convt-block",
    "dw-4-causal",
    "separable-bf16",
    "nll",
    "vae-small",
)
# Relative to the norm of PyTorch's float32 result. One rounding at ReLU's kink flips a whole
# gradient, which outweighs the arithmetic; the parity suite avoids that, and is much stricter.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Result:
    workload: Workload
    winners: list[str]
    error: float
    microseconds: tuple[float, ...]

    @property
    def matches(self) -> bool:
        return self.error <= _TOLERANCES[self.workload.options["dtype"]]

    def cells(self) -> list[str]:
        dtype = str(self.workload.options["dtype"]).removeprefix("torch.")
        described = f"{'x'.join(map(str, self.workload.options['shape']))} {dtype}"
        cells = [self.workload.name, described, "\n".join(self.winners), f"{self.error:.0e}"]
        if not self.microseconds:
            return [*cells, "-", "-", "-"]
        ours, eager = self.microseconds
        return [*cells, f"{ours:.0f}", f"{eager:.0f}", f"{eager / ours:.1f}x"]


def _error(workload: Workload, instance: Instance, device: str) -> float:
    """The worst among the output and the gradients."""
    wide = workload.changed(dtype=torch.float32).build(device)
    with torch.no_grad():
        for copy, original in zip(wide.tensors, instance.tensors, strict=True):
            copy.copy_(original)
    ours = bench.as_call(instance.ours, instance, backward=True)()
    expected = bench.as_call(wide.stock, wide, backward=True)()
    # The gradient of a bias that BatchNorm cancels is zero, and PyTorch's is rounding noise.
    least = 0.01 * expected[0].norm()
    errors = [(a - b).norm() / b.norm().maximum(least) for a, b in zip(ours, expected, strict=True)]
    return torch.stack(errors).max().item()


def _run_one(workload: Workload, device: str) -> Result:
    instance = workload.build(device)
    dispatcher.forget()
    # TF32's rounding would give some of the pooling windows another winner.
    with without_tf32():
        error = _error(workload, instance, device)
    times: tuple[float, ...] = ()
    if device == "cuda":
        dispatcher.forget()
        calls = (bench.as_call(model, instance, True) for model in (instance.ours, instance.stock))
        times = tuple(map(Timer().device_microseconds, calls))
    winners = [str(each) for each in dispatcher.winners().values()] or ["torch"]
    return Result(workload, winners, error, times)


def run() -> list[Result]:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        return [_run_one(each, "cuda") for each in workloads.select(_SHOWN)]
    return [_run_one(each.shrunk(), "cpu") for each in workloads.select(_SHOWN)]
