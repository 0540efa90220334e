"""`scale_shift`: its calls into the dispatcher, and its gradients.

`numbers` are a ScaleShiftProblem's factor, offset and gain.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hybridops._base.activations import activate, gate, is_gate
from hybridops._base.tensors import (
    dense,
    dtype_of,
    empty_in_layout,
    in_layout,
    is_dense,
    is_in_layout,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import masks
from hybridops._ops.layout.op import arranged
from hybridops._ops.norm import gradients
from hybridops._ops.norm.arithmetic import scaled_and_shifted, spread
from hybridops._ops.scale_shift.folding import fold, in_order
from hybridops._ops.scale_shift.problem import INPUTS, ScaleShiftProblem, Slope, own_gradients

# x, the scale, the shift, the residual and its scale.
Tensors = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
Numbers = tuple[float, float, float]
NO_NUMBERS = 1.0, 0.0, 1.0


def _run(
    problem: ScaleShiftProblem, setting: str, tensors: dict[str, Any], numbers: Numbers
) -> None:
    problem = problem._replace(scales_residual=tensors["residual_scale"] is not None)
    operands = [each and tensors[name] for name, each in problem.operands().items()]
    dispatcher.run(problem, setting, operands, numbers if problem.numbers else ())


def forward(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    factor: float,
    offset: float,
    gain: float,
    activation: str | None,
    dtype: torch.dtype,
    masked: bool,
    setting: str,
    overwrites: bool = False,
) -> Results:
    x, numbers = dense(x), (factor, offset, gain)
    channels_last = not x.is_contiguous()
    folding = fold(x, channels_last, scale, shift)
    assert folding is not None
    y = x if overwrites else torch.empty_like(x, dtype=dtype)
    tensors = {"x": x, "y": y, "mask": masks.new_mask(x) if masked else None}
    for name, each in (("scale", scale), ("shift", shift), ("residual_scale", residual_scale)):
        tensors[name] = in_order(each, x.dim(), channels_last)
    tensors["residual"] = None if residual is None else arranged(residual, channels_last, setting)
    options = dtype_of(residual), numbers != NO_NUMBERS, activation
    slope: Slope = "mask" if masked else "input"
    fields = *folding[:4], x.dtype, dtype, *folding[4:], *options, slope
    _run(ScaleShiftProblem("forward", *fields), setting, tensors, numbers)
    return y, tensors["mask"]


def backward(
    grad_y: Tensor,
    x: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    mask: Tensor | None,
    factor: float,
    offset: float,
    gain: float,
    activation: str | None,
    dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    channels_last: bool,
    wanted: Sequence[bool],
    setting: str,
    is_output: bool = False,
) -> Results:
    """The `wanted` gradients of the four inputs. With `is_output`, x is the result of a ReLU."""
    folding, numbers = fold(grad_y, channels_last, scale, shift), (factor, offset, gain)
    assert folding is not None
    batch, channels = grad_y.shape[:2] if channels_last else (0, 0)
    crossed = False
    if folding.channels_last and folding.channels == channels and folding.batch in (1, batch):
        grad_y, crossed = gradients.for_sweep(grad_y, channels_last, setting)
    else:
        grad_y = arranged(grad_y, channels_last, setting)
    if crossed:
        folding = folding._replace(batch=batch, spatial=grad_y.numel() // (batch * channels))

    def new(name: str, kind: torch.dtype | None) -> Tensor | None:
        like = grad_y.new_empty(0, dtype=kind)
        return empty_in_layout(like, grad_y.shape, channels_last) if name in names else None

    names = tuple(name for name, is_wanted in zip(INPUTS, wanted, strict=True) if is_wanted)
    tensors = {"grad_y": grad_y, "mask": mask}
    tensors["residual_scale"] = in_order(residual_scale, grad_y.dim(), channels_last)
    tensors |= {"grad_x": new("x", dtype), "grad_residual": new("residual", residual_dtype)}
    for name, each in (("x", x), ("residual", residual)):
        tensors[name] = None if each is None else arranged(each, channels_last, setting)
    for name, each in (("scale", scale), ("shift", shift)):
        tensors[name] = ordered = in_order(each, grad_y.dim(), channels_last)
        tensors[f"grad_{name}"] = (
            None if ordered is None or name not in names else torch.empty_like(ordered)
        )
    slope: Slope = "output" if is_output else "input" if mask is None else "mask"
    options = residual_dtype, numbers != NO_NUMBERS, activation, slope, names, crossed
    fields = *folding[:4], dtype, grad_y.dtype, *folding[4:], *options
    _run(ScaleShiftProblem("backward", *fields), setting, tensors, numbers)
    return [tensors[f"grad_{name}"] for name in INPUTS]


def before_activation(tensors: Tensors, numbers: Numbers) -> Tensor:
    """By PyTorch's ops."""
    (x, scale, shift, residual, residual_scale), (factor, offset, gain) = tensors, numbers
    residual = None if residual is None else scaled_and_shifted(residual, residual_scale)
    y = scaled_and_shifted(x if factor == 1 else x * factor, scale, shift, offset or None, residual)
    return y if gain == 1 else y * gain


