"""What a patched method calls. A rule starts an op, which then waits, and absorbs what follows it.

Several ops may wait at once. One that `is_ordered` makes all others run before it starts, so such
ops keep their order, as running statistics and collectives need. A value `is_spent` if the method
makes no further use of it.
"""

import functools
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hybridops._base.rules import Call, Rule, Site, Start
from hybridops._patch import purity, rules
from hybridops._patch.guards import Guards, Note
from hybridops._patch.pending import Pending
from hybridops._patch.purity import class_of
from hybridops._runtime.torch_private import PLAIN_TENSORS, is_observed

_NEXT_OP = "the next op, {}, comes first"
_HOOKED = "{} has hooks, or a forward of its own"
_CONSUMED = "its result goes to {}"
_UNKNOWN = "the call of {} might change its input"
_RETURNS = "{} returns"

_OPERATORS = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
_OPERATORS |= {"add_": operator.iadd, "mul_": operator.imul, "div_": operator.itruediv}

# Each is told of a module that has hooks, before that is called.
ON_HOOKED: list[Callable[[Module], None]] = []


def _waits(x: Any) -> bool:
    return class_of(x) is Pending and x.waits


def _is_tensor(x: Any) -> bool:
    return class_of(x) is Pending or purity.is_among(class_of(x), PLAIN_TENSORS)


