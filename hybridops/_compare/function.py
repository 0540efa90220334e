"""`compare`: whether a patched model is right, how fast it is, and what is left."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hybridops._base.precision import without_tf32
from hybridops._compare import advice, measure
from hybridops._compare.copies import copy_of, tensors_in
from hybridops._compare.result import Comparison, Measurement, RemainingOp
from hybridops._compare.step import Inputs, Results, Step
from hybridops._dispatch.finishing import finish_tuning
from hybridops._patch.model import patch, unpatch
from hybridops._patch.report import patch_report
from hybridops._runtime.override import use_backend

_LISTED = 6
_NO_MEMORY = "The run in float32 ran out of memory, so there are no errors. Try a smaller input."
_NO_OUTPUTS = "There are no errors, as the outputs hold no floating tensors or differ in shape."
_DRAWS = (
    "The model draws random numbers, which can differ with the dtype and the layout. If both "
    "errors are large, compare it in evaluation mode."
)
_HOST = (
    "The patched step waits for the host. A larger batch or a CUDA graph would use the GPU better."
)


def _in_float32(model: nn.Module, inputs: Inputs, device: torch.device) -> Results:
    """With neither autocast, nor TF32, nor any kernel of ours."""
    wide = unpatch(copy_of(model, widened=True))
    with without_tf32(), torch.autocast(device.type, enabled=False), use_backend("torch"):
        return Step(wide, copy_of(inputs, widened=True), device).results()


def _exact(model: nn.Module, inputs: Inputs, device: torch.device) -> Results | None:
    try:
        return _in_float32(model, inputs, device)
    except torch.OutOfMemoryError:
        return None
    except RuntimeError as error:
        if "legacy and new APIs" not in str(error) or not torch.backends.cudnn.allow_tf32:
            raise
    # The model reads cuDNN's older switch, as a CTC loss does. Torch needs both to agree for that.
    torch.backends.cudnn.allow_tf32 = False
    try:
        return _exact(model, inputs, device)
    finally:
        torch.backends.cudnn.allow_tf32 = True


def _device_of(model: nn.Module, inputs: Inputs) -> torch.device:
    gpus = {each.device for each in tensors_in((model, inputs)) if each.is_cuda}
    if len(gpus) > 1:
        raise RuntimeError(f"compare needs a model and inputs on one GPU, not on {len(gpus)}")
    return gpus.pop() if gpus else torch.device("cpu")


def _remaining(step: Step, profile: measure.Profile) -> Iterator[RemainingOp]:
    with step.prepared() as inputs:
        report = patch_report(step.model, *inputs.args, **inputs.kwargs)
    for name, (calls, ms) in sorted(profile.ops.items(), key=lambda op: -op[1][1])[:_LISTED]:
        yield RemainingOp(name, calls, ms, *advice.explain(name, step.model, step.device, report))


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `model(*args, **kwargs)` stock and patched, and returns their errors and their speed.

    It runs in the model's mode and the caller's autocast, with backward if gradients are on. It
    works on copies, so the model, the inputs and the random state stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. Of a pipeline, pass "
            "one of its modules."
        )
    if any(nn.parameter.is_lazy(each) for each in tensors_in(model)):
        raise RuntimeError("the model has lazy layers, so call it once before compare")
    inputs = Inputs(args, kwargs)
    device = _device_of(model, inputs)
    exact = _exact(model, inputs, device)
    stock = unpatch(copy_of(model))
    twin = patch(copy_of(stock, sharing=stock.parameters()))
    steps = [Step(each, inputs, device) for each in (stock, twin)]

    errors, draws = [], False
    for step in steps:
        found = step.results()
        due, draws = exact or Results([], [], False), draws or found.draws
        errors.append(
            (
                measure.error(found.outputs, due.outputs),
                measure.error(found.gradients, due.gradients),
            )
        )
    finish_tuning()
    times = measure.wall_ms(steps)
    profiles = [measure.profile(step) for step in steps]
    before, after = (
        Measurement(*own, wall, profile.device_ms, measure.peak_mib(step))
        for step, own, wall, profile in zip(steps, errors, times, profiles, strict=True)
    )
    is_gpu = device.type == "cuda"
    notes = {
        _NO_MEMORY: exact is None,
        _NO_OUTPUTS: exact is not None and None in (before.output_error, after.output_error),
        _DRAWS: draws,
        _HOST: is_gpu and after.pace == "host",
    }
    return Comparison(
        torch.cuda.get_device_name(device) if is_gpu else "the CPU",
        before,
        after,
        tuple(_remaining(steps[1], profiles[1])),
        tuple(note for note, applies in notes.items() if applies),
    )
