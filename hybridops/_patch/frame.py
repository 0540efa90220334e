"""What a patched method calls. One op at a time waits, and absorbs what follows it.

A new op makes the one before it run. So ops keep their order, as running statistics and collectives
need, and all that runs while one waits is known to change no tensor.
"""

import threading
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from hybridops._activations import CLOSED_SLOPES, NOT_MONOTONIC
from hybridops._patch import calls, rules

_NEXT_OP = "the next op, {}, comes first"
_HOOKED = "{} has hooks, or a forward of its own"
_CONSUMED = "its result goes to {}"
_UNKNOWN = "the call of {} might change its input"


class Note(NamedTuple):
    """What became of a call. `fused` is None if PyTorch ran it. `reason` has a {} for `subject`."""

    module: Module
    op: str
    fused: tuple[str, ...] | None
    reason: str
    subject: object


class _Listener(threading.local):
    notes: list[Note] | None = None


listener = _Listener()


def _class_of(value: object) -> Any:
    """Dynamo refuses `type` and `isinstance` for some values, such as a Function's `apply`."""
    try:
        return value.__class__
    except AttributeError:  # Dynamo's answer for a functools.partial, in torch 2.11
        return object


class Waiting:
    """Stands for the result of an op. Until `shared`, no other code has seen that result."""

    def __init__(self, module: Module, call: calls.Call, x: Tensor) -> None:
        self.module, self.call = module, call
        self.tensor = x  # the input, and later the result
        self.absorbed: dict[str, Any] = {}
        self.shared = False
        self.keeps_residual = True

    def refusal_of_add(self, other: Any) -> str | None:
        x = self.tensor
        if self.absorbed or self.call.op == "depthwise_conv1d":
            return "its kernel has no add in this place"
        if not rules.is_plain(other):
            return "what is added is not a plain tensor"
        if other.dtype != x.dtype or other.device != x.device:
            return "the add promotes"
        if other.shape != x.shape:
            return "the add broadcasts"
        return None if other.is_contiguous() == x.is_contiguous() else "the add mixes layouts"

    def absorb(self, kind: str, options: dict[str, Any]) -> str | None:
        """Takes in an activation or a pool, or tells why not."""
        absorbed = self.absorbed
        if kind == "max_pool2d":
            fits = self.call.op == "batch_norm" and self.tensor.dim() == 4
            if not fits or "residual" in absorbed or "pooling" in absorbed:
                return "its kernel has no pool in this place"
            if (pooling := rules.pooling_of(options)) is None:
                return "{} has a dilation, ceil_mode or return_indices"
            absorbed["pooling"] = pooling
            return None
        if (activation := rules.activation_of(kind, options)) is None:
            return "no kernel has the options of {}"
        if "activation" in absorbed or ("pooling" in absorbed and activation in NOT_MONOTONIC):
            return "its kernel has no activation in this place"
        if not (self.keeps_residual or activation in CLOSED_SLOPES) and torch.is_grad_enabled():
            return "the gradient of {} would need the added tensor, which may yet be changed"
        absorbed["activation"] = activation
        return None

    def steps(self) -> tuple[str, ...]:
        names = {"residual": "add", "pooling": "max_pool2d"}
        return tuple(names.get(name) or value for name, value in self.absorbed.items())


