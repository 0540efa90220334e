"""BatchNorm, an activation, max pooling and perhaps GroupNorm: dispatch and gradients.

Pooling picks each window's winner among the raw inputs. Everything else, the sums of backward
included, then needs only these winners, which are a fraction of the input.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.tensors import contiguous, dense, dtype_of, in_layout, memory_format
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.norm import op as norm
from hybridops._ops.pool.problem import PoolProblem, Window

# The groups, or 0 for no GroupNorm; its weight, its bias and its eps.
GroupNormArguments = tuple[int, Tensor | None, Tensor | None, float]


def _problem(
    direction: Literal["forward", "backward"], x: Tensor, window: Sequence[int], frozen: bool
) -> PoolProblem:
    batch, channels, height, width = x.shape
    sizes = batch, channels, height, width, not x.is_contiguous()
    fitted = Window(*window).fitted_to(height, width)
    return PoolProblem(direction, *sizes, x.dtype, fitted, frozen)


def _forward(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    shift: Tensor | None,
    gn_weight: Tensor | None,
    gn_bias: Tensor | None,
    window: Sequence[int],
    groups: int,
    frozen: bool,
    momentum: float,
    eps: float,
    gn_eps: float,
    activation: str | None,
    saves: bool,
    setting: str,
    in_place: bool = False,
) -> Results:
    x, weight, bias = dense(x), weight.contiguous(), bias.contiguous()
    problem = _problem("forward", x, window, frozen)._replace(
        running=dtype_of(running_mean),
        activation=activation,
        shifted=shift is not None,
        activates=not groups,
        saves=saves,
    )

    def pooled(dtype: torch.dtype, wanted: bool) -> Any:
        layout = memory_format(problem.channels_last)
        options: dict[str, Any] = {"dtype": dtype, "device": x.device, "memory_format": layout}
        return torch.empty((*x.shape[:2], *problem.pooled), **options) if wanted else None

    y, winners = pooled(x.dtype, not groups), pooled(x.dtype, saves or groups > 0)
    taps = pooled(problem.window.tap_dtype, saves)
    statistics = x.new_empty((x.shape[1], 2), dtype=torch.float32)
    updated = operators.next_statistics(running_mean, running_var, frozen, in_place)
    state = contiguous(shift), contiguous(running_mean), contiguous(running_var), *updated
    dispatcher.run(
        problem, setting, (x, weight, statistics, taps, bias, winners, y, *state), (eps, momentum)
    )

    gn_statistics = None
    if groups:
        prologue = norm.Prologue(statistics, weight, bias, activation)
        tensors = winners, None, None, gn_weight, gn_bias, None
        y, _, _, gn_statistics, _ = norm.forward(
            *tensors, groups, False, 0.0, gn_eps, None, False, setting, prologue=prologue
        )
    return y, *updated, statistics, winners, taps, gn_statistics


def _backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    gn_weight: Tensor | None,
    gn_bias: Tensor | None,
    statistics: Tensor,
    winners: Tensor,
    taps: Tensor,
    gn_statistics: Tensor | None,
    window: Sequence[int],
    groups: int,
    frozen: bool,
    activation: str | None,
    setting: str,
) -> Results:
    """First the winners' gradient as if the statistics were fixed; then the input's, from that."""
    x, weight, bias = dense(x), weight.contiguous(), bias.contiguous()
    grad_gn: Results = None, None
    if gn_statistics is None:
        tensors = grad_y, winners, weight, bias, None, statistics, None
        direct, grad_weight, grad_bias, _ = norm.backward(
            *tensors, 0, True, activation, False, setting
        )
    else:
        prologue = norm.Prologue(statistics, weight, bias, activation)
        saved = winners, gn_weight, gn_bias, None, gn_statistics, None
        results = norm.backward(grad_y, *saved, groups, False, None, False, setting, prologue)
        direct, grad_gn, (grad_weight, grad_bias) = results[0], results[1:3], results[4:]
    grad_x = torch.empty_like(x)
    operands = x, weight, statistics, taps, direct, grad_weight, grad_bias, grad_x
    dispatcher.run(_problem("backward", x, window, frozen), setting, operands)
    return grad_x, grad_weight, grad_bias, *grad_gn


def _save(ctx: Any, inputs: Sequence[Any], saved: Results) -> None:
    x, _, _, *parameters = inputs[:8]
    window, groups, frozen, _, eps, gn_eps, activation, _, setting = inputs[8:]
    ctx.save_for_backward(x, *parameters, *saved)
    channels_last = not dense(x).is_contiguous()
    ctx.options = channels_last, window, groups, frozen, eps, gn_eps, activation, setting


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    tensors = ctx.saved_tensors
    x, weight, bias, shift, gn_weight, gn_bias, statistics, winners, taps, gn_statistics = tensors
    channels_last, window, groups, frozen, eps, gn_eps, activation, setting = ctx.options

    def whole(x: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, *gn: Tensor) -> Tensor:
        # The statistics already allow for the shift's value; only its gradient is missing.
        y = x if shift is None else x + (shift - shift.detach())[:, None, None]
        y = activate(
            norm.compose(y, weight, bias, 0, eps, statistics if frozen else None), activation
        )
        y = F.max_pool2d(y, window[:2], window[2:4], window[4:])
        return (norm.compose(y, gn[0], gn[1], groups, gn_eps, None) if groups else y).to(x.dtype)

    # A program that was exported without gradients has saved no taps.
    if operators.composes_backward() or taps is None:
        return operators.differentiate(whole, tensors[:6], grad_y)
    x, winners, taps = (in_layout(each, channels_last) for each in (x, winners, taps))
    saved = x, weight, bias, gn_weight, gn_bias, statistics, winners, taps, gn_statistics
    gradients = pool.backward(grad_y, *saved, window, groups, frozen, activation, setting)
    grad_shift = None
    if ctx.needs_input_grad[5]:
        # A batch's own mean cancels the shift.
        grad_shift = gradients[2] * weight * statistics[:, 1] if frozen else torch.zeros_like(shift)
    return *gradients[:3], grad_shift, *gradients[3:]


pool = operators.StatefulOperator("norm_pool", (_forward, 7), (_backward, 5), _save, _gradients)


def _widened(parameter: Tensor | None, default: float, x: Tensor) -> Tensor:
    if parameter is None:
        return x.new_full((x.shape[1],), default, dtype=torch.float32)
    return parameter.float()


def run_pool(
    x: Tensor,
    arguments: norm.Arguments,
    shift: Tensor | None,
    activation: str | None,
    window: Sequence[int],
    group_norm: GroupNormArguments,
    setting: str,
) -> Tensor:
    """Runs the kernels on checked, non-empty arguments.

    `shift` counts as added to each channel of x beforehand, at no cost.
    """
    mean, var, weight, bias, training, momentum, eps = arguments
    groups, gn_weight, gn_bias, gn_eps = group_norm
    differentiable = operators.wants_gradient(x, weight, bias, shift, gn_weight, gn_bias)
    # Backward takes its sums from the gradients of these two, so they must exist, in float32.
    affine = _widened(weight, 1.0, x), _widened(bias, 0.0, x)
    tensors = mean, var, *affine, None if shift is None else shift.float(), gn_weight, gn_bias
    options = groups, not training, momentum, eps, gn_eps, activation, differentiable, setting
    return pool(differentiable, dense(x), *tensors, list(window), *options)
