"""`rope`: its checks, its expressions, its composition and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.tensors import (
    as_number,
    check_companion,
    check_input,
    new_like,
    readable,
    widened,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.pointwise import formulas
from hybridops._ops.pointwise.copies import copy
from hybridops._ops.pointwise.functions import f
from hybridops._ops.pointwise.schedule import LONGEST_ROW_WITH_TOTALS
from hybridops._ops.pointwise.values import Value
from hybridops._runtime.replaying.replay import replayed
from hybridops._runtime.torch_private import is_fake

Optional = Value | None


def _turned(x: Value) -> Value:
    """By a quarter of a circle."""
    return (-x.side(1)).paired_with(x.side(0))


def _mean(x: Value, width: int) -> Value:
    return x.builder.add("sum", x.dtype, x.side(0) + x.side(1)) * (1 / width)


def _factor(x: Value, width: int, eps: float) -> Value:
    return f.rsqrt(_mean(x * x, width) + eps)


def _normalized(x: Value, weight: Optional, *norm: Any) -> Value:
    return x if weight is None else x * _factor(x, *norm) * weight


def _rotated(x: Value, cos: Optional, sin: Any, weight: Optional, *norm: Any) -> Sequence[Value]:
    x = _normalized(x, weight, *norm)
    return (x if cos is None else x * cos + _turned(x) * sin,)


def _slopes(
    g: Value, x: Any, cos: Optional, sin: Any, weight: Optional, width: int, eps: float
) -> Sequence[Value]:
    """Those of x, and of any weight."""
    g = g if cos is None else g * cos - _turned(g * sin)
    if weight is None:
        return (g,)
    factor, weighted = _factor(x, width, eps), g * weight
    return (weighted - x * (factor * factor * _mean(weighted * x, width))) * factor, g * x * factor


def _table_slopes(g: Value, x: Value, weight: Optional, *norm: Any) -> Sequence[Value]:
    x = _normalized(x, weight, *norm)
    return g * x, g * _turned(x)


def _launch(
    formula: formulas.Formula,
    inputs: Sequence[Tensor | None],
    results: Sequence[Tensor],
    interleaved: bool,
    eps: float,
    setting: str,
) -> None:
    if not is_fake(results[0]):
        options = int(results[0].shape[-1]), eps
        formulas.compute_pairs(formula, inputs, results, interleaved, *options, setting=setting)


def _forward(
    x: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    weight: Tensor | None,
    interleaved: bool,
    eps: float,
    setting: str,
) -> Results:
    """cos and sin have one shape. Beside a weight they cover whole heads, or are absent."""
    y = torch.empty_like(x)
    own, target = _covered(cos, x, y, setting)
    _launch(_rotated, (own, cos, sin, weight), (target,), interleaved, eps, setting)
    return (y,)


def _covered(cos: Tensor | None, x: Tensor, y: Tensor, setting: str) -> Sequence[Tensor]:
    """The parts of x and y that cos covers. The rest of x is copied to y."""
    if cos is None or (width := cos.shape[-1]) == x.shape[-1] or is_fake(x):
        return x, y
    copy(x[..., width:], y[..., width:], setting)
    return x[..., :width], y[..., :width]


def _backward(
    grad_y: Tensor,
    x: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    weight: Tensor | None,
    wants_tables: bool,
    interleaved: bool,
    eps: float,
    setting: str,
) -> Results:
    grad_x, options = torch.empty_like(grad_y if x is None else x), (interleaved, eps, setting)
    own, target = _covered(cos, grad_y, grad_x, setting)
    grad_weight, tables = (
        new_like(weight),
        [new_like(e) if wants_tables else None for e in (cos, sin)],
    )
    results = (target,) if grad_weight is None else (target, grad_weight)
    _launch(_slopes, (own, None if weight is None else x, cos, sin, weight), results, *options)
    if wants_tables and x is not None:
        given: Any = tables
        _launch(_table_slopes, (own, x[..., : own.shape[-1]], weight), given, *options)
    return grad_x, *tables, grad_weight


def _compose(
    x: Tensor, cos: Any, sin: Any, weight: Tensor | None, interleaved: bool, eps: float
) -> Tensor:
    y = widened(x)
    if weight is not None:
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps) * weight
    if cos is not None:
        (own, rest), dim = y.tensor_split([cos.shape[-1]], -1), -1 if interleaved else -2
        a, b = own.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
        y = torch.cat((own * cos + torch.stack((-b, a), dim).flatten(-2) * sin, rest), -1)
    return torch.empty_like(x).copy_(y)


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    x, cos, sin, weight = inputs[:4]
    ctx.wants_tables = cos is not None and (cos.requires_grad or sin.requires_grad)
    ctx.save_for_backward(x if weight is not None or ctx.wants_tables else None, cos, sin, weight)
    ctx.options = inputs[4:]


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    x, *others = ctx.saved_tensors
    if not operators.composes_backward():
        return _rope.backward(grad_y, x, *others, ctx.wants_tables, *ctx.options)
    # If x was not saved, its gradient does not depend on it.
    x = grad_y.new_zeros(grad_y.shape).requires_grad_() if x is None else x
    return operators.differentiate(lambda *e: _compose(*e, *ctx.options[:2]), (x, *others), grad_y)


_rope = operators.Operator("rope", (_forward, 1), (_backward, 4), _save, _gradients)


def _check(name: str, x: Tensor, cos: Tensor, weight: Tensor | None) -> None:
    pairs = zip(cos.shape[-2::-1], x.shape[-2::-1], strict=False)
    if (
        x.dim() < cos.dim()
        or cos.shape[-1] > x.shape[-1]
        or any(a != 1 and a != b for a, b in pairs)
    ):
        raise RuntimeError(
            f"cos and sin have shape {tuple(cos.shape)}, which does not broadcast against {name} "
            f"of shape {tuple(x.shape)}"
        )
    if weight is None:
        return
    check_companion(f"{name}_weight", weight, x, name)
    if weight.shape != x.shape[-1:]:
        raise RuntimeError(
            f"{name}_weight has shape {tuple(weight.shape)}, but a head has {x.shape[-1]} values"
        )
    if x.shape[-1] % 2 or x.shape[-1] > LONGEST_ROW_WITH_TOTALS:
        raise ValueError(
            f"with a weight, a head must have an even number of values, and at most "
            f"{LONGEST_ROW_WITH_TOTALS}, but those of {name} have {x.shape[-1]}"
        )


def _rotate(
    name: str, x: Tensor, cos: Tensor, sin: Tensor, weight: Any, interleaved: bool, eps: Any
) -> Tensor:
    _check(name, x, cos, weight)
    setting = dispatcher.kernel_setting(x, name)
    precision = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    options = interleaved, precision if eps is None else eps * 1.0
    if setting is None or x.numel() == 0:
        return _compose(x, cos, sin, weight, *options)
    cos, sin, weight = readable(cos), readable(sin), None if weight is None else readable(weight)
    if weight is not None and cos.shape[-1] < x.shape[-1]:
        is_wanted = operators.wants_gradient(x, weight)
        x, weight = _rope(is_wanted, x, None, None, weight, *options, setting), None
    return _rope(
        operators.wants_gradient(x, cos, sin, weight), x, cos, sin, weight, *options, setting
    )


@replayed
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `x * cos + rotate_half(x) * sin` for q and for k, whose last dimension is a head.

    cos and sin may cover only the first part of a head. With a weight, an RMSNorm comes first.
    """
    check_input(q, "q")
    for name, each in (("k", k), ("cos", cos), ("sin", sin)):
        check_companion(name, each, q, "q")
    if cos.dim() == 0 or cos.shape[-1:] != sin.shape[-1:] or cos.shape[-1] % 2 or not cos.shape[-1]:
        raise RuntimeError(
            "cos and sin must end in the same even and positive size, but have shapes "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if cos.shape != sin.shape:
        cos, sin = torch.broadcast_tensors(cos, sin)
    options = bool(interleaved), None if eps is None else as_number("eps", eps)
    return (
        _rotate("q", q, cos, sin, q_weight, *options),
        _rotate("k", k, cos, sin, k_weight, *options),
    )