class Frame:
    """Serves one call of a patched method, and the patched modules that it enters."""

    def __init__(self, owner: Module) -> None:
        self._owner = owner
        self._waiting: Waiting | None = None
        self._notes = None if torch.compiler.is_compiling() else listener.notes

    def flush(self, reason: str, subject: object = None) -> None:
        """Runs the op that waits, if any."""
        if (op := self._waiting) is None:
            return
        self._waiting = None
        if self._notes is not None:
            self._notes.append(Note(op.module, op.call.op, op.steps(), reason, subject))
        op.tensor = op.call.function(op.tensor, *op.call.arguments, **op.absorbed)
        op.absorbed = {}

    def value(self, x: Any, reason: str, subject: object = None) -> Any:
        """What the original code would have in the place of x."""
        if _class_of(x) is not Waiting:
            return x
        if x is self._waiting:
            self.flush(reason, subject)
        x.shared = True
        return x.tensor

    def finish(self, result: Any) -> Any:
        self.flush("{} returns", self._owner)
        return self.value(result, "")

    def call(self, callee: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _class_of(callee).__call__ is Module.__call__:
            kind = rules.kind_of_class(_class_of(callee))
            if kind and rules.is_observed(callee):
                self.flush(_HOOKED, callee)
                self._decline(callee, kind, "it has hooks, or a forward of its own")
            elif kind == "derived":
                return self._enter(callee, x, args, kwargs)
            elif kind and not args and not kwargs:
                return self.forward(kind, callee, callee, x)
        elif _class_of(callee) is MethodType:  # such as super().forward
            kind = rules.kind_of_forward(callee.__func__)
            if kind and kind != "derived" and not args and not kwargs:
                return self.forward(kind, callee.__self__, callee, x)
        elif kind := rules.kind_of_function(callee):
            result = self._function(kind, x, args, kwargs)
            if result is not None:
                return result
        return self._run(callee, x, args, kwargs)

    def forward(self, kind: str, module: Any, stock: Any, x: Any) -> Any:
        """Does the work of one of torch's modules, or else has `stock(x)` do it."""
        if kind == "conv1d" and not rules.is_depthwise(module):
            kind = "harmless"
        if kind == "harmless":
            return stock(self.value(x, _CONSUMED, module))
        if kind == "sequential":
            for each in module:
                x = self.call(each, x)
            return x
        if kind == "identity" or (kind == "dropout" and not (module.training and module.p)):
            return x if _class_of(x) is Waiting else stock(x)
        if kind in rules.STEPS:
            options = {name: getattr(module, name) for name in rules.STEPS[kind]}
            if self._absorbs(x, kind, options, module):
                return x
        elif kind != "dropout":
            self.flush(_CONSUMED if self._is_waiting(x) else _NEXT_OP, module)
            x = self.value(x, "")
            call = calls.call_of_module(kind, module, x)
            if not isinstance(call, str):
                return self._start(module, call, x)
            self._decline(module, kind, call, x)
        self.flush(_CONSUMED if self._is_waiting(x) else _UNKNOWN, module)
        return stock(self.value(x, ""))

    def method(self, x: Any, name: str, /, *args: Any) -> Any:
        if _class_of(x) is Waiting:
            result = self._function(name.removesuffix("_"), x, args, {})
            if result is not None:
                return result
        self.flush(_UNKNOWN, name)
        return getattr(self.value(x, ""), name)(*args)

    def add(self, left: Any, right: Any, left_is_spent: bool, right_is_spent: bool) -> Any:
        if self._adds(left, right, right_is_spent):
            return left
        if self._adds(right, left, left_is_spent):
            return right
        return self.value(left, "") + self.value(right, "")

    def add_in_place(self, left: Any, right: Any, right_is_spent: bool) -> Any:
        if self._adds(left, right, right_is_spent):
            return left
        if _class_of(left) is Waiting and not left.shared and self._adds(right, left, True):
            return right
        self.flush("an add in place changes a tensor that others may see")
        total = self.value(left, "")
        total += self.value(right, "")
        return total

    def _is_waiting(self, x: Any) -> bool:
        return _class_of(x) is Waiting and x is self._waiting

    def _adds(self, x: Any, other: Any, is_spent: bool) -> bool:
        if not self._is_waiting(x):
            return False
        residual = self.value(other, "it is added to itself")
        if refusal := x.refusal_of_add(residual):
            self.flush(refusal)
        if not self._is_waiting(x):
            return False
        x.absorbed["residual"], x.keeps_residual = residual, is_spent
        return True

    def _absorbs(self, x: Any, kind: str, options: dict[str, Any], subject: object) -> bool:
        if self._is_waiting(x) and (refusal := x.absorb(kind, options)):
            self.flush(refusal, subject)
        return self._is_waiting(x)

    def _function(self, kind: str, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The Waiting that has taken the call, or None."""
        if kind == "add":
            return x if len(args) == 1 and not kwargs and self._adds(x, args[0], False) else None
        if kind in rules.STEPS:
            options = rules.bind((*rules.STEPS[kind], "inplace"), args, kwargs)
            return x if options is not None and self._absorbs(x, kind, options, kind) else None
        self.flush(_CONSUMED if self._is_waiting(x) else _NEXT_OP, kind)
        x = self.value(x, "")
        call = calls.call_of_function(kind, x, args, kwargs)
        if not isinstance(call, str):
            return self._start(self._owner, call, x)
        self._decline(self._owner, kind, call, x)
        return None

    def _start(self, module: Module, call: calls.Call, x: Tensor) -> Waiting:
        # For a transposed sequence PyTorch's result is contiguous, and a `view` may rely on that.
        self._waiting = Waiting(module, call, x.contiguous() if x.dim() <= 3 else x)
        return self._waiting

    def _decline(self, module: Module, kind: str, reason: str, x: object = None) -> None:
        if self._notes is not None:
            self._notes.append(Note(module, kind, None, reason, x))

    def _enter(self, module: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The module's last op may go on waiting after it has returned."""
        x, owner, self._owner = self.value(x, _CONSUMED, module), self._owner, module
        try:
            result = module._hybridops_forward(x, *args, _hybridops_frame=self, **kwargs)
        finally:
            self._owner = owner
        if not self._is_waiting(result):
            self.flush("{} returns", module)
        return result

    def _run(self, callee: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.flush(_CONSUMED if self._is_waiting(x) else _UNKNOWN, callee)
        return callee(self.value(x, ""), *args, **kwargs)