class Frame(Guards):
    """Serves one call of a patched method, and the patched code that it enters."""

    def __init__(self, owner: Module, line: str) -> None:
        super().__init__(owner, line)
        # What the callers of the running method will use again.
        self._kept: tuple[Any, ...] = ()

    def call(
        self, line: str, is_spent: bool, callee: Any, x: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._line = line
        if (cls := class_of(callee)).__call__ is Module.__call__:
            kind = rules.kind_of_class(cls)
            if kind and is_observed(callee):
                self._pass_to_hooked(callee, kind)
            elif kind == "derived":
                body = callee._hybridops_forward
                return self._enter(callee, body, x, is_spent, args, kwargs)
            elif kind and not args and not kwargs:
                return self.forward(kind, callee, callee, x, is_spent)
        elif cls is MethodType:
            if body := rules.body_of(callee):
                return self._enter(callee.__self__, body, x, is_spent, args, kwargs)
            if not args and not kwargs and (kind := rules.kind_of_method(callee)):
                return self.forward(kind, callee.__self__, callee, x, is_spent)
        elif kind := rules.kind_of_function(callee):
            found = self._function(kind, x, is_spent, args, kwargs)
            return callee(self.value(x, ""), *args, **kwargs) if found is None else found
        elif cls is functools.partial and not (torch.compiler.is_compiling() or callee.args):
            return self.call(line, is_spent, callee.func, x, *args, **callee.keywords | kwargs)
        elif body := rules.body_of(callee):
            return self._enter(self._owner, body, x, is_spent, args, kwargs)
        x = self._for_unknown_code(x, callee)
        return callee(x, *args, **kwargs)

    def forward(self, kind: str, module: Any, stock: Any, x: Any, is_spent: bool = False) -> Any:
        """Does the work of one of torch's modules, or else has `stock(x)` do it."""
        if kind == "sequential":
            line = self._line
            for each in module:
                y = self.call(line, is_spent, each, x)
                x, is_spent = y, is_spent or torch.compiler.is_compiling() or y is not x
            return x
        if kind == "identity" or (kind == "dropout" and not (module.training and module.p)):
            return x if class_of(x) is Pending else stock(self.operand(x, module))
        if kind in ("dropout", ""):
            return stock(self._for_unknown_code(x, module))
        rule = rules.rule_of(kind, module)
        if _waits(x) and kind in x.call.absorbers:
            options = {name: getattr(module, name) for name in rule.parameters or ()}
            if self._absorbs(x, kind, options, module):
                return x
        x = self._narrowed(rule, x, module)
        tensors = self._tensors_of(module, rule) if self.waiting or self._copies else ()
        if (found := self._begin(rule, rule.of_module, module, x, is_spent, tensors)) is not None:
            return found
        x = self.value(x, "")
        if self.waiting and module.__dict__.get("inplace"):
            self.changing(x, module)
        # It has no hooks, so only a tracer has a use for the way through `__call__`.
        is_direct = not torch.compiler.is_compiling() and stock is module and type(x) is Tensor
        return module.forward(x) if is_direct else stock(x)

    def method(self, line: str, is_spent: bool, x: Any, name: str, /, *args: Any) -> Any:
        self._line = line
        if not _is_tensor(x):
            self.flush(_UNKNOWN, name)
        elif (found := self._function(name, x, is_spent, args, {})) is not None:
            return found
        return getattr(self.value(x, ""), name)(*args)

    def arithmetic(self, line: str, kind: str, left: Any, right: Any, spent: Any) -> Any:
        """One of _OPERATORS. `spent` tells of each operand whether it is."""
        self._line = line
        if (found := self._combine(kind, left, right, spent)) is not None:
            return found
        return _OPERATORS[kind](self.value(left, ""), self.value(right, ""))

    def gates_itself(self, x: Any, kind: str, sigmoid: Any) -> bool:
        """Whether an op has absorbed the activation that is written as `x * sigmoid(x)`."""
        is_stock = sigmoid is None or rules.kind_of_function(sigmoid) == "sigmoid"
        return is_stock and _waits(x) and self._absorbs(x, kind, {}, kind)

    def _for_unknown_code(self, x: Any, callee: object) -> Any:
        if self.waiting or self._copies:
            self.flush(_UNKNOWN, callee, spared=x if _waits(x) else None)
        return self.value(x, _CONSUMED, callee)

    def _pass_to_hooked(self, module: Module, kind: str) -> None:
        self.flush(_HOOKED, module)
        if not torch.compiler.is_compiling() and kind in rules.RULES:
            self._decline(
                module, rules.rule_of(kind, module), "it has hooks, or a forward of its own"
            )
            for tell in ON_HOOKED:
                tell(module)

    def _tensors_of(self, module: Any, rule: Rule) -> tuple[Any, ...]:
        """What a layer reads besides its input. If to read that may run code, nothing waits."""
        if class_of(module) not in rule.modules and not purity.has_plain_state(module):
            self.flush(_UNKNOWN, module)
            return ()
        return rules.weights_of(module) if rule.wish or rule.op else ()

    def _absorbs(self, x: Pending, kind: str, options: dict[str, Any], subject: object) -> bool:
        if refusal := x.absorb(kind, options):
            self._run(x, refusal, subject)
        return not refusal

    def _function(self, name: str, x: Any, is_spent: bool, args: Any, kwargs: Any) -> Any:
        """What stands for the result; or None, once PyTorch's function may be called."""
        kind = name.removesuffix("_")
        rule = rules.RULES[kind][-1]
        options = rules.bind(rule, args, kwargs)
        if options is None:
            self._for_unknown_code(x, kind)
            return None
        if kind in _OPERATORS:
            return self._combine(name, x, options.get("other"), (is_spent, False))
        given = (options.get("weight"), *options.values())
        if (self.waiting or self._copies) and options:
            self.operand(given, kind)
        if _waits(x) and kind in x.call.absorbers and self._absorbs(x, kind, options, kind):
            return x
        found = self._begin(rule, rule.of_call, options, x, is_spent, given)
        if found is None and (name != kind or options.get("inplace")):
            self.changing(self.value(x, ""), kind)
        return found

    def _begin(
        self, rule: Rule, start: Start | None, given: Any, x: Any, is_spent: bool, tensors: Any
    ) -> Any:
        """The same for a call that nothing has absorbed. `tensors` start with its weight."""
        is_function = type(given) is dict
        module, subject = (self._owner, rule.kind) if is_function else (given, given)
        is_compiling, bias = torch.compiler.is_compiling(), None
        if _waits(x):
            if rule.wish is not None:
                x.call.grant(rule.wish, tensors[0])
            if rule.takes_bias is not None and (bias := x.call.bias()) is not None:
                bias = bias if rule.takes_bias(bias, x.call.x) else None
        tensor = self.value(x, _CONSUMED, subject) if bias is None else x.call.x
        if self.waiting or self._copies:
            if rule.is_ordered:
                self.flush(_NEXT_OP, subject, spared=None if bias is None else x)
            else:
                self.operand((tensor, tensors), subject)
        if start is None or (is_compiling and not rule.is_traced):
            return None
        if not purity.is_plain(tensor):
            self._decline(module, rule, "its input is not a plain tensor")
            return None
        # Compiled code cannot find out that a view fails, and then take a copy.
        site = Site(not (is_compiling and self._has_views()), self._is_spent(tensor, is_spent))
        outcome = start(tensor, given, site)
        if isinstance(outcome, Call):
            if bias is not None:
                self._release(x)
                outcome.take_bias(bias)
            return self._hold(module, outcome)
        tensor = self.value(x, _CONSUMED, subject)
        if outcome is None:
            return None
        self._decline(module, rule, outcome.reason, tensor)
        return None if outcome.run is None else outcome.run(tensor)

    def _narrowed(self, rule: Rule, x: Any, module: Module) -> Any:
        """What a layer may read in the place of x, which autocast would cast for it."""
        if rule.fork is None or torch.compiler.is_compiling() or _waits(x):
            return x
        x = self.value(x, "")
        if (
            type(x) is not Tensor
            or x.dtype is not torch.float32
            or not rules.has_plain_weight(module)
        ):
            return x
        held = self._fork_of(x)
        if held is None and (fork := rule.fork(self.operand(x, module))) is not None:
            held = self._hold_fork(fork)
        return x if held is None else held.call.narrow

    def _is_spent(self, x: Any, is_spent: bool) -> bool:
        return is_spent and not (self._kept and any(x is each for each in self._kept))

    def _combine(self, name: str, left: Any, right: Any, spent: Any) -> Any:
        """The same as `_function`, for an operator. To a fresh result, one in place is as good."""
        kind, found = name.removesuffix("_"), None
        if self._copies:
            self._reconcile()
        if (_is_tensor(left) or _is_tensor(right)) and (
            name == kind or self._is_fresh(left, right)
        ):
            sides = [(left, right, spent[0], spent[1])]
            sides += [(right, left, spent[1], spent[0])] if kind != "div" else []
            found = self._absorb_operand(kind, sides) or self._start_from(kind, sides)
        if found is None:
            reason = f"its result goes to the {kind} at {{}}"
            values = self.value(left, reason, self._line), self.value(right, reason, self._line)
            self.operand(values, self._line)
            if name != kind:
                self.changing(values[0], self._line)
        return found

    def _is_fresh(self, x: Any, other: Any) -> bool:
        """Whether no code has seen x, and `other` would change neither its shape nor its dtype."""
        if class_of(x) is not Pending or x.shared:
            return False
        if not (x.waits or torch.is_grad_enabled()) and x.tensor.requires_grad:
            return False  # it would keep its graph
        x, other = self._likeness(x), self._likeness(other)
        if not purity.is_plain(other):
            return True
        fits = other.dim() <= x.dim() and other.numel() <= x.numel()
        return bool(fits and torch.promote_types(x.dtype, other.dtype) == x.dtype)

    def _likeness(self, x: Any) -> Any:
        return self.peeking(x, self._line) if class_of(x) is Pending else x

    def _absorb_operand(self, kind: str, sides: list[Any]) -> Pending | None:
        able = [each for each in sides if _waits(each[0]) and each[0].call.is_open_to(kind)]
        if not able:
            return None
        x, other, _, is_spent = able[0 if able[0][0].call.is_ordered else -1]
        joint = f"{kind} with a bias"
        if _waits(other) and joint in x.call.absorbers and (bias := other.call.bias()) is not None:
            options = {"other": other.call.x, "is_spent": not other.call.is_exposed, "bias": bias}
            if not x.absorb(joint, options):
                self._release(other)
                return x  # type: ignore[no-any-return]
        other = self.operand(self.value(other, _NEXT_OP, x.module), self._line)
        options = {"other": other, "is_spent": self._is_spent(other, is_spent)}
        if not torch.compiler.is_compiling() and (held := self._fork_of(other)) is not None:
            options["other"] = held.call.wide
            self._release(held)
        return (
            x
            if x.waits and self._absorbs(x, kind, options, f"the {kind} at {self._line}")
            else None
        )

    def _start_from(self, kind: str, sides: list[Any]) -> Pending | None:
        if torch.compiler.is_compiling():
            return None
        start, reason = rules.RULES[kind][-1].of_call, f"its result goes to the {kind} at {{}}"
        for x, other, x_is_spent, is_spent in sides:
            x, other = self.value(x, reason, self._line), self.value(other, reason, self._line)
            if start is not None and purity.is_plain(x):
                self.operand((x, other), self._line)
                options = {"other": other, "is_spent": self._is_spent(other, is_spent)}
                call = start(x, options, Site(True, self._is_spent(x, x_is_spent)))
                if isinstance(call, Call):
                    return self._hold(self._owner, call)
        return None

    def _decline(self, module: Module, rule: Rule, reason: str, x: object = None) -> None:
        if self._notes is not None and rule.op:
            self._notes.append(Note(module, rule.op, None, reason, x))

    def _enter(self, owner: Any, body: Any, x: Any, is_spent: bool, args: Any, kwargs: Any) -> Any:
        """x may still wait in there, and so may the result after it has been returned."""
        earlier, outer, kept, self._owner = self.waiting, self._owner, self._kept, owner
        if not (is_spent or torch.compiler.is_compiling()):
            self._kept = (*kept, x)
        try:
            result = body(x, *args, _hybridops_frame=self, **kwargs)
        finally:
            self._owner, self._kept = outer, kept
        if self._copies:
            self._reconcile()
        for each in self.waiting:
            is_callers = any([each is one for one in earlier]) and not (_waits(x) and each is x)  # noqa: C419
            if not (is_callers or (_waits(result) and each is result)):
                self._run(each, _RETURNS, owner)
        return result
