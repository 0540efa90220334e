"""`cross_entropy`: its checks, its call into the dispatcher, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base.tensors import check_companion, check_input, contiguous
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.entropy import reference
from hybridops._ops.entropy.problem import Direction, EntropyProblem
from hybridops._runtime.replaying.replay import replayed

REDUCTIONS = "mean", "sum", "none"


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None

    @property
    def scalars(self) -> tuple[float, float]:
        return float(self.label_smoothing), float(self.softcap or 0)


def run(
    direction: Direction,
    tensors: Sequence[Any],
    scalars: tuple[float, float],
    setting: str,
) -> None:
    options = bool(scalars[0]), tensors[3] is not None, bool(scalars[1])
    (rows, classes), dtype = tensors[0].shape, tensors[0].dtype
    problem = EntropyProblem(direction, rows, classes, dtype, *options)
    dispatcher.run(problem, setting, [*map(contiguous, tensors)], scalars)


def _forward(
    logits: Tensor,
    places: Tensor,
    shares: Tensor,
    weight: Tensor | None,
    smoothing: float,
    softcap: float,
    setting: str,
) -> Results:
    losses, statistics = shares.new_empty(shares.shape), shares.new_empty((shares.shape[0], 3))
    tensors = logits, places, shares, weight, statistics, losses
    run("forward", tensors, (smoothing, softcap), setting)
    return losses, statistics


def _backward(
    grad_losses: Tensor,
    logits: Tensor,
    places: Tensor,
    shares: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    smoothing: float,
    softcap: float,
    setting: str,
) -> Results:
    grad_logits = logits.new_empty(logits.shape)
    tensors = logits, places, shares, weight, statistics, grad_losses, grad_logits
    run("backward", tensors, (smoothing, softcap), setting)
    return (grad_logits,)


def _save(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
    ctx.save_for_backward(*inputs[:4], results[1])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, grad_losses: Tensor) -> Results:
    logits, places, shares, weight, statistics = ctx.saved_tensors
    if operators.composes_backward():

        def whole(x: Tensor) -> Tensor:
            return reference.compose(x, places, shares, weight, *ctx.options[:2])

        return operators.differentiate(whole, [logits], grad_losses)
    return entropy.backward(grad_losses, logits, places, shares, weight, statistics, *ctx.options)


entropy = operators.Operator("cross_entropy", (_forward, 2), (_backward, 1), _save, _gradients)


def check(
    input: Tensor,
    shape: Sequence[int],
    classes: int,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
) -> None:
    """The target must have this shape."""
    if not isinstance(target, Tensor) or target.dtype != torch.int64:
        kind = getattr(target, "dtype", type(target).__name__)
        raise TypeError(f"target must be a tensor of class indices in torch.int64, not {kind}")
    if target.device != input.device:
        raise RuntimeError(f"target is on {target.device}, but input is on {input.device}")
    if target.shape != shape:
        raise ValueError(f"target has shape {tuple(target.shape)}, but input needs {tuple(shape)}")
    if weight is not None:
        check_companion("weight", weight, input, "input")
        if weight.shape != (classes,):
            raise RuntimeError(f"weight has shape {tuple(weight.shape)} for {classes} classes")
        if operators.wants_gradient(weight) and weight.requires_grad:
            raise RuntimeError("weight wants a gradient, and the cross-entropy gives it none")
    _, reduction, smoothing, softcap = options
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, not {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing must lie between 0 and 1, but is {smoothing}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")


def labels_of(
    input: Tensor, classes: int, target: Tensor, weight: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `places`, the `shares` and the `weight` of EntropyProblem."""
    flat, dtype = target.reshape(-1), torch.promote_types(input.dtype, torch.float32)
    weight = None if weight is None else weight.to(dtype)
    weights = input.new_ones((), dtype=dtype).expand(classes) if weight is None else weight
    is_ignored = flat == options.ignore_index
    # This raises torch's own error for a target outside the classes.
    shares = weights.gather(0, flat.masked_fill(is_ignored, 0)).masked_fill(is_ignored, 0)
    return flat.masked_fill(is_ignored, -1), shares, weight if options.label_smoothing else None


def reduced(losses: Tensor, shares: Tensor, target: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses if target.dim() == 1 else losses.view(target.shape)
    return losses.sum() / shares.sum() if reduction == "mean" else losses.sum()


@replayed
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for class indices, with a result in float32.

    With a `softcap`, the logits are `softcap * tanh(input / softcap)`.
    """
    check_input(input, "input")
    if input.dim() == 0 or (classes := input.shape[dim := min(input.dim() - 1, 1)]) == 0:
        raise RuntimeError(f"input has shape {tuple(input.shape)}, and so no classes")
    options = Options(ignore_index, reduction, label_smoothing, softcap)
    check(input, input.shape[:dim] + input.shape[2:], classes, target, weight, options)
    setting = dispatcher.kernel_setting(input, "input")
    logits = input if input.dim() == 2 else input.movedim(dim, -1).reshape(-1, classes)
    labels = labels_of(input, classes, target, weight, options)
    if setting is None or logits.numel() == 0:
        losses = reference.compose(logits, *labels, *options.scalars)
    else:
        is_wanted = operators.wants_gradient(logits)
        losses = entropy(is_wanted, logits, *labels, *options.scalars, setting)
    return reduced(losses, labels[1], target, reduction)
