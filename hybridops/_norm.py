"""What BatchNorm and GroupNorm share: their calls into the dispatcher, and their gradients.

Throughout, `groups` is 0 for BatchNorm, and a `frozen` one uses its running statistics.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops import _dispatch, _operator
from hybridops._activations import CLOSED_SLOPES, activate
from hybridops._norm_problem import NormProblem, Slope
from hybridops._operator import Results
from hybridops._plan import divide_up
from hybridops._tensors import contiguous, dense, dtype_of, in_layout, laid_out_like, new_like


class Prologue(NamedTuple):
    """A BatchNorm with known statistics, and an activation, that GroupNorm's input must pass."""

    statistics: Tensor
    weight: Tensor
    bias: Tensor
    activation: str | None


def _problem(
    direction: Literal["forward", "backward"],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Tensor | None,
    groups: int,
    frozen: bool,
    activation: str | None,
    residual: bool,
    slope: Slope,
    prologue: Prologue | None,
) -> NormProblem:
    batch, channels = x.shape[:2]
    sizes = batch, channels, x.numel() // (batch * channels), groups
    dtypes = x.dtype, dtype_of(weight), dtype_of(bias), dtype_of(running)
    options = (
        activation,
        residual,
        slope,
        None if prologue is None else prologue.activation or "none",
    )
    return NormProblem(direction, *sizes, not x.is_contiguous(), frozen, *dtypes, *options)


def forward(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    frozen: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    masked: bool,
    setting: str,
    in_place: bool = False,
    prologue: Prologue | None = None,
    overwrites: bool = False,
) -> Results:
    x = dense(x)
    y = x if overwrites else torch.empty_like(x)
    statistics = x.new_empty(
        (x.shape[0] * groups if groups else x.shape[1], 2), dtype=torch.float32
    )
    mask = x.new_empty(divide_up(x.numel(), 8), dtype=torch.uint8) if masked else None
    updated = _operator.next_statistics(running_mean, running_var, frozen, in_place)
    if residual is not None:
        residual = laid_out_like(residual, x)
    options = groups, frozen, activation, residual is not None
    slope: Slope = "mask" if masked else "input"
    problem = _problem("forward", x, weight, bias, running_mean, *options, slope, prologue)
    inputs = x, contiguous(weight), contiguous(bias), residual, statistics, mask
    state = contiguous(running_mean), contiguous(running_var), *updated
    earlier = prologue[:3] if prologue else ()
    _dispatch.run(problem, setting, (*inputs, y, *state, *earlier), (eps, momentum))
    return y, *updated, statistics, mask


def finish_product(y: Tensor, bias: Tensor | None, activation: str | None, setting: str) -> None:
    """Adds a bias to the channels of a fresh, dense tensor and activates it, in place."""
    tensors = y, None, None, None, bias, None
    forward(*tensors, 0, True, 0.0, 0.0, activation, False, setting, overwrites=True)


def bias_gradient(grad_y: Tensor, bias: Tensor, setting: str) -> Tensor:
    """The sum of a dense tensor over all but its channels, in the dtype of the bias."""
    grad_bias = bias.new_empty(bias.shape)
    problem = _problem("backward", grad_y, None, bias, None, 0, True, None, False, "one", None)
    tensors = {"x": grad_y, "bias": bias.contiguous(), "grad_bias": grad_bias}
    _dispatch.run(problem, setting, [tensors.get(name) for name in problem.operands()])
    return grad_bias


def backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor | None,
    mask: Tensor | None,
    groups: int,
    frozen: bool,
    activation: str | None,
    for_residual: bool,
    setting: str,
    prologue: Prologue | None = None,
) -> Results:
    """The gradients of x, weight, bias and residual; then of the prologue's weight and bias."""
    slope: Slope = "output" if statistics is None else "input" if mask is None else "mask"
    if residual is not None:
        slope, residual = "input_and_residual", laid_out_like(residual, x)
    gradients = (
        torch.empty_like(x),
        new_like(weight),
        new_like(bias),
        torch.empty_like(x) if for_residual else None,
    )
    options = groups, frozen, activation, for_residual
    problem = _problem("backward", x, weight, bias, None, *options, slope, prologue)
    inputs = x, contiguous(weight), contiguous(bias), residual, statistics, mask
    earlier = prologue[:3] if prologue else ()
    more = [new_like(each) for each in earlier[1:]]
    _dispatch.run(
        problem, setting, (*inputs, laid_out_like(grad_y, x), *gradients, *earlier, *more)
    )
    return *gradients, *more


