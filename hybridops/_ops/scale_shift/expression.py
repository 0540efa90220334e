"""A `scale_shift` that `patch` builds up, from one operator of the model's code at a time."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import is_gate, is_monotonic
from hybridops._base.rules import Absorber, Call, Fork, Wish
from hybridops._base.tensors import widened
from hybridops._dispatch import operators
from hybridops._dispatch.dispatcher import DTYPES
from hybridops._dispatch.operators import wants_gradient
from hybridops._ops.common import rules
from hybridops._ops.common.rules import NO_PLACE
from hybridops._ops.pool.functions import signed_max_pool2d
from hybridops._ops.pool.rules import UNUSUAL_POOL, pooling_of
from hybridops._ops.scale_shift.fork import fork, is_worth_a_fork
from hybridops._ops.scale_shift.function import fused, fused_with_copy
from hybridops._ops.scale_shift.op import NO_NUMBERS, Tensors
from hybridops._ops.scale_shift.squeezing import Squeezed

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
        super().__init__("scale_shift", fused, x, (), ABSORBERS)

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
        x, scale, shift, residual, weight = self._tensors()
        is_plain = copy is None and self.numbers == NO_NUMBERS and self.dtype == x.dtype
        squeezed = self.fork if is_plain and isinstance(self.fork, Squeezed) else None
        if squeezed is not None and (y := squeezed.excite(self.options)) is not None:
            return y
        options = self.numbers, self.options.get("activation"), self.dtype, self.owns_x
        return fused(x, scale, shift, residual, *options, copy, weight)

    def run_and_fork(self, is_unseen: bool = False) -> tuple[Tensor, Fork | None]:
        if not self._forks():
            return self.run(), None
        if is_unseen:
            options = self.numbers, self.options.get("activation"), self.dtype
            y, copy = fused_with_copy(self._tensors(), *options)
            return y, Fork(y, copy, y)
        y = self.run(copy := torch.empty_like(self.x))
        return y, fork(y, copy)

    def gains_if_unseen(self) -> bool:
        return self._forks() and wants_gradient(*self.reads)

    def _forks(self) -> bool:
        """What ends a residual block will likely go to the next one's convolution, and its add."""
        x, held = self.x, self.options
        ends_a_block = "residual" in held and ("activation" in held or x.dim() == 4)
        widens = ends_a_block and self.dtype == torch.float32 and x.dtype == rules.autocast_dtype(x)
        return widens and is_worth_a_fork(x) and not operators.is_traced(*self.reads)

    def _tensors(self) -> Tensors:
        x, get = self.x, self.options.get
        scale, shift, activation = get("scale"), get("shift"), get("activation")
        residual, weight = get("residual"), get("residual_scale")
        # Backward keeps these, where PyTorch would leave the model free to change them.
        if wants_gradient(x, scale, shift, residual):
            if scale is not None and not x.requires_grad:
                scale = scale.clone()
            if shift is not None and (shift.requires_grad or not is_gate(activation or "relu")):
                shift = self._own_shift()
            if weight is not None and not wants_gradient(residual):
                weight = weight.clone()
        return x, scale, shift, residual, weight

    def _own_shift(self) -> Tensor:
        shift: Tensor = self.options["shift"]
        return shift if self.owns_shift else shift.clone()

    def bias(self) -> Tensor | None:
        plain = self.numbers == NO_NUMBERS and self.dtype == self.x.dtype
        if not plain or len(self.options) != 1 or "shift" not in self.options:
            return None
        return None if self.is_exposed and torch.is_grad_enabled() else self._own_shift()

    def is_a_source(self, is_shared: bool) -> bool:
        """A sum, of which a norm writes the result anyway; or a bias."""
        residual = self.options.get("residual")
        if self.numbers[1:] != NO_NUMBERS[1:] or not self.options.keys() <= {"shift", "residual"}:
            return False
        if residual is None:
            is_a_bias = self.numbers == NO_NUMBERS and self.dtype == self.x.dtype
            return is_a_bias and not (self.is_exposed and torch.is_grad_enabled())
        return bool(self.dtype == torch.promote_types(self.x.dtype, residual.dtype))

    def terms(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Of a source: x, its shift and its residual."""
        shift = self._own_shift() if "shift" in self.options else None
        return self.x, shift, self.options.get("residual")

    def as_operand(self) -> dict[str, Any] | None:
        scale, shift = self.options.get("scale"), self.options.get("shift")
        is_affine = self.numbers == NO_NUMBERS and self.options.keys() <= {"scale", "shift"}
        if not is_affine or wants_gradient(scale):
            return None
        found = {"other": self.x, "is_spent": not self.is_exposed, "dtype": self.dtype}
        return found | {"scale": scale, "shift": shift, "owns_shift": self.owns_shift}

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
        return rules.EXPOSED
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
    other, held = options["other"], call.options
    if "activation" in held or call.numbers[2] != 1 or not rules.is_plain(other):
        return NO_PLACE
    if (dtype := _promoted(call, other)) is None:
        return "the add promotes"
    if is_factor(call.x, other):
        # A second shift might cancel the first, after that has rounded x on purpose.
        if "shift" in held and not call.owns_x:
            return NO_PLACE
        _shift(call, other, is_own=False)
    elif refusal := NO_PLACE if "residual" in held else rules.why_no_residual(call.x, other):
        return refusal
    else:
        call.take("add", "residual", other)
        call.is_exposed |= not options["is_spent"]
    call.dtype = dtype
    return None


def _add_op(call: Expression, kind: str, options: dict[str, Any]) -> str | None:
    """What is added is `other * scale + shift`, as on a shortcut with a layer of its own."""
    scale, shift, own = options["scale"], options["shift"], call.options.get("scale")
    if options["other"].shape != call.x.shape:
        return NO_PLACE
    if scale is not None and (own is None or (own.shape, own.dtype) != (scale.shape, scale.dtype)):
        return NO_PLACE
    before = call.fused
    if refusal := _add(call, kind, options):
        return refusal
    call.fused = before
    if scale is not None:
        call.take("scale", "residual_scale", scale)
    if shift is not None:
        _shift(call, shift, options["owns_shift"], step="bias" if scale is None else "shift")
    call.fused += ("add",)
    call.dtype = torch.promote_types(call.dtype, options["dtype"])
    return None


def _pool(call: Expression, kind: str, options: dict[str, Any]) -> str | None:
    """The largest x gives the largest result, so x is pooled at once, and the rest still waits."""
    x, held, scale = call.x, call.options, call.options.get("scale")
    if x.dim() != 4 or x.numel() < _WORTH_A_KERNEL or call.numbers != NO_NUMBERS:
        return NO_PLACE
    factors = [held[name] for name in ("scale", "shift") if name in held]
    if "residual" in held or not all(rules.is_per_channel(each, x) for each in factors):
        return NO_PLACE
    if not is_monotonic(held.get("activation")) or wants_gradient(scale):
        return NO_PLACE
    if call.is_exposed and wants_gradient(x):
        return rules.EXPOSED
    if (pooling := pooling_of(options)) is None:
        return UNUSUAL_POOL
    call.x = signed_max_pool2d(x, scale, pooling)
    if scale is not None:
        held["scale"] = scale.abs()
    call.fused, call.is_exposed = (*call.fused, kind), False
    return None


ABSORBERS: dict[str, Absorber] = rules.ACTIVATING | {"mul": _multiply, "div": _multiply}
ABSORBERS |= {"add": _add, "add of scale_shift": _add_op, "max_pool2d": _pool}
