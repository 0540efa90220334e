"""What a patched method calls. One op at a time waits, and absorbs what follows it.

A new op makes the one before it run, so ops keep their order, as running statistics and collectives
need. So does any code that purity.py does not vouch for.
"""

import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from hybridops._patch import calls, purity, rules, views
from hybridops._patch.purity import class_of
from hybridops._patch.waiting import Waiting
from hybridops._runtime.torch_private import is_observed

_NEXT_OP = "the next op, {}, comes first"
_HOOKED = "{} has hooks, or a forward of its own"
_CONSUMED = "its result goes to {}"
_UNKNOWN = "the call of {} might change its input"
_IMPURE = "{} might change its input, or read its statistics"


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
# Each is told of a module that has hooks, before that is called.
ON_HOOKED: list[Callable[[Module], None]] = []


class Frame:
    """Serves one call of a patched method, and the patched modules that it enters.

    A `line` is a place in the user's source, such as "resnet.py:96".
    """

    def __init__(self, owner: Module, line: str) -> None:
        self.waiting: Waiting | None = None
        self._owner, self._line = owner, line
        self._copies: list[views.Copy] = []
        self._notes = None if torch.compiler.is_compiling() else listener.notes

    def flush(self, reason: str, subject: object = None) -> None:
        """Runs the op that waits, if any."""
        if self._copies:
            self._reconcile()
        if (op := self.waiting) is None:
            return
        self.waiting = None
        if self._notes is not None:
            self._notes.append(Note(op.module, op.call.op, op.steps(), reason, subject))
        op.run()

    def value(self, x: Any, reason: str, subject: object = None) -> Any:
        """What the original code would have in the place of x."""
        if class_of(x) is not Waiting:
            return x
        if x is self.waiting:
            self.flush(reason, subject)
        x.shared = True
        return x.tensor

    def finish(self, result: Any) -> Any:
        self.flush("{} returns", self._owner)
        return self.value(result, "")

    # Each of the next six comes before a use of x, and first runs the op unless that use is pure.

    def reading(self, x: Any, name: str, line: str) -> Any:
        if self.waiting is not None and not purity.is_plain_attribute(x, name):
            self.flush(_IMPURE, line)
        return x

    def looking_up(self, line: str, x: Any, name: str, *default: Any) -> tuple[Any, ...]:
        """The arguments of `getattr` or `hasattr`."""
        if class_of(name) is not str:
            self.flush(_IMPURE, line)
        return self.reading(x, name, line), name, *default

    def operand(self, x: Any, line: object) -> Any:
        if self._copies:
            self._reconcile()
        if self.waiting is not None and not self.waiting.permits(x):
            self.flush(_IMPURE, line)
        return x

    def container(self, x: Any, line: str) -> Any:
        """For a test, a length, an index or an unpacking, which do not look into the items."""
        if self.waiting is not None and purity.is_transparent(class_of(x)):
            return x
        return self.operand(x, line)

    def iterating(self, x: Any, doubts: list[str], line: str) -> Any:
        """Leaves a doubt, if a loop over x may run the user's code at each turn."""
        if not purity.is_transparent(class_of(x)):
            doubts.append(line)
        self.turning(doubts)
        return x

    def turning(self, doubts: list[str]) -> None:
        if doubts:
            self.flush(_IMPURE, doubts[0])

    def view(self, x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_views() or torch.compiler.is_compiling():
            return getattr(x, name)(*args, **kwargs)
        try:
            return getattr(x, name)(*args, **kwargs)
        except RuntimeError:
            if not views.may_be_our_layout(x):
                raise
        self._copies.append(copy := views.Copy(x))
        return getattr(copy.tensor, name)(*args, **kwargs)

    def call(self, line: str, callee: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._line = line
        if (cls := class_of(callee)).__call__ is Module.__call__:
            kind = rules.kind_of_class(cls)
            if kind and is_observed(callee):
                self.flush(_HOOKED, callee)
                self._pass_to_hooked(callee, kind)
            elif kind == "derived":
                return self._enter(callee, x, args, kwargs)
            elif kind and not args and not kwargs:
                return self.forward(kind, callee, callee, x)
        elif cls is MethodType:  # such as super().forward
            if not args and not kwargs and (kind := rules.kind_of_method(callee)):
                return self.forward(kind, callee.__self__, callee, x)
        elif kind := rules.kind_of_function(callee):
            result = self._function(kind, x, args, kwargs)
            if result is not None:
                return result
        self.flush(_CONSUMED if self._is_waiting(x) else _UNKNOWN, callee)
        return callee(self.value(x, ""), *args, **kwargs)

    def forward(self, kind: str, module: Any, stock: Any, x: Any) -> Any:
        """Does the work of one of torch's modules, or else has `stock(x)` do it."""
        if kind == "conv1d" and not rules.is_depthwise(module):
            kind = "harmless"
        if kind == "harmless":
            x = self.value(x, _CONSUMED, module)
            if self.waiting is not None or self._copies:
                self.operand((x, rules.weights_of(module)), module)
            # It has no hooks, so only a tracer has a use for the way through `__call__`.
            is_direct = not torch.compiler.is_compiling() and stock is module and type(x) is Tensor
            return module.forward(x) if is_direct else stock(x)
        if kind == "sequential":
            line = self._line
            for each in module:
                x = self.call(line, each, x)
            return x
        if kind == "identity" or (kind == "dropout" and not (module.training and module.p)):
            return x if class_of(x) is Waiting else stock(self.operand(x, module))
        if kind in rules.STEPS:
            options = {name: getattr(module, name) for name in rules.STEPS[kind]}
            if self._absorbs(x, kind, options, module):
                return x
        elif kind not in ("dropout", ""):
            x = self._before_an_op(x, module)
            call = calls.call_of_module(kind, module, x, self._keeps_layout())
            if isinstance(call, calls.Call):
                return self._start(module, call)
            self._decline(module, kind, call.reason, x)
            return stock(x) if call.run is None else call.run()
        self.flush(_CONSUMED if self._is_waiting(x) else _UNKNOWN, module)
        return stock(self.value(x, ""))

    def method(self, x: Any, name: str, /, *args: Any) -> Any:
        if class_of(x) is Waiting:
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
        left, right = self.operand((self.value(left, ""), self.value(right, "")), "an add")
        return left + right

    def add_in_place(self, left: Any, right: Any, right_is_spent: bool) -> Any:
        if self._adds(left, right, right_is_spent):
            return left
        if class_of(left) is Waiting and not left.shared and self._adds(right, left, True):
            return right
        self.flush("an add in place changes a tensor that others may see")
        total = self.value(left, "")
        total += self.value(right, "")
        return total

    def _pass_to_hooked(self, module: Module, kind: str) -> None:
        self._decline(module, kind, "it has hooks, or a forward of its own")
        if not torch.compiler.is_compiling():
            for tell in ON_HOOKED:
                tell(module)

    def _reconcile(self) -> None:
        self._copies = [each for each in self._copies if each.reconcile()]

    def _has_views(self) -> bool:
        return hasattr(class_of(self._owner), views.MARK)

    def _keeps_layout(self) -> bool:
        """Compiled code cannot find out that a view fails, and then take a copy."""
        return not (torch.compiler.is_compiling() and self._has_views())

    def _is_waiting(self, x: Any) -> bool:
        return self.waiting is not None and class_of(x) is Waiting and x is self.waiting

    def _adds(self, x: Any, other: Any, is_spent: bool) -> bool:
        if not self._is_waiting(x):
            return False
        residual = self.value(other, "it is added to itself")
        if self.waiting is not None and (refusal := x.add(residual, is_spent)):
            self.flush(refusal)
        return self.waiting is not None

    def _absorbs(self, x: Any, kind: str, options: dict[str, Any], subject: object) -> bool:
        if not self._is_waiting(x):
            return False
        if refusal := x.absorb(kind, options):
            self.flush(refusal, subject)
        return not refusal

    def _function(self, kind: str, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The Waiting that has taken the call, or None."""
        if kind == "add":
            return x if len(args) == 1 and not kwargs and self._adds(x, args[0], False) else None
        if kind in rules.STEPS:
            options = rules.bind((*rules.STEPS[kind], "inplace"), args, kwargs)
            return x if options is not None and self._absorbs(x, kind, options, kind) else None
        x = self._before_an_op(x, kind)
        call = calls.call_of_function(kind, x, args, kwargs, self._keeps_layout())
        if isinstance(call, calls.Call):
            return self._start(self._owner, call)
        self._decline(self._owner, kind, call.reason, x)
        return None

    def _before_an_op(self, x: Any, subject: object) -> Any:
        if self.waiting is not None or self._copies:
            self.flush(_CONSUMED if self._is_waiting(x) else _NEXT_OP, subject)
        return self.value(x, "")

    def _start(self, module: Module, call: calls.Call) -> Waiting:
        self.waiting = Waiting(module, call, self._line)
        return self.waiting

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
