"""A `scale_shift` that `patch` builds up, from one operator of the model's code at a time."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import is_gate
from hybridops._base.rules import Absorber, Call, Fork, Wish
from hybridops._base.tensors import widened
from hybridops._dispatch import operators
from hybridops._dispatch.dispatcher import DTYPES
from hybridops._dispatch.operators import wants_gradient
from hybridops._ops.common import rules
from hybridops._ops.common.rules import NO_PLACE
from hybridops._ops.scale_shift.fork import fork, is_worth_a_fork
from hybridops._ops.scale_shift.function import fused
from hybridops._ops.scale_shift.op import NO_NUMBERS

_OPERATORS = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
# In elements. One operator on less is bound by the host, and is left to PyTorch.
_WORTH_A_KERNEL = 1 << 18
# The kernels take their numbers as float32.
_LEAST, _MOST = 1e-12, 1e12


class Expression(Call):
    """`options` has the tensors and the activation.

    A call that has `started` from one operator runs as that, until it absorbs another.
    """

    started: tuple[Callable[..., Tensor], Any] | None = None
    numbers = NO_NUMBERS
    # Whether nothing else refers to x, and whether the model cannot change the shift.
    owns_x = owns_shift = False

    def __init__(self, x: Tensor) -> None:
        super().__init__("scale_shift", fused, x, (), _ABSORBERS)

    def start(self, kind: str, options: dict[str, Any]) -> bool:
        if self.absorbers[kind](self, kind, options):
            return False
        if self.x.numel() < _WORTH_A_KERNEL or not {"scale", "shift"} & self.options.keys():
            self.started = _OPERATORS[kind], options["other"]
        return True

    def is_ours(self) -> bool:
        return self.started is None or len(self.fused) > 1

    def run(self, copy: Tensor | None = None) -> Tensor:
        if self.started is not None and not self.is_ours():
            return self.started[0](self.x, self.started[1])
        x, get = self.x, self.options.get
        scale, shift, activation = get("scale"), get("shift"), get("activation")
        # Backward keeps these, where PyTorch would leave the model free to change them.
        if wants_gradient(x, scale, shift, get("residual")):
            if scale is not None and not x.requires_grad:
                scale = scale.clone()
            if shift is not None and (shift.requires_grad or not is_gate(activation or "relu")):
                shift = self._own_shift()
        rest = get("residual"), self.numbers, activation, self.dtype, self.owns_x
        return fused(x, scale, shift, *rest, copy)

    def run_and_fork(self) -> tuple[Tensor, Fork | None]:
        """What ends a residual block will likely go to the next one's convolution, and its add."""
        x, ends_a_block = self.x, "residual" in self.options and "activation" in self.options
        widens = ends_a_block and self.dtype == torch.float32 and x.dtype == rules.autocast_dtype(x)
        if not (widens and is_worth_a_fork(x) and not operators.is_traced(*self.reads)):
            return self.run(), None
        y = self.run(copy := torch.empty_like(x))
        return y, fork(y, copy)

    def _own_shift(self) -> Tensor:
        shift: Tensor = self.options["shift"]
        return shift if self.owns_shift else shift.clone()

    def bias(self) -> Tensor | None:
        plain = self.numbers == NO_NUMBERS and self.dtype == self.x.dtype
        if not plain or len(self.options) != 1 or "shift" not in self.options:
            return None
        return None if self.is_exposed and torch.is_grad_enabled() else self._own_shift()

    def grant(self, wish: Callable[[Tensor, Any], Wish], weight: Any) -> None:
        if self.dtype == torch.float32 and (dtype := wish(self.x, weight).dtype):
            self.dtype, self.started = dtype, None


def is_factor(x: Tensor, other: Tensor) -> bool:
    """Whether it is smaller, and varies along no more than the samples, and the channels or the
    last axis. With any other, PyTorch's result might not have the layout of x.
    """
    rank, lead = x.dim(), x.dim() - other.dim()
    axes = [lead + i for i, size in enumerate(other.shape) if size != 1]
    if lead < 0 or any(other.shape[each - lead] != x.shape[each] for each in axes):
        return False
    inner = [each for each in axes if each]
    return other.numel() < x.numel() and inner in ([], [1], [rank - 1])


def _promoted(call: Expression, other: Tensor) -> torch.dtype | None:
    """The dtype of PyTorch's result, if the kernels can give that."""
    if other.device != call.x.device or other.dtype not in (call.x.dtype, *DTYPES):
        return None
    return torch.promote_types(call.dtype, other.dtype) if other.dim() else call.dtype


def _by_number(call: Expression, kind: str, number: Any) -> str | None:
    if type(number) not in (int, float) or not _LEAST < abs(number) < _MOST:
        return NO_PLACE
    (factor, offset, gain), by = call.numbers, number * 1.0 if kind == "mul" else 1 / number
    held = call.options
    is_last = "residual" in held or ("shift" in held and not call.owns_x)
    factor, gain = (factor, gain * by) if is_last else (factor * by, gain)
    if not _LEAST < abs(factor * gain) < _MOST:
        return NO_PLACE
    if "shift" in held and not is_last:
        held["shift"], call.owns_shift = widened(held["shift"]) * by, True
    call.numbers, call.fused = (factor, offset, gain), (*call.fused, kind)
    return None


def _multiply(call: Expression, kind: str, options: dict[str, Any]) -> str | None:
    other, held = options["other"], call.options
    if "activation" in held:
        return NO_PLACE
    if kind == "div" or not rules.is_plain(other):
        return _by_number(call, kind, other)
    if not is_factor(call.x, other) or (dtype := _promoted(call, other)) is None:
        return NO_PLACE
    # Multiplied out, a sum would lose what cancels in it. A convolution's has lost that already.
    if "residual" in held or ("shift" in held and not call.owns_x):
        return NO_PLACE
    if call.is_exposed and (call.started or held) and wants_gradient(other):
        return "the gradient of {} would need a tensor that may yet be changed"
    if "shift" in held:
        held["shift"], call.owns_shift = widened(held["shift"]) * other, True
    call.take("scale", "scale", widened(held["scale"]) * other if "scale" in held else other)
    call.dtype = dtype
    return None


def _shift(call: Expression, shift: Tensor, is_own: bool, step: str = "shift") -> None:
    if "shift" in call.options:
        shift, is_own = widened(call.options["shift"]) + shift, True
    call.take(step, "shift", shift)
    call.owns_shift = is_own


def _add(call: Expression, _: str, options: dict[str, Any]) -> str | None:
    """With the option `bias`, what is added is `other` and that."""
    other, held, bias = options["other"], call.options, options.get("bias")
    if "activation" in held or call.numbers[2] != 1 or not rules.is_plain(other):
        return NO_PLACE
    if (dtype := _promoted(call, other)) is None:
        return "the add promotes"
    if bias is None and is_factor(call.x, other):
        # A second shift might cancel the first, after that has rounded x on purpose.
        if "shift" in held and not call.owns_x:
            return NO_PLACE
        _shift(call, other, is_own=False)
    elif refusal := NO_PLACE if "residual" in held else rules.why_no_residual(call.x, other):
        return refusal
    else:
        if bias is not None:
            _shift(call, bias, is_own=True, step="bias")
        call.take("add", "residual", other)
        call.is_exposed |= not options["is_spent"]
    call.dtype = dtype
    return None


_ABSORBERS: dict[str, Absorber] = rules.ACTIVATING | {"mul": _multiply, "div": _multiply}
_ABSORBERS |= {"add": _add, "add with a bias": _add}