def compose(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    known: Tensor | None,
) -> Tensor:
    """The normalisation alone, in float32, by PyTorch's ops. `known` are frozen statistics."""
    per_channel = (-1, *[1] * (x.dim() - 2))
    if groups:
        y = torch.group_norm(x.float().contiguous(), groups, eps=eps)
    elif known is not None:
        y = (x.float() - known[:, 0].reshape(per_channel)) * known[:, 1].reshape(per_channel)
    else:
        y = torch.nn.functional.batch_norm(x.float(), None, None, training=True, eps=eps)
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


def _save(ctx: Any, inputs: Sequence[Any], saved: Results) -> None:
    x, _, _, weight, bias, residual, groups, frozen, _, eps, activation, masked, setting = inputs
    needed = residual if activation is not None and not masked else None
    ctx.save_for_backward(x, weight, bias, needed, *saved)
    ctx.options = not dense(x).is_contiguous(), groups, frozen, eps, activation, setting
    if x.is_cuda and not _operator.is_traced(x):
        slope: Slope = "mask" if masked else "input" if needed is None else "input_and_residual"
        for_residual = activation is not None and residual is not None and residual.requires_grad
        options = groups, frozen, activation, for_residual, slope, None
        problem = _problem("backward", dense(x), weight, bias, None, *options)
        _dispatch.foresee(problem, setting, x.get_device())


def unmask(grad_y: Tensor, mask: Tensor, x: Tensor, activation: str) -> Tensor:
    bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    opened = bits.bool().as_strided(x.shape, x.stride())
    return torch.where(opened, grad_y, grad_y * CLOSED_SLOPES[activation])


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    x, weight, bias, residual, statistics, mask = ctx.saved_tensors
    channels_last, groups, frozen, eps, activation, setting = ctx.options
    # The mask follows the memory order that x had, which a saved-tensor hook may have changed.
    x = in_layout(x, channels_last)
    for_residual = ctx.needs_input_grad[5]
    if _operator.composes_backward():
        if mask is not None:
            grad_y, activation = unmask(grad_y, mask, x, activation), None

        def whole(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
            y = compose(x, weight, bias, groups, eps, statistics if frozen else None)
            return activate(y if residual is None else y + residual, activation).to(x.dtype)

        gradients: Results = _operator.differentiate(whole, (x, weight, bias, residual), grad_y)
    else:
        options = groups, frozen, activation, for_residual and activation is not None, setting
        gradients = _backward(grad_y, x, weight, bias, residual, statistics, mask, *options)
    return (*gradients[:3], grad_y) if for_residual and activation is None else gradients


_forward = _operator.Registered(
    "norm",
    forward,
    "Tensor x, Tensor? running_mean, Tensor? running_var, Tensor? weight, Tensor? bias, "
    "Tensor? residual, int groups, bool frozen, float momentum, float eps, str? activation, "
    "bool masked, str setting",
    results=5,
)
_backward = _operator.Registered(
    "norm_backward",
    backward,
    "Tensor grad_y, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor statistics, "
    "Tensor? mask, int groups, bool frozen, str? activation, bool for_residual, str setting",
    results=4,
)
_norm = _operator.StatefulOperator(_forward, _save, _gradients)


def normalize(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    frozen: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    setting: str,
) -> Tensor:
    """Runs the kernels on checked, non-empty arguments."""
    recorded = _operator.wants_gradient(x, weight, bias, residual)
    masked = recorded and residual is not None and activation in CLOSED_SLOPES
    tensors = dense(x), running_mean, running_var, weight, bias, residual
    return _norm(recorded, *tensors, groups, frozen, momentum, eps, activation, masked, setting)
