"""LayerNorm and RMSNorm: their calls into the dispatcher, their composition and their gradients.

`axes` are the first of the normalised axes, and the one after the last. The `small` tensors are
those of SMALL. Each has the normalised shape, but for axes of size 1 and for that of the samples.

Only a sum has a `factor` for x. A call that `crosses` has no residual. It normalises the last
axis of an x that `is_turned`, and gives a contiguous y, as PyTorch does after a copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.tensors import dense, dtype_of, in_layout, is_in_layout, new_like, widened
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.layer_norm.problem import SMALL, LayerNormProblem
from hybridops._ops.layout.op import arranged
from hybridops._ops.norm.arithmetic import scaled_and_shifted


def can_be_channels_last(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether the normalised axes would then still be neighbours in memory."""
    return axes[0] > 1 or (axes[0] == 1 and axes[1] in (2, x.dim()))


def _readable(x: Tensor, axes: Sequence[int]) -> Tensor:
    return dense(x) if can_be_channels_last(x, axes) else x.contiguous()


def _can_cross(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether the kernels can pair x with a channels-last y, in which each row is in one piece."""
    return axes[0] == 1 and axes[1] == 2 and not is_in_layout(x, True)


def _turns_small_tensors(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether the channels come last among several normalised axes."""
    return axes[0] == 1 and axes[1] > 2 and not x.is_contiguous()


def _in_order(small: Results, x: Tensor, axes: Sequence[int]) -> Results:
    if not _turns_small_tensors(x, axes):
        return [None if each is None else each.contiguous() for each in small]
    return [None if t is None else in_layout(t.reshape(-1, *x.shape[1:]), True) for t in small]


def _problem(
    x: Tensor, small: Results, axes: Sequence[int], kind: str, activation: str | None
) -> LayerNormProblem:
    length, inner = math.prod(x.shape[axes[0] : axes[1]]), math.prod(x.shape[axes[1] :])
    if not x.is_contiguous():
        inner = inner * x.shape[1] if axes[0] > 1 else 1
    samples = max([1, *[each.numel() // length for each in small if each is not None]])
    sizes = samples, x.numel() // (samples * length), length, inner
    problem = LayerNormProblem("forward", kind, *sizes, x.dtype, x.dtype, activation=activation)
    types: dict[str, Any] = dict(zip(SMALL, map(dtype_of, small), strict=True))
    return problem._replace(**types)


def _forward(
    x: Tensor,
    residual: Tensor | None,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    axes: Sequence[int],
    kind: str,
    eps: float,
    activation: str | None,
    dtype: torch.dtype,
    setting: str,
    crosses: bool,
    factor: float,
    saves: bool = True,
) -> Results:
    if crosses:
        y, x, axes = x.new_empty(x.shape, dtype=dtype), x.movedim(-1, 1), (1, 2)
    else:
        y = torch.empty_like(x := _readable(x, axes), dtype=dtype)
    small = _in_order((input_bias, weight, bias, scale, shift), x, axes)
    problem = _problem(x, small, axes, kind, activation)
    problem = problem._replace(
        result=dtype,
        residual=dtype_of(residual),
        saves=saves,
        crossed=crosses,
        weighted=factor != 1,
    )
    total = None
    if residual is not None:
        residual = arranged(residual, not x.is_contiguous(), setting)
        total = torch.empty_like(x, dtype=problem.total)
    rows = problem.samples * problem.rows
    statistics = x.new_empty((rows, 2), dtype=torch.float32) if saves else None
    results = y, total, statistics
    dispatcher.run(
        problem, setting, (x, residual, *small, *results), (eps, factor)[: len(problem.scalars)]
    )
    return results


def _backward(
    grad_y: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    statistics: Tensor,
    axes: Sequence[int],
    kind: str,
    activation: str | None,
    dtype: torch.dtype,
    residual: torch.dtype | None,
    channels_last: bool,
    crosses: bool,
    factor: float,
    wanted: Sequence[bool],
    setting: str,
) -> Results:
    """With a residual, x is the total. The residual has no gradient if that of x will do."""
    if crosses:
        x, grad_y, axes = x.movedim(-1, 1), grad_y.movedim(-1, 1), (1, 2)
    x, given = in_layout(x, channels_last), (input_bias, weight, bias, scale, shift)
    small, names = _in_order(given, x, axes), tuple(n for i, n in enumerate(SMALL) if wanted[i])
    problem = _problem(x, small, axes, kind, activation)._replace(
        direction="backward",
        dtype=dtype,
        result=grad_y.dtype,
        residual=residual,
        flows=grad_total is not None,
        gradients=names,
        crossed=_can_cross(x, axes) and is_in_layout(grad_y, True),
        weighted=factor != 1,
    )
    incoming = (
        arranged(grad_y, channels_last or problem.crossed, setting),
        None if grad_total is None else arranged(grad_total, channels_last, setting),
    )
    grad_residual = torch.empty_like(x, dtype=residual) if problem.grad_residual else None
    large = torch.empty_like(x, dtype=dtype), grad_residual
    found = _in_order([new_like(t) if wanted[i] else None for i, t in enumerate(given)], x, axes)
    inputs = *incoming, x, None if residual else small[0], *small[1:], statistics.contiguous()
    dispatcher.run(problem, setting, (*inputs, *large, *found), (factor,) * problem.weighted)
    if _turns_small_tensors(x, axes):
        pairs = zip(found, given, strict=True)
        found = [None if a is None or b is None else a.reshape(b.shape) for a, b in pairs]
    return large[0].movedim(1, -1) if crosses else large[0], large[1], *found


def _spread(small: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """So that it broadcasts over x."""
    shape = [size if axes[0] <= axis < axes[1] else 1 for axis, size in enumerate(x.shape)]
    is_per_sample = small.numel() != math.prod(shape)
    return small.reshape(x.shape[0] if is_per_sample else shape[0], *shape[1:])


def total_of(
    x: Tensor,
    residual: Tensor | None,
    input_bias: Tensor | None,
    axes: Sequence[int],
    factor: float = 1.0,
) -> Tensor:
    total = x if factor == 1 else widened(x) * factor
    total = total if input_bias is None else total + widened(_spread(input_bias, x, axes))
    if residual is None:
        return total
    return (total + residual).to(torch.promote_types(x.dtype, residual.dtype))


def compose(
    total: Tensor,
    affine: Results,
    axes: Sequence[int],
    kind: str,
    eps: float,
    activation: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """By PyTorch's ops. `affine` has the weight, the bias, the scale and the shift."""
    own, last = tuple(range(*axes)), tuple(range(axes[0] - axes[1], 0))
    rows = widened(total).movedim(own, last)
    if kind == "unit":
        rows = rows / torch.linalg.vector_norm(rows, dim=last, keepdim=True).clamp(min=eps)
    else:
        norm = F.layer_norm if kind == "layer" else F.rms_norm
        rows = norm(rows, rows.shape[last[0] :], eps=eps)
    weight, bias, scale, shift = (t if t is None else _spread(t, total, axes) for t in affine)
    y = scaled_and_shifted(scaled_and_shifted(rows.movedim(last, own), weight, bias), scale, shift)
    return activate(y, activation).to(dtype)


def _save(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
    x, residual, *small = inputs[:7]
    axes, kind, eps, activation, dtype, setting, crosses, factor = inputs[7:15]
    ctx.save_for_backward(x if residual is None else results[1], *small, results[2])
    channels_last = not (crosses or _readable(x, axes).is_contiguous())
    ctx.options = axes, kind, activation, x.dtype, dtype_of(residual), channels_last, crosses
    ctx.others = eps, dtype, setting, factor


def _composed_gradients(ctx: Any, grad_y: Tensor | None, grad_total: Tensor | None) -> Results:
    x, input_bias, *affine, _ = ctx.saved_tensors
    (axes, kind, activation, dtype, residual, *_), (eps, result, _, factor) = (
        ctx.options,
        ctx.others,
    )

    def whole(total: Tensor, *affine: Tensor) -> Tensor:
        return compose(total, affine, axes, kind, eps, activation, result)

    found: Results = (None,) * 4
    gradient = grad_total
    if grad_y is not None:
        with torch.enable_grad():
            total = x if residual else total_of(x, None, input_bias, axes)
        own, *found = operators.differentiate(whole, (total, *affine), grad_y)
        gradient = grad_total if own is None else scaled_and_shifted(own, None, grad_total)
    if gradient is None:
        return None, None, None, *found
    of_bias = None
    if ctx.needs_input_grad[2]:
        summed = widened(gradient).sum_to_size(_spread(input_bias, x, axes).shape)
        of_bias = summed.reshape(input_bias.shape).to(input_bias.dtype)
    return (
        (gradient * factor).to(dtype),
        gradient.to(residual) if residual else None,
        of_bias,
        *found,
    )


def _gradients(ctx: Any, grad_y: Tensor | None, grad_total: Tensor | None) -> Results:
    residual, (setting, factor) = ctx.options[4], ctx.others[2:]
    grad_total = grad_total if residual else None
    if grad_y is None or operators.composes_backward():
        return _composed_gradients(ctx, grad_y, grad_total)
    options = *ctx.options, factor, list(ctx.needs_input_grad[2:7]), setting
    grad_x, own, *small = _layer_norm.backward(grad_y, grad_total, *ctx.saved_tensors, *options)
    return grad_x, grad_x if residual and own is None else own, *small


_layer_norm = operators.Operator(
    "layer_norm", (_forward, 3), (_backward, 7), _save, _gradients, outputs=2
)


def on_kernels(tensors: Results, axes: Sequence[int], *options: Any) -> Sequence[Tensor]:
    """For checked, non-empty arguments of `_forward`. Gives y, and then any total."""
    differentiable = operators.wants_gradient(*tensors)
    # An exported program may later be run with gradients.
    saves = () if differentiable or operators.is_traced(*tensors) else (False,)
    return _layer_norm.outputs(differentiable, *tensors, list(axes), *options, *saves)