def _save(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
    """As little as will do: the caller may yet change what PyTorch would not have saved."""
    x, scale, shift, residual, residual_scale = inputs[:5]
    factor, offset, gain, activation, _, masked, setting = inputs[5:12]
    recomputes = activation is not None and not masked
    ctx.save_for_backward(
        x if recomputes or (scale is not None and scale.requires_grad) else None,
        scale,
        shift if recomputes or (shift is not None and shift.requires_grad) else None,
        residual if recomputes else None,
        residual_scale,
        results[1],
    )
    types = x.dtype, dtype_of(residual)
    ctx.options = (factor, offset, gain), activation, types, not dense(x).is_contiguous(), setting


def _composed_gradients(ctx: Any, grad_y: Tensor) -> Results:
    x, scale, shift, residual, residual_scale, mask = ctx.saved_tensors
    numbers, activation, (dtype, residual_dtype), channels_last, _ = ctx.options
    gradient = grad_y.float()
    if mask is not None:
        opened = masks.unpacked(mask, empty_in_layout(mask, grad_y.shape, channels_last))
        gradient = gate(opened, gradient, activation)
    elif activation is not None:
        with torch.enable_grad():
            before = before_activation((x.float(), scale, shift, residual, residual_scale), numbers)
        last = functools.partial(activate, activation=activation)
        gradient = cast(Tensor, operators.differentiate(last, [before], gradient)[0])
    gradient, needed = gradient * numbers[2], ctx.needs_input_grad
    inner = gradient * numbers[0]
    return (
        scaled_and_shifted(inner, scale).to(dtype),
        (inner * x).sum_to_size(scale.shape).to(scale.dtype) if needed[1] else None,
        gradient.sum_to_size(shift.shape).to(shift.dtype) if needed[2] else None,
        scaled_and_shifted(gradient, residual_scale).to(residual_dtype) if needed[3] else None,
    )


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    if operators.composes_backward():
        return _composed_gradients(ctx, grad_y)
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad
    numbers, activation, (dtype, residual_dtype), channels_last, setting = ctx.options
    scales = saved[1] is not None or numbers != NO_NUMBERS
    # A convolution would copy a gradient of the other layout, and take longer over it.
    is_other = (
        not operators.is_traced(grad_y)
        and is_dense(grad_y)
        and not is_in_layout(grad_y, channels_last)
    )
    changes = is_other or activation is not None or numbers != NO_NUMBERS or saved[4] is not None
    own = own_gradients(dtype, grad_y.dtype, residual_dtype, changes, scales)
    shares = needed[3] and "residual" not in own and (changes or residual_dtype != grad_y.dtype)
    wanted = ["x" in own and (needed[0] or shares), *needed[1:3], "residual" in own and needed[3]]
    found: Results = (None,) * 4
    if any(wanted):
        if not (operators.is_traced(grad_y) or is_dense(grad_y)):
            grad_y = in_layout(grad_y, channels_last)  # so that what it is passed to needs no copy
        options = *numbers, activation, dtype, residual_dtype, channels_last, wanted, setting
        found = _scale_shift.backward(grad_y, *saved, *options)
    of_residual = found[3] if wanted[3] else found[0] if shares else grad_y
    return found[0] if "x" in own else grad_y, *found[1:3], of_residual if needed[3] else None


_scale_shift = operators.Operator("scale_shift", (forward, 2), (backward, 4), _save, _gradients)


def on_kernels(
    tensors: Tensors, numbers: Numbers, activation: str | None, dtype: torch.dtype, setting: str
) -> Tensor:
    """For checked, non-empty inputs that can be folded."""
    differentiable = operators.wants_gradient(*tensors)
    masked = differentiable and is_gate(activation)
    return _scale_shift(differentiable, *tensors, *numbers, activation, dtype, masked, setting)


def finish_product(y: Tensor, bias: Tensor | None, activation: str | None, setting: str) -> None:
    """Adds a bias to the channels of a fresh, dense tensor and activates it, in place."""
    shift = None if bias is None else spread(bias, y)
    tensors = y, None, shift, None, None
    forward(*tensors, *NO_NUMBERS, activation, y.dtype, False, setting, overwrites=True)


def before_product(
    grad_y: Tensor, rectified: Tensor | None, bias: Tensor | None, setting: str
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a product and of its bias. `rectified` is the output of a ReLU."""
    shift, gates = None if bias is None else spread(bias, grad_y), rectified is not None
    tensors = rectified, None, shift, None, None, None
    wanted = gates, False, bias is not None, False
    options = "relu" if gates else None, grad_y.dtype, None, False, wanted, setting, gates
    inputs = *tensors, *NO_NUMBERS, *options
    gated, _, summed, _ = backward(grad_y, *inputs)
    return grad_y if gated is None else gated, None if summed is None else summed.view(-1)
