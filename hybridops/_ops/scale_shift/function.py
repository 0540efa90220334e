"""`scale_shift`: its checks and its PyTorch composition."""

import torch
from torch import Tensor

from hybridops._base.activations import Activation, activate, name_of
from hybridops._base.tensors import (
    as_number,
    check_companion,
    check_input,
    check_out_dtype,
    dense,
    is_strided,
    readable,
    size_as_number,
)
from hybridops._dispatch import dispatcher
from hybridops._ops.common import strides
from hybridops._ops.scale_shift import op
from hybridops._ops.scale_shift.folding import fold
from hybridops._ops.scale_shift.op import Numbers, Tensors
from hybridops._runtime.replaying.replay import replayed


def _tensor_and_number(
    name: str, given: Tensor | float | None, neutral: float, x: Tensor
) -> tuple[Tensor | None, float]:
    given = size_as_number(given)
    if not isinstance(given, Tensor):
        return None, neutral if given is None else as_number(name, given) * 1.0
    if given.dim() == 0 and given.is_cpu:  # which torch takes beside a tensor on any device
        given = given.to(x.device)
    check_companion(name, given, x)
    return given if is_strided(given) else given.to_dense(), neutral


def _grown(shape: list[int], name: str, other: Tensor) -> list[int]:
    """The shape that both broadcast to."""
    ours, theirs = (
        [1] * (other.dim() - len(shape)) + shape,
        [1] * (len(shape) - other.dim()) + [*other.shape],
    )
    pairs = list(zip(ours, theirs, strict=True))
    if any([a != b and a != 1 and b != 1 for a, b in pairs]):  # noqa: C419
        raise RuntimeError(
            f"{name} has shape {tuple(other.shape)}, which does not broadcast with {tuple(shape)}"
        )
    return [b if a == 1 else a for a, b in pairs]


def compose(
    tensors: Tensors, numbers: Numbers, activation: str | None, dtype: torch.dtype
) -> Tensor:
    x = tensors[0]
    wide = x.to(torch.promote_types(x.dtype, dtype)), *tensors[1:]
    y = activate(op.before_activation(wide, numbers), activation).to(dtype)
    return x.clone() if y is x else y


def _run(tensors: Tensors, numbers: Numbers, activation: str | None, dtype: torch.dtype) -> Tensor:
    """For checked arguments that broadcast to x."""
    setting, x = dispatcher.kernel_setting(tensors[0]), dense(tensors[0])
    fits = x.numel() > 0 and dtype in dispatcher.DTYPES
    if setting is None or not fits or fold(x, not x.is_contiguous(), *tensors[1:3]) is None:
        return compose(tensors, numbers, activation, dtype)
    scale, shift, residual = (None if t is None else readable(t) for t in tensors[1:4])
    if residual is not None and residual.shape != x.shape:
        residual = residual.expand(x.shape)
    y = op.on_kernels((x, scale, shift, residual, None), numbers, activation, dtype, setting)
    return strides.in_order_of(tensors[0], y)


@replayed
def scale_shift(
    x: Tensor,
    scale: Tensor | float | None = None,
    shift: Tensor | float | None = None,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `activation(x * scale + shift + residual)`, with torch's broadcasting.

    `scale` and `shift` may be numbers. The result has the memory format of x, and its dtype unless
    `out_dtype` says otherwise.
    """
    check_input(x)
    activation = name_of(activation)
    check_out_dtype(out_dtype)
    scale, factor = _tensor_and_number("scale", scale, 1.0, x)
    shift, offset = _tensor_and_number("shift", shift, 0.0, x)
    if residual is not None:
        check_input(residual, "residual")
    residual = _tensor_and_number("residual", residual, 0.0, x)[0]
    options = (factor, offset, 1.0), activation, out_dtype or x.dtype
    if not is_strided(x):
        dispatcher.kernel_setting(x)  # a forced backend raises
        return compose((x, scale, shift, residual, None), *options)
    shape = list(x.shape)
    for name, each in (("scale", scale), ("shift", shift), ("residual", residual)):
        shape = shape if each is None else _grown(shape, name, each)
    whole = x if shape == list(x.shape) else x.expand(shape).contiguous()
    return _run((whole, scale, shift, residual, None), *options)
