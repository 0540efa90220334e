"""`compare`: whether a patched model is right, how fast it is, and what is left."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from hybridops._base.precision import without_tf32
from hybridops._compare import advice, measure
from hybridops._compare.copies import copy_of, tensors_in
from hybridops._compare.result import Comparison, Measurement, RemainingOp
from hybridops._compare.step import Inputs, Results, Step
from hybridops._dispatch.finishing import finish_tuning
from hybridops._patch import sites
from hybridops._patch.keeping import Held
from hybridops._patch.model import is_function, patch, unpatch
from hybridops._patch.report import patch_report
from hybridops._runtime.override import use_backend

_LISTED = 6
_NARROW = torch.float16, torch.bfloat16
_NO_MEMORY = "The run in float32 ran out of memory, so there are no errors. Try a smaller input."
_NO_FLOAT32 = "The function fails in float32, so there are no errors."
_NO_OUTPUTS = "There are no errors, as the outputs hold no floating tensors or differ in shape."
_DRAWS = (
    "The model draws random numbers, which can differ with the dtype and the layout. If both "
    "errors are large, compare it in evaluation mode."
)
_HOST = "The patched step waits for the host. hybridops.patch_report tells what is not captured."


def _step_of(model: nn.Module, inputs: Inputs, device: torch.device) -> Step:
    return Step(model, Held(model), inputs, device)


@contextlib.contextmanager
def _widened(held: Held) -> Iterator[None]:
    """A function cannot be copied, so its tensors change for a while. Its autocast stays off."""
    narrow = [(x, x.data) for x in held.tensors if x.is_leaf and x.dtype in _NARROW]
    usual = torch.set_autocast_enabled
    with (
        held.kept(),
        mock.patch.object(torch, "set_autocast_enabled", lambda e, _: usual(e, False)),
    ):
        try:
            for x, values in narrow:
                x.data = values.float()
            yield
        finally:
            for x, values in narrow:
                x.grad, x.data = None, values


def _in_float32(stock: Step, inputs: Inputs) -> Results:
    """With neither autocast, nor TF32, nor any kernel of ours."""
    wide = copy_of(inputs, widened=True, sharing=stock.held.objects())
    with without_tf32(), torch.autocast(stock.device.type, enabled=False), use_backend("torch"):
        if isinstance(stock.call, nn.Module):
            return _step_of(copy_of(stock.call, widened=True), wide, stock.device).results()
        with _widened(stock.held):
            return Step(stock.call, stock.held, wide, stock.device).results()


def _exact(stock: Step, inputs: Inputs) -> Results | str:
    """Or else a note."""
    try:
        return _in_float32(stock, inputs)
    except torch.OutOfMemoryError:
        return _NO_MEMORY
    except RuntimeError as error:
        if "legacy and new APIs" not in str(error) or not torch.backends.cudnn.allow_tf32:
            if isinstance(stock.call, nn.Module):
                raise
            return _NO_FLOAT32
    # The model reads cuDNN's older switch, as a CTC loss does. Torch needs both to agree for that.
    torch.backends.cudnn.allow_tf32 = False
    try:
        return _exact(stock, inputs)
    finally:
        torch.backends.cudnn.allow_tf32 = True


def _device_of(held: Held, inputs: Inputs) -> torch.device:
    gpus = {each.device for each in (*held.tensors, *tensors_in(inputs)) if each.is_cuda}
    if len(gpus) > 1:
        raise RuntimeError(f"compare needs a model and inputs on one GPU, not on {len(gpus)}")
    return gpus.pop() if gpus else torch.device("cpu")


def _in_mode(mode: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: sites.run_in(mode, function, args, kwargs)


def _steps(model: Any, inputs: Inputs, with_compile: bool) -> list[Step]:
    """Stock, patched, and perhaps compiled."""
    held = Held(model, *inputs)
    if any(nn.parameter.is_lazy(x) for _, each in held.modules for x in each.parameters()):
        raise RuntimeError("the model has lazy layers, so call it once before compare")
    device = _device_of(held, inputs)
    if isinstance(model, nn.Module):
        stock = unpatch(copy_of(model))
        twin = functools.partial(copy_of, stock, sharing=[*stock.parameters()])
        models: list[Any] = [
            stock,
            patch(twin()),
            *[torch.compile(twin()) for _ in range(with_compile)],
        ]
        return [_step_of(each, inputs, device) for each in models]
    original = unpatch(model)
    calls = [_in_mode(sites.STOCK, original), patch(original)]
    calls += (torch.compile(original) for _ in range(with_compile))
    return [Step(each, held, inputs, device) for each in calls]


def _remaining(step: Step) -> Iterator[RemainingOp]:
    # The profiler sees no op inside a CUDA graph.
    with mock.patch.dict(os.environ, HYBRIDOPS_GRAPHS="0"):
        ops = measure.profile(step).ops
    with step.prepared() as inputs:
        report = patch_report(step.call, *inputs.args, **inputs.kwargs)
    weights = [each for each in step.held.tensors if isinstance(each, nn.Parameter)]
    for name, (calls, ms) in sorted(ops.items(), key=lambda op: -op[1][1])[:_LISTED]:
        yield RemainingOp(name, calls, ms, *advice.explain(name, weights, step.device, report))


def _paid_off_after(first: list[float], wall: float, stock: float) -> int | None:
    lost = max(sum(first) - len(first) * stock, 0)
    return len(first) + math.ceil(lost / (stock - wall)) if wall < stock else None


def compare(model: Any, /, *args: Any, with_compile: bool = False, **kwargs: Any) -> Comparison:
    """Runs `model(*args, **kwargs)` stock and patched, and returns their errors and their speed.

    The model may also be a bound method or a function. It runs in its own mode and the caller's
    autocast, with backward if gradients are on. `with_compile` adds torch.compile. The model, the
    inputs and the random state stay as they were.
    """
    if not (isinstance(model, nn.Module) or is_function(model)):
        raise TypeError(
            f"model must be a torch.nn.Module or a function, not {type(model).__name__}. Of a "
            "pipeline, pass one of its modules or its methods."
        )
    inputs = Inputs(args, kwargs)
    steps = _steps(model, inputs, bool(with_compile))
    exact, device = _exact(steps[0], inputs), steps[0].device
    due = Results([], [], False) if isinstance(exact, str) else exact
    firsts = [measure.first_ms(step) for step in steps]
    finish_tuning()
    errors, draws = [], False
    for found in (step.results() for step in steps):
        pairs = (found.outputs, due.outputs), (found.gradients, due.gradients)
        errors.append([measure.error(*each) for each in pairs])
        draws |= found.draws
    finish_tuning()
    with steps[0].held.kept():
        times = measure.wall_ms(steps)
        before, after, *compiled = (
            Measurement(
                own[0],
                own[1],
                wall,
                measure.profile(step).device_ms,
                measure.peak_mib(step),
                first[0],
                _paid_off_after(first, wall, times[0]),
            )
            for step, own, wall, first in zip(steps, errors, times, firsts, strict=True)
        )
        remaining = tuple(_remaining(steps[1]))
    is_gpu = device.type == "cuda"
    notes = {
        exact if isinstance(exact, str) else _NO_OUTPUTS: None in (e[0] for e in errors),
        _DRAWS: draws,
        _HOST: is_gpu and after.pace == "host",
    }
    return Comparison(
        torch.cuda.get_device_name(device) if is_gpu else "the CPU",
        before,
        after,
        remaining,
        tuple(note for note, applies in notes.items() if applies),
        *compiled,
    )
