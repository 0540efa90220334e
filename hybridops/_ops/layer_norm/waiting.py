"""A norm of rows that `patch` holds back, and what it absorbs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._base.rules import Absorber, Call, Source, Wish
from hybridops._base.tensors import is_dense, memory_order, widened
from hybridops._dispatch.dispatcher import DTYPES
from hybridops._ops.common import casts, rules
from hybridops._ops.common.casts import before_casts
from hybridops._ops.common.rules import NO_PLACE
from hybridops._ops.layer_norm.functions import fits, normalize
from hybridops._ops.scale_shift.expression import Expression

_OPS = {"layer": "layer_norm", "rms": "rms_norm", "unit": "normalize"}
# The kernels take numbers as float32.
_LEAST, _MOST = 1e-12, 1e12


class RowNorm(Call):
    """Its input is x, or what its source gives. It also computes a sum that is its source."""

    leads = True
    # A number that multiplies its scale.
    factor = 1.0
    # That of the axes of its result, if it has absorbed a permutation.
    order: list[int] | None = None
    _result: Tensor | None = None
    _sum: Source | None = None

    def __init__(
        self, x: Tensor, source: Source | None, axes: tuple[int, int], kind: str, eps: float
    ) -> None:
        super().__init__(_OPS[kind], Tensor.clone, x, (axes, kind, eps * 1.0), _ABSORBERS)
        self.axes = axes
        self.take_source(source)
        if (inner := before_casts(source)) is not None and self._can_take(inner):
            self._sum, inner.taker = inner, self
            steps = (("bias", "shift"), ("add", "residual"))
            self.before = tuple(step for step, name in steps if name in inner.call.options)

    def _can_take(self, source: Source) -> bool:
        shift = source.call.options.get("shift")
        length = self.x.shape[self.axes[0] : self.axes[1]].numel()
        is_free = source.taker is None and source.result is None
        return is_free and (
            shift is None or (fits(shift, self.x, self.axes) and shift.numel() == length)
        )

    def _scale(self) -> Tensor | None:
        scale: Tensor | None = self.options.get("scale")
        if self.factor == 1:
            return scale
        if scale is not None:
            return widened(scale) * self.factor
        shape = [*self.x.shape[self.axes[0] : self.axes[1]], *[1] * (self.x.dim() - self.axes[1])]
        return self.x.new_full(
            shape, self.factor, dtype=torch.promote_types(self.dtype, torch.float32)
        )

    def _normalize(self, x: Tensor, given: dict[str, Any]) -> Sequence[Tensor]:
        """A norm along one axis of a permuted tensor keeps that tensor's order."""
        if is_dense(x) or given.get("crosses") or (order := memory_order(x)) is None:
            return normalize(x, *self.arguments, **given)
        axis = order.index(self.axes[0])
        (y,) = normalize(x.permute(order), (axis, axis + 1), *self.arguments[1:], **given)
        return (y.movedim(tuple(range(x.dim())), order),)

    def run(self) -> Tensor:
        if self._result is not None:
            return self._result
        x, taken = self.x, self._sum
        given: dict[str, Any] = self.options | {"scale": self._scale(), "dtype": self.dtype}
        if taken is not None:
            assert isinstance(taken.call, Expression)
            x, given["input_bias"], given["residual"] = taken.call.terms()
            given["factor"] = taken.call.numbers[0]
        elif (inner := before_casts(self.source)) is not None:
            x = inner.run()
        self._result, *total = self._normalize(x, given)
        if self.order is not None:
            self._result = self._result.permute(self.order)
        if taken is not None and total:
            taken.result = total[0]
        self._sum = self.source = None  # which refer to this call
        return self._result

    def shape(self) -> Sequence[int]:
        return self.x.shape if self.order is None else [self.x.shape[i] for i in self.order]

    def is_due(self) -> bool:
        return self._result is not None or super().is_due()

    def grant(self, wish: Callable[[Tensor, Any], Wish], weight: Any) -> None:
        if self.dtype == torch.float32:
            self.dtype = wish(self.x, weight).dtype or self.dtype


def _by_number(call: RowNorm, kind: str, number: Any) -> str | None:
    if type(number) not in (int, float):
        return NO_PLACE
    if kind == "add":
        return NO_PLACE if number else None
    if not (_LEAST < abs(number) < _MOST and "shift" not in call.options):
        return NO_PLACE
    factor = call.factor * number if kind == "mul" else call.factor / number
    if not _LEAST < abs(factor) < _MOST:
        return NO_PLACE
    call.factor, call.fused = factor, (*call.fused, kind)
    return None


def _modulate(call: RowNorm, kind: str, options: dict[str, Any]) -> str | None:
    other, x, held = options["other"], call.x, call.options
    if "activation" in held:
        return NO_PLACE
    if kind == "div" or not rules.is_plain(other):
        return _by_number(call, kind, other)
    if "shift" in held or not (fits(other, x, call.axes) and other.dim()):
        return NO_PLACE
    if other.device != x.device or other.dtype not in (x.dtype, *DTYPES):
        return "{} promotes"
    # Backward reads it, where PyTorch may leave the model free to change it.
    if torch.is_grad_enabled() and not (options["is_spent"] or isinstance(other, nn.Parameter)):
        other = other.clone()
    call.dtype = torch.promote_types(call.dtype, other.dtype)
    if kind == "add":
        call.take("shift", "shift", other)
    else:
        call.take("scale", "scale", widened(held["scale"]) * other if "scale" in held else other)
    return None


def _permute(call: RowNorm, kind: str, options: dict[str, Any]) -> str | None:
    """Only an elementwise step can follow."""
    count, axes = call.x.dim(), [*options.values()]
    if kind == "permute" and len(axes) == 1 and type(axes[0]) in (tuple, list):
        axes = axes[0]
    if any(type(each) is not int or not -count <= each < count for each in axes):
        return NO_PLACE
    order = axes = [each % count for each in axes]
    if kind == "transpose" and len(axes) == 2:
        order = [sum(axes) - each if each in axes else each for each in range(count)]
    elif kind == "transpose" or sorted(axes) != list(range(count)):
        return NO_PLACE
    call.order, call.absorbers = order, _ELEMENTWISE
    return None


_ELEMENTWISE: dict[str, Absorber] = rules.ACTIVATING | casts.ABSORBERS
_ABSORBERS = _ELEMENTWISE | dict.fromkeys(["add", "mul", "div"], _modulate)
_ABSORBERS |= dict.fromkeys(["permute", "transpose"], _permute)
