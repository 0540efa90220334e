"""What BatchNorm and GroupNorm share: their calls into the dispatcher, and their gradients.

Throughout, `groups` is 0 for BatchNorm, and a `frozen` one uses its running statistics.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops._base.activations import activate, gate, is_gate
from hybridops._base.tensors import (
    contiguous,
    dense,
    dtype_of,
    gap_of,
    in_layout,
    laid_out_like,
    new_like,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import masks
from hybridops._ops.norm import factors, gradients
from hybridops._ops.norm.arithmetic import (
    affine,
    instance_statistics,
    normalized,
    scaled_and_shifted,
)
from hybridops._ops.norm.factors import NO_FACTORS, Factors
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
    taken: Factors,
) -> NormProblem:
    batch, channels = x.shape[:2]
    sizes = batch, channels, x.numel() // (batch * channels), groups
    dtypes = x.dtype, dtype_of(weight), dtype_of(bias), dtype_of(running)
    before = None if prologue is None else prologue.activation or "none"
    options = activation, residual, slope, before, *factors.described(taken, channels)
    fields: tuple[Any, ...] = *sizes, not x.is_contiguous(), frozen, *dtypes, *options
    return NormProblem(direction, *fields)._replace(x_gap=gap_of(x))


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
    given: Factors = NO_FACTORS,
) -> Results:
    x = x if gap_of(x) else dense(x)
    y = torch.empty_like(x)
    statistics = x.new_empty(
        (x.shape[0] * groups if groups else x.shape[1], 2), dtype=torch.float32
    )
    mask = masks.new_mask(x) if masked else None
    updated = operators.next_statistics(running_mean, running_var, frozen, in_place)
    if residual is not None:
        residual = laid_out_like(residual, x)
    options = groups, frozen, activation, residual is not None
    slope: Slope = "mask" if masked else "input"
    taken = factors.for_kernels(given, groups, x.shape[1], "forward")
    # Only InstanceNorm has both groups and running statistics.
    kept: Results = (None,) * 4 if groups else (running_mean, running_var, *updated)
    problem = _problem("forward", x, weight, bias, kept[0], *options, slope, prologue, taken)
    inputs = x, contiguous(weight), contiguous(bias), residual, statistics, mask
    extras = *(prologue[:3] if prologue else ()), *factors.present(taken)
    dispatcher.run(problem, setting, (*inputs, y, *map(contiguous, kept), *extras), (eps, momentum))
    if groups and running_mean is not None:
        latest = instance_statistics(x, statistics, given.input_bias, eps)
        for old, fresh, new in zip((running_mean, running_var), latest, updated, strict=True):
            assert old is not None and new is not None  # noqa: PT018
            new.copy_(old.float().lerp(fresh, momentum))
    return y, *updated, statistics, mask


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
    given: Factors | None = None,
) -> Results:
    """The gradients of x, weight, bias and residual; then of the prologue's weight and bias, or of
    the factors.
    """
    x, slope = x if gap_of(x) else dense(x), slope_from(mask, residual)
    residual = None if residual is None else laid_out_like(residual, x)
    found = (
        torch.empty_like(x),
        new_like(weight),
        new_like(bias),
        torch.empty_like(x) if for_residual else None,
    )
    options = groups, frozen, activation, for_residual
    taken = factors.for_kernels(given or NO_FACTORS, groups, x.shape[1], "backward")
    problem = _problem("backward", x, weight, bias, None, *options, slope, prologue, taken)
    if problem.channels_last and (gap := gap_of(grad_y)):
        problem = problem._replace(grad_y_gap=gap)
    else:
        grad_y, crossed = gradients.for_sweep(grad_y, problem.channels_last, setting)
        problem = problem._replace(crossed=crossed)
    inputs = x, contiguous(weight), contiguous(bias), residual, statistics, mask
    earlier = prologue[:3] if prologue else ()
    more = [new_like(each) for each in earlier[1:]]
    of_factors = Factors(*map(new_like, taken))
    extras = *earlier, *more, *factors.present(taken), *factors.present(of_factors)
    dispatcher.run(problem, setting, (*inputs, grad_y, *found, *extras))
    if given is None:
        return *found, *more
    of_bias = of_factors.input_bias
    if given.input_bias is not None and of_bias is None:
        of_bias = torch.zeros_like(given.input_bias)  # which the input's own mean cancels
        if frozen and found[2] is not None:
            slopes = statistics[:, 1] if weight is None else statistics[:, 1] * weight
            of_bias.copy_((found[2] * slopes).view(of_bias.shape))
    return *found, of_bias, *of_factors[1:]


def _modulated_forward(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: int,
    frozen: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    masked: bool,
    setting: str,
    in_place: bool = False,
) -> Results:
    tensors = x, running_mean, running_var, weight, bias, residual
    inputs = *tensors, groups, frozen, momentum, eps, activation, masked, setting, in_place
    return forward(*inputs, given=Factors(input_bias, scale, shift))


def _modulated_backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    mask: Tensor | None,
    input_bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: int,
    frozen: bool,
    activation: str | None,
    for_residual: bool,
    setting: str,
) -> Results:
    tensors = grad_y, x, weight, bias, residual, statistics, mask
    options = groups, frozen, activation, for_residual, setting
    return backward(*tensors, *options, given=Factors(input_bias, scale, shift))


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
    x, _, _, weight, bias, residual, *given = inputs[:-7]
    groups, frozen, _, eps, activation, masked, setting = inputs[-7:]
    needed = residual if activation is not None and not masked else None
    ctx.save_for_backward(x, weight, bias, needed, *saved, *given)
    ctx.options = not dense(x).is_contiguous(), groups, frozen, eps, activation, setting


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    x, weight, bias, residual, statistics, mask, *given = ctx.saved_tensors
    channels_last, groups, frozen, eps, activation, setting = ctx.options
    # The mask follows the memory order that x had, which a saved-tensor hook may have changed.
    x = in_layout(x, channels_last)
    for_residual = ctx.needs_input_grad[5]
    if operators.composes_backward():
        if mask is not None:
            grad_y, activation = gate(masks.unpacked(mask, x), grad_y, activation), None

        def whole(x: Tensor, weight: Tensor, bias: Tensor, residual: Any, *rest: Any) -> Tensor:
            input_bias, scale, shift = rest or NO_FACTORS
            y = x.float()
            if input_bias is not None:
                # Frozen statistics already allow for its value.
                y = y + (input_bias - input_bias.detach() if frozen else input_bias)
            y = compose(y, weight, bias, groups, eps, statistics if frozen else None)
            return activate(scaled_and_shifted(y, scale, shift, residual), activation).to(x.dtype)

        inputs = x, weight, bias, residual, *given
        found: Results = operators.differentiate(whole, inputs, grad_y)
    else:
        options = groups, frozen, activation, for_residual and activation is not None, setting
        tensors = grad_y, x, weight, bias, residual, statistics, mask, *given
        found = (modulated if given else _norm).backward(*tensors, *options)
    return (*found[:3], grad_y, *found[4:]) if for_residual and activation is None else found


_norm = operators.StatefulOperator("norm", (forward, 5), (backward, 4), _save, _gradients)
# The same with factors. A released schema cannot gain them.
modulated = operators.StatefulOperator(
    "modulated_norm", (_modulated_forward, 5), (_modulated_backward, 7), _save, _gradients
)


def normalize(
    x: Tensor,
    arguments: Arguments,
    groups: int,
    residual: Tensor | None,
    activation: str | None,
    setting: str,
    given: Factors = NO_FACTORS,
) -> Tensor:
    """Runs the kernels on checked, non-empty arguments."""
    mean, var, weight, bias, training, momentum, eps = arguments
    differentiable = operators.wants_gradient(x, weight, bias, residual, *given)
    masked = differentiable and residual is not None and is_gate(activation)
    options = groups, not training, momentum, eps, activation, masked, setting
    tensors = dense(x), mean, var, weight, bias, residual
    if factors.present(given) or (groups and mean is not None):
        return modulated(differentiable, *tensors, *given, *options)
    return _norm(differentiable, *tensors, *options)
