"""`linear_cross_entropy`: it makes the logits for some rows at a time, and turns them into their
gradient on the spot.

The gradient of a sum or a mean is known but for one factor, so forward works it out and nothing is
computed twice. Otherwise backward makes the logits again. So it does in float16, where a loss scale
must come before the rounding.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.plan import round_up
from hybridops._base.tensors import (
    autocast,
    autocast_parameter,
    check_input,
    check_layer,
    new_like,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.entropy import op, reference
from hybridops._ops.gemm import products
from hybridops._ops.pointwise import formulas
from hybridops._ops.pointwise.copies import padded
from hybridops._ops.pointwise.values import Value
from hybridops._runtime.replaying.replay import replayed
from hybridops._runtime.torch_private import is_fake, keeps_graph

# The products fill the GPU best with a multiple of so many rows, or with up to a tile less.
_ROWS, _TILE, _LEAST_BYTES = 1024, 128, 32 << 20
# In rows: from where a padded copy of the weight pays.
_LEAST_PADDED = 64


def _chunk(rows: int, row_bytes: int, adds_up: bool) -> int:
    """In rows. If the chunks add up to the weight's gradient, each costs a pass and a rounding."""
    least = round_up(max(_LEAST_BYTES // row_bytes, 1), _ROWS)
    under_a_quarter = (rows - 1) // 4 // _TILE * _TILE
    wanted = min(under_a_quarter, round_up(max(2 * _ROWS, rows // 8), _ROWS))
    return min(max(wanted, least) if adds_up and wanted >= 2 * _ROWS - _TILE else least, rows)


@replayed
def _take_chunk(
    layer: Sequence[Any],
    labels: Sequence[Any],
    known: Tensor | None,
    grad_losses: Tensor | None,
    results: Sequence[Any],
    *,
    adds: bool,
    smoothing: float,
    softcap: float,
    setting: str,
) -> Tensor:
    """It fills in the losses and any gradients of x and of the weight, or `adds` to the last."""
    (x, matrix, bias), (losses, grad_x, grad_matrix) = layer, results
    multiply = functools.partial(products.matmul, tf32=products.allows_tf32(False), setting=setting)
    logits = multiply(x, matrix.mT, bias=bias) if known is None else known
    if logits.shape[1] < (classes := matrix.shape[0]):  # len() could not be traced
        logits, known = padded(logits, (x.shape[0], classes), setting, -math.inf), None
    given = logits, *labels, losses.new_empty((x.shape[0], 3)), losses
    if grad_losses is None:
        op.run("forward", given, (smoothing, softcap), setting)
        return logits
    slopes = logits if known is None else logits.new_empty(logits.shape)
    op.run("both", (*given, grad_losses, slopes), (smoothing, softcap), setting)
    if grad_x is not None:
        multiply(slopes, matrix, into=grad_x)
    if grad_matrix is not None:
        multiply(slopes.mT, x, addend=grad_matrix if adds else None, into=grad_matrix)
    return slopes


def _sweep(
    layer: Sequence[Any],
    labels: Sequence[Any],
    known: Tensor | None,
    grad_losses: Tensor | None,
    wanted: Sequence[int],
    scalars: tuple[float, float],
    setting: str,
) -> Any:
    """Each row's loss, and the `wanted` gradients of the layer. Its logits may be `known`."""
    (x, matrix, bias), (places, shares, weight) = layer, labels
    losses, sums = shares.new_empty(shares.shape), []
    grad_x, grad_matrix, grad_bias = (
        new_like(e) if w else None for e, w in zip(layer, wanted, strict=True)
    )
    if is_fake(x):
        return losses, grad_x, grad_matrix, grad_bias
    step = _chunk(len(x), len(matrix) * x.itemsize, grad_matrix is not None)
    options: dict[str, Any] = {"smoothing": scalars[0], "softcap": scalars[1], "setting": setting}
    for start in range(0, len(x), step):
        by_row = x, places, shares, known, grad_losses, losses, grad_x
        own: Any = [None if each is None else each[start : start + step] for each in by_row]
        given: Any = (own[0], matrix, bias), (*own[1:3], weight), *own[3:5], (*own[5:], grad_matrix)
        slopes = _take_chunk(*given, adds=start > 0, **options)
        sums += [slopes.sum(0, dtype=torch.float32)] if grad_bias is not None else []
        del slopes
    if grad_bias is not None:
        grad_bias.copy_(torch.stack(sums).sum(0))
    return losses, grad_x, grad_matrix, grad_bias


def _forward(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    places: Tensor,
    shares: Tensor,
    weight: Tensor | None,
    known: Tensor | None,
    factor: Tensor | None,
    wanted: Sequence[int],
    smoothing: float,
    softcap: float,
    setting: str,
) -> Results:
    """With a `factor`, it gives that times the sum of the losses, and then its gradients."""
    slopes = None if factor is None else factor.expand(shares.shape).contiguous()
    given = (x, matrix, bias), (places, shares, weight), known, slopes
    losses, *gradients = _sweep(*given, wanted, (smoothing, softcap), setting)
    return losses if factor is None else losses.sum() * factor, *gradients


def _backward(
    grad_losses: Tensor,
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    places: Tensor,
    shares: Tensor,
    weight: Tensor | None,
    wanted: Sequence[int],
    smoothing: float,
    softcap: float,
    setting: str,
) -> Results:
    given = (x, matrix, bias), (places, shares, weight), None, grad_losses.contiguous()
    found: Results = _sweep(*given, wanted, (smoothing, softcap), setting)
    return found[1:]


def _compose(layer: Sequence[Any], labels: Sequence[Any], *scalars: float) -> Tensor:
    return reference.compose(F.linear(*layer), *labels, *scalars)


def _save(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
    ctx.save_for_backward(*inputs[:6], inputs[7], *results[1:])
    ctx.wanted, *ctx.options = inputs[8:]


def _times(x: Value, factor: Value) -> Sequence[Value]:
    return (x * factor,)


@replayed
def _scale(x: Tensor, *, factor: Tensor, keeps: bool, setting: str) -> Tensor:
    """In place, unless a later backward needs x."""
    y = torch.empty_like(x) if keeps else x
    formulas.compute(_times, (x, factor), (y,), setting=setting)
    return y


def _gradients(ctx: Any, incoming: Tensor) -> Results:
    saved, wanted = ctx.saved_tensors, [*map(int, ctx.needs_input_grad[:3])]
    layer, labels, factor, early = saved[:3], saved[3:6], saved[6], saved[7:]
    incoming_rows = incoming if factor is None else (incoming * factor).expand(labels[0].shape)
    if operators.composes_backward():

        def whole(*own: Tensor) -> Tensor:
            return _compose(own, labels, *ctx.options[:2])

        return operators.differentiate(whole, layer, incoming_rows)
    # An exported program may be asked for more than it was traced with.
    if any(due and not done for due, done in zip(wanted, ctx.wanted, strict=True)):
        return _linear.backward(incoming_rows, *layer, *labels, wanted, *ctx.options)
    if operators.is_traced(incoming):
        return [
            None if each is None else (each * incoming.view(1)).to(each.dtype) for each in early
        ]
    scale = functools.partial(_scale, factor=incoming, keeps=keeps_graph(), setting=ctx.options[2])
    return [None if each is None else scale(each) for each in early]


_linear = operators.Operator(
    "linear_cross_entropy", (_forward, 4), (_backward, 3), _save, _gradients
)


def _flops(x: Tensor, matrix: Tensor, *rest: Any, out_val: Any) -> int:
    wanted: Sequence[int] = rest[6]
    return 2 * x.numel() * matrix.shape[0] * ((rest[4] is None) + sum(wanted[:2]))


def _backward_flops(_: Tensor, x: Tensor, matrix: Tensor, *rest: Any, out_val: Any) -> int:
    wanted: Sequence[int] = rest[4]
    return 2 * x.numel() * matrix.shape[0] * (1 + sum(wanted[:2]))


_linear.count_flops(_flops, _backward_flops)


def _with_spare_classes(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Sequence[Any]:
    """The products are far faster if the classes come in eights. A spare one has no chance."""
    if operators.is_traced(x) or not (spare := -len(matrix) % 8) or len(x) < _LEAST_PADDED:
        return x, matrix, bias
    bias = matrix.new_zeros(len(matrix)) if bias is None else bias
    return x, F.pad(matrix, (0, 0, 0, spare)), F.pad(bias, (0, spare), value=-math.inf)


def of_layer(
    layer: Sequence[Any],
    target: Tensor,
    weight: Tensor | None,
    options: op.Options,
    known: Tensor | None = None,
) -> Tensor:
    """The layer is an input, a weight and any bias, all of one dtype. Its logits may be `known`."""
    input, matrix, bias = layer
    layer = input.reshape(-1, input.shape[-1]), matrix, bias
    setting, labels = (
        dispatcher.kernel_setting(input, "input"),
        op.labels_of(input, len(matrix), target, weight, options),
    )
    is_wanted, factor, wanted = operators.wants_gradient(*layer), None, [0] * 3
    if setting is None or input.numel() == 0:
        losses = _compose(layer, labels, *options.scalars)
        return op.reduced(losses, labels[1], target, options.reduction)
    if input.itemsize == 2 and not any(options.scalars):
        layer = _with_spare_classes(*layer)
    if is_wanted and options.reduction != "none" and input.dtype != torch.float16:
        factor = 1 / labels[1].sum() if options.reduction == "mean" else labels[1].new_ones(())
        wanted = [int(each is not None and each.requires_grad) for each in layer]
    known = None if known is None else known.detach().reshape(-1, known.shape[-1])
    found = _linear(is_wanted, *layer, *labels, known, factor, wanted, *options.scalars, setting)
    return op.reduced(found, labels[1], target, options.reduction) if factor is None else found


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of the logits `linear(input, linear_weight, linear_bias)`, which it never
    holds whole. The input has shape (*, features), and the target (*).
    """
    check_input(input, "input")
    check_input(linear_weight, "linear_weight")
    input, matrix = autocast(input), autocast_parameter(linear_weight)
    bias = autocast_parameter(linear_bias)
    if input.dim() == 0 or matrix.numel() == 0:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)} and linear_weight {tuple(matrix.shape)}, but "
            "input must have features, and linear_weight must be a matrix that is not empty"
        )
    check_layer(input, input.shape[-1], matrix, bias, prefix="linear_")
    options = op.Options(ignore_index, reduction, label_smoothing, softcap)
    op.check(input, input.shape[:-1], matrix.shape[0], target, weight, options)
    layer = input, matrix.to(input.dtype), None if bias is None else bias.to(input.dtype)
    return of_layer(layer, target, weight, options)
