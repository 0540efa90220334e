"""What BatchNorm and GroupNorm share: their calls into the dispatcher, and their gradients.

Throughout, `groups` is 0 for BatchNorm, and a `frozen` one uses its running statistics.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops._base.activations import CLOSED_SLOPES, activate
from hybridops._base.plan import divide_up
from hybridops._base.tensors import contiguous, dense, dtype_of, in_layout, laid_out_like, new_like
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.norm.arithmetic import affine, normalized
from hybridops._ops.norm.problem import NormProblem, Slope

# Those of `batch_norm` after x: the running statistics, weight, bias, training, momentum and eps.
Arguments = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, bool, float, float]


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
    before = None if prologue is None else prologue.activation or "none"
    options = activation, residual, slope, before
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
    updated = operators.next_statistics(running_mean, running_var, frozen, in_place)
    if residual is not None:
        residual = laid_out_like(residual, x)
    options = groups, frozen, activation, residual is not None
    slope: Slope = "mask" if masked else "input"
    problem = _problem("forward", x, weight, bias, running_mean, *options, slope, prologue)
    inputs = x, contiguous(weight), contiguous(bias), residual, statistics, mask
    state = contiguous(running_mean), contiguous(running_var), *updated
    earlier = prologue[:3] if prologue else ()
    dispatcher.run(problem, setting, (*inputs, y, *state, *earlier), (eps, momentum))
    return y, *updated, statistics, mask


def finish_product(y: Tensor, bias: Tensor | None, activation: str | None, setting: str) -> None:
    """Adds a bias to the channels of a fresh, dense tensor and activates it, in place."""
    tensors = y, None, None, None, bias, None
    forward(*tensors, 0, True, 0.0, 0.0, activation, False, setting, overwrites=True)


def before_product(
    grad_y: Tensor, rectified: Tensor | None, bias: Tensor | None, setting: str
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a product and of its bias. `rectified` is the output of a ReLU."""
    x, gated = (grad_y, None) if rectified is None else (rectified, torch.empty_like(grad_y))
    activation = None if gated is None else "relu"
    slope: Slope = "one" if gated is None else "output"
    problem = _problem("backward", x, None, bias, None, 0, True, activation, False, slope, None)
    tensors = {"x": x, "bias": contiguous(bias), "grad_bias": new_like(bias), "grad_x": gated}
    tensors["grad_y"] = None if gated is None else grad_y
    dispatcher.run(problem, setting, [tensors.get(name) for name in problem.operands()])
    return grad_y if gated is None else gated, tensors["grad_bias"]


def slope_from(mask: Tensor | None, residual: Tensor | None) -> Slope:
    """What backward learns the activation's slope from, given what has been saved."""
    return "input_and_residual" if residual is not None else "input" if mask is None else "mask"


def backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    mask: Tensor | None,
    groups: int,
    frozen: bool,
    activation: str | None,
    for_residual: bool,
    setting: str,
    prologue: Prologue | None = None,
) -> Results:
    """The gradients of x, weight, bias and residual; then of the prologue's weight and bias."""
    slope = slope_from(mask, residual)
    residual = None if residual is None else laid_out_like(residual, x)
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
    dispatcher.run(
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
    if groups:
        y = torch.group_norm(x.float().contiguous(), groups, eps=eps)
    elif known is not None:
        y = normalized(x, known)
    else:
        y = torch.nn.functional.batch_norm(x.float(), None, None, training=True, eps=eps)
    return affine(y, weight, bias)


def _save(ctx: Any, inputs: Sequence[Any], saved: Results) -> None:
    x, _, _, weight, bias, residual, groups, frozen, _, eps, activation, masked, setting = inputs
    needed = residual if activation is not None and not masked else None
    ctx.save_for_backward(x, weight, bias, needed, *saved)
    ctx.options = not dense(x).is_contiguous(), groups, frozen, eps, activation, setting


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
    if operators.composes_backward():
        if mask is not None:
            grad_y, activation = unmask(grad_y, mask, x, activation), None

        def whole(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
            y = compose(x, weight, bias, groups, eps, statistics if frozen else None)
            return activate(y if residual is None else y + residual, activation).to(x.dtype)

        gradients: Results = operators.differentiate(whole, (x, weight, bias, residual), grad_y)
    else:
        options = groups, frozen, activation, for_residual and activation is not None, setting
        gradients = _norm.backward(grad_y, x, weight, bias, residual, statistics, mask, *options)
    return (*gradients[:3], grad_y) if for_residual and activation is None else gradients


_norm = operators.StatefulOperator("norm", (forward, 5), (backward, 4), _save, _gradients)


def normalize(
    x: Tensor,
    arguments: Arguments,
    groups: int,
    residual: Tensor | None,
    activation: str | None,
    setting: str,
) -> Tensor:
    """Runs the kernels on checked, non-empty arguments."""
    mean, var, weight, bias, training, momentum, eps = arguments
    differentiable = operators.wants_gradient(x, weight, bias, residual)
    masked = differentiable and residual is not None and activation in CLOSED_SLOPES
    options = groups, not training, momentum, eps, activation, masked, setting
    return _norm(differentiable, dense(x), mean, var, weight, bias, residual, *options)
