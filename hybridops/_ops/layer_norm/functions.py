"""`layer_norm`, `rms_norm` and their forms with an add: their checks."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import Activation, name_of
from hybridops._base.tensors import (
    as_number,
    autocast_parameter,
    broadcast,
    check_companion,
    check_input,
    check_out_dtype,
    check_parameter,
    in_layout,
    is_dense,
    is_strided,
    readable,
    size_as_number,
)
from hybridops._dispatch import dispatcher
from hybridops._ops.layer_norm import op
from hybridops._ops.scale_shift.function import scale_shift
from hybridops._runtime.replaying.replay import replayed

Shape = int | Sequence[int]


def axes_of(x: Tensor, normalized_shape: Shape, dim: int) -> tuple[int, int]:
    """The first normalised axis, and the one after the last."""
    check_input(x)
    shape = normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    shape = [size_as_number(each) for each in shape]
    if not all([isinstance(each, numbers.Integral | torch.SymInt) for each in shape]):  # noqa: C419
        raise TypeError(
            f"normalized_shape must be one integer or several, not {normalized_shape!r}"
        )
    if len(shape) == 0:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional")
    if not isinstance(dim, int):
        raise TypeError(f"dim must be an integer, not {type(dim).__name__}")
    if dim != -1 and not -x.dim() <= dim < x.dim():
        raise IndexError(f"dim is {dim}, but x has {x.dim()} dimensions")
    end = dim + 1 if dim >= 0 else dim + 1 + x.dim()
    if end < len(shape) or x.shape[end - len(shape) : end] != tuple(shape):
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, expected x to have these sizes up to dimension "
            f"{dim}, but it has shape {list(x.shape)}"
        )
    return end - len(shape), end


def _parameter(name: str, given: Tensor | None, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    if given is None:
        return None
    tensor: Tensor = autocast_parameter(given)
    check_parameter(name, tensor, x)
    if tensor.shape != x.shape[axes[0] : axes[1]]:
        raise RuntimeError(
            f"Expected {name} to be of same shape as normalized_shape, "
            f"{list(x.shape[axes[0] : axes[1]])}, but it has shape {list(tensor.shape)}"
        )
    return tensor


def _companion(name: str, given: Tensor, x: Tensor) -> Tensor:
    check_companion(name, given, x)
    tensor = given if is_strided(given) else given.to_dense()
    broadcast(name, tensor, x.shape)
    return tensor


def fits(factor: Any, x: Tensor, axes: Sequence[int]) -> bool:
    """Whether it varies along all normalised axes, and along no other but perhaps the first."""
    if not isinstance(factor, Tensor) or factor.dim() > x.dim():
        return False
    shape = [1] * (x.dim() - factor.dim()) + list(factor.shape)
    due = [size if axes[0] <= axis < axes[1] else 1 for axis, size in enumerate(x.shape)]
    return shape[1:] == due[1:] and (shape[0] == due[0] or shape[0] == x.shape[0])


def _alike(scale: Tensor | None, shift: Tensor | None) -> Sequence[Tensor | None]:
    """If either is for each sample, both are."""
    if scale is None or shift is None or scale.numel() == shift.numel():
        return scale, shift
    both: Sequence[Tensor] = torch.broadcast_tensors(scale, shift)
    return both


@replayed
def normalize(
    x: Tensor,
    axes: Sequence[int],
    kind: str,
    eps: float,
    *,
    residual: Tensor | None = None,
    input_bias: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype,
    crosses: bool = False,
    factor: float = 1.0,
) -> tuple[Tensor, ...]:
    """For checked arguments whose factors fit. Gives y, and then any total."""
    setting, affine = dispatcher.kernel_setting(x), (weight, bias, *_alike(scale, shift))
    channels_last = not crosses and is_dense(x) and not x.is_contiguous()
    dtypes = dtype, x.dtype if residual is None else residual.dtype
    if setting is None or x.numel() == 0 or not set(dtypes) <= set(dispatcher.DTYPES):
        total = op.total_of(x, residual, input_bias, axes, factor)
        found: Sequence[Tensor] = (
            op.compose(total, affine, axes, kind, eps, activation, dtype),
            total,
        )
    else:
        small = (None if each is None else readable(each) for each in (input_bias, *affine))
        tensors = x if crosses or is_dense(x) else x.contiguous(), residual, *small
        found = op.on_kernels(tensors, axes, kind, eps, activation, dtype, setting, crosses, factor)
    return tuple([in_layout(each, channels_last) for each in found[: 1 + (residual is not None)]])


@replayed
def _checked(
    kind: str,
    x: Tensor,
    residual: Tensor | None,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    dim: int,
    scale: Tensor | None,
    shift: Tensor | None,
    activation: Activation,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, ...]:
    axes, activation = axes_of(x, normalized_shape, dim), name_of(activation)
    check_out_dtype(out_dtype)
    wide = torch.promote_types(x.dtype, torch.float32)
    eps = torch.finfo(wide).eps if eps is None and kind == "rms" else as_number("eps", eps) * 1.0
    given: dict[str, Any] = {"weight": _parameter("weight", weight, x, axes)}
    given["bias"] = _parameter("bias", bias, x, axes)
    if residual is not None:
        given["residual"] = broadcast("residual", _companion("residual", residual, x), x.shape)
    factors: dict[str, Any] = {"scale": scale, "shift": shift}
    factors = {n: _companion(n, each, x) for n, each in factors.items() if each is not None}
    if all([fits(each, x, axes) for each in factors.values()]):  # noqa: C419
        ending: dict[str, Any] = {"activation": activation, "dtype": out_dtype or x.dtype}
        return normalize(x, axes, kind, eps, **given, **factors, **ending)
    y, *total = normalize(x, axes, kind, eps, **given, dtype=wide)
    return scale_shift(y, **factors, activation=activation, out_dtype=out_dtype or x.dtype), *total


def _run(
    kind: str, x: Tensor, residual: Tensor | None, shape: Shape, *rest: Any
) -> Sequence[Tensor]:
    """A call is replayed only if its shape is a plain tuple."""
    return _checked(
        kind, x, residual, tuple(shape) if isinstance(shape, torch.Size) else shape, *rest
    )


def layer_norm(
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int = -1,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `activation(layer_norm(x) * scale + shift)`, over the axes that end at `dim`."""
    options = dim, scale, shift, activation, out_dtype
    return _run("layer", x, None, normalized_shape, weight, bias, eps, *options)[0]


def rms_norm(
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int = -1,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `activation(rms_norm(x) * scale + shift)`, over the axes that end at `dim`.

    Without an `eps`, it takes the precision of float32, or of float64 for that dtype.
    """
    options = dim, scale, shift, activation, out_dtype
    return _run("rms", x, None, normalized_shape, weight, None, eps, *options)[0]


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int = -1,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the `layer_norm` of `x + residual`, in the dtype of x, and that sum itself."""
    check_input(residual, "residual")
    options = dim, scale, shift, activation, out_dtype
    y, total = _run("layer", x, residual, normalized_shape, weight, bias, eps, *options)
    return y, total


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int = -1,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the `rms_norm` of `x + residual`, in the dtype of x, and that sum itself."""
    check_input(residual, "residual")
    options = dim, scale, shift, activation, out_dtype
    y, total = _run("rms", x, residual, normalized_shape, weight, None, eps, *options)
    return y, total
