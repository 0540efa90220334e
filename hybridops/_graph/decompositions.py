"""Softmax, the norms of rows, a loss and their like, as elementwise ops around sums and maxima.

AOTAutograd traces these in the place of ATen's ops, which they follow in dtype and in strides.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.graphs import aten
from hybridops._ops.pointwise.expression import FLOATS

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
Dimensions = list[int] | None


def _decomposes(*names: str) -> Callable[[Callable[..., Any]], None]:
    """For ops whose first argument has dimensions and elements, and a dtype that kernels read."""

    def register(function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def checked(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_covered = x.dtype in FLOATS and (kwargs.get("dtype") or x.dtype) in FLOATS
            if not (
                is_covered and x.dim() and all(isinstance(n, torch.SymInt) or n for n in x.shape)
            ):
                return NotImplemented
            return function(x, *args, **kwargs)

        for name in names:
            packet, _, overload = name.partition(".")
            DECOMPOSITIONS[getattr(getattr(aten, packet), overload or "default")] = checked

    return register


def _count(x: Tensor, dims: Dimensions) -> Any:
    return math.prod(x.shape[each] for each in dims) if dims else x.numel()


def _average(x: Tensor, dims: Dimensions, keepdim: bool = True) -> Tensor:
    found: Tensor = x.sum(dims, keepdim, dtype=torch.float32) / _count(x, dims)
    return found


@_decomposes("mean", "mean.dim")
def _mean(x: Tensor, dims: Dimensions = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _average(x, dims, keepdim).to(dtype or x.dtype)


def _moments(
    x: Tensor, dims: Dimensions = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = _average(x, dims)
    squares = (x.float() - mean).square().sum(dims, keepdim)
    freedom = torch.sym_max(_count(x, dims) - (1 if correction is None else correction), 0)
    return (squares / freedom).to(x.dtype), mean.view(squares.shape).to(x.dtype)


_decomposes("var_mean.correction")(_moments)
_decomposes("var.correction")(lambda *args, **kwargs: _moments(*args, **kwargs)[0])


@_decomposes("linalg_vector_norm")
def _norm(
    x: Tensor, order: Any = 2, dims: Dimensions = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if order != 2:
        return NotImplemented
    return x.float().square().sum(dims, keepdim).sqrt().to(dtype or x.dtype)


def _below_the_top(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each value's distance below the largest, and its exponential."""
    distance = (wide := x.float()) - wide.amax(dim, keepdim=True)
    return distance, torch.exp2(distance * math.log2(math.e))


@_decomposes("_softmax")
def _softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    weights = _below_the_top(x, dim)[1]
    y = weights * weights.sum(dim, keepdim=True).reciprocal()
    return (y if widens else y.to(x.dtype)).contiguous()


@_decomposes("_log_softmax")
def _log_softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    distance, weights = _below_the_top(x, dim)
    y = distance - weights.sum(dim, keepdim=True).log()
    return (y if widens else y.to(x.dtype)).contiguous()


@_decomposes("_softmax_backward_data")
def _softmax_backward(g: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    g, y = g.float(), y.float()
    return (y * (g - (g * y).sum(dim, keepdim=True))).to(dtype).contiguous()


@_decomposes("_log_softmax_backward_data")
def _log_softmax_backward(g: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    g = g.float()
    return (g - y.float().exp() * g.sum(dim, keepdim=True)).to(dtype).contiguous()


def _rows(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.dim() - len(shape), x.dim()))


def _normalized(
    x: Tensor, centred: Tensor, rows: list[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor]:
    factor = torch.rsqrt(_average(centred * centred, rows) + eps)
    y = centred * factor
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype).contiguous(), factor


@_decomposes("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    mean = _average(x, rows := _rows(x, shape))
    y, factor = _normalized(x, x.float() - mean, rows, weight, bias, eps)
    return y, mean, factor


@_decomposes("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalized(x, x.float(), _rows(x, shape), weight, None, eps)


@_decomposes("native_layer_norm_backward")
def _layer_norm_backward(
    g: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor | None,
    factor: Tensor,
    weight: Any,
    bias: Any,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Without a mean, it is that of an RMSNorm."""

    def total(terms: Tensor, like: Tensor) -> Tensor:
        return (terms.sum(list(range(rows[0]))) if rows[0] else terms.clone()).to(like.dtype)

    rows, g = _rows(x, shape), g.float()
    normal = (x.float() if mean is None else x.float() - mean) * factor
    weighted = g if weight is None else g * weight
    own = weighted - normal * _average(weighted * normal, rows)
    own = own if mean is None else own - _average(weighted, rows)
    return (
        (own * factor).to(x.dtype).contiguous() if wanted[0] else None,
        total(g * normal, weight) if wanted[1] else None,
        total(g, bias) if wanted[2] else None,
    )


@_decomposes("_fused_rms_norm_backward")
def _rms_norm_backward(
    g: Tensor, x: Tensor, shape: Sequence[int], factor: Tensor, weight: Any, wanted: Sequence[bool]
) -> Any:
    backward = DECOMPOSITIONS[aten.native_layer_norm_backward.default]
    return backward(g, x, shape, None, factor, weight, None, [*wanted, False])[:2]


@_decomposes("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@_decomposes("glu_backward")
def _glu_backward(g: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    opening = gate.sigmoid()
    return torch.cat((g * opening, aten.sigmoid_backward(g * value, opening)), dim)


@_decomposes("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    """The reduction is 0 for none, 1 for the mean and 2 for the sum."""
    are_alike = all(each is None or each.dtype == x.dtype for each in (target, weight, pos_weight))
    if not (are_alike and target.is_contiguous()):
        return NotImplemented
    logits, target = x.float(), target.float()
    surprise = torch.exp(-logits.abs()).log1p() - logits.clamp_max(0)
    if pos_weight is not None:
        surprise = surprise * ((pos_weight.float() - 1) * target + 1)
    terms = (1 - target) * logits + surprise
    terms = terms if weight is None else terms * weight
    found = (terms.mean() if reduction == 1 else terms.sum()) if reduction else terms.contiguous()
    return found.to(x.dtype)
