"""What a patched method calls in the place of a module, a function or a tensor's method."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hybridops._base.rules import Call, Fork, Forked, Rule, Site, Start, Unseen
from hybridops._patch import purity, rules
from hybridops._patch.frame.arithmetic import OPERATORS, TAKEN, Arithmetic, is_tensor
from hybridops._patch.frame.guards import Note
from hybridops._patch.frame.pending import Pending, waits
from hybridops._patch.purity import class_of
from hybridops._patch.short import limit
from hybridops._runtime.torch_private import is_observed, submodules

_HOOKED = "{} has hooks, or a forward of its own"
_CONSUMED = "its result goes to {}"
_UNKNOWN = "the call of {} might change its input"

# Each is told of a module that has hooks, before that is called.
ON_HOOKED: list[Callable[[Module], None]] = []


def _needs_no_frame(module: Module, x: Any) -> bool:
    """A layer without others inside can still join the op that waits."""
    if torch.compiler.is_compiling():
        return hasattr(type(module), rules.UNTRACED_MARK) and len(submodules(module)) > 0
    if torch.is_grad_enabled() or not submodules(module):
        return False
    if type(x) is Pending:
        x = x.call.x if x.waits else x.tensor
    return limit.is_short(module, (x,))


class Frame(Arithmetic):
    def call(
        self, line: str, is_spent: bool, callee: Any, x: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._line = line
        if (cls := class_of(callee)).__call__ is Module.__call__:
            kind = rules.kind_of_class(cls)
            if kind and is_observed(callee):
                self._pass_to_hooked(callee, kind)
            elif kind == "derived" and not _needs_no_frame(callee, x):
                return self._enter(callee, self._forward_of(callee), x, is_spent, args, kwargs)
            elif kind not in ("", "derived") and not args and not kwargs:
                return self.forward(kind, callee, callee, x, is_spent)
        elif cls is MethodType:
            if body := rules.body_of(callee):
                return self._enter(callee.__self__, body, x, is_spent, args, kwargs)
            if not args and not kwargs and (kind := rules.kind_of_method(callee)):
                return self.forward(kind, callee.__self__, callee, x, is_spent)
        elif kind := rules.kind_of_function(callee):
            found = self._function(kind, x, is_spent, args, kwargs)
            return callee(self.value(x, ""), *args, **kwargs) if found is None else found
        elif cls is functools.partial and not (self._is_traced or callee.args):
            return self.call(line, is_spent, callee.func, x, *args, **callee.keywords | kwargs)
        elif body := rules.body_of(callee):
            return self._enter(self._owner, body, x, is_spent, args, kwargs)
        x = self._for_unknown_code(x, callee)
        return self.hearing(callee)(x, *args, **kwargs)

    def forward(self, kind: str, module: Any, stock: Any, x: Any, is_spent: bool = False) -> Any:
        """Does the work of one of torch's modules, or else has `stock(x)` do it."""
        if kind == "sequential":
            return self.in_turn(module, x, is_spent)
        if kind == "identity" or (kind == "dropout" and not (module.training and module.p)):
            return x if class_of(x) is Pending else stock(self.operand(x, module))
        if kind == "dropout":
            self.make_way(_UNKNOWN, module, spared=x)
            return stock(self.operand(self.value(x, _CONSUMED, module), module))
        if not kind:
            x = self._for_unknown_code(x, module)
            return self.hearing(stock)(x)
        rule, is_suited = rules.rule_of(kind, module)
        if rule.is_for_branches and class_of(x) is Pending and (x.waits or not x.shared):
            is_suited = False
        if rule.fork is not None and waits(x) and type(x.call) is Unseen:
            self._run_and_fork(x, _CONSUMED, module, is_unseen=True)
        if waits(x) and kind in x.call.absorbers:
            options = {name: getattr(module, name) for name in rule.parameters or ()}
            if self._absorbs(x, kind, options, module):
                return x
        elif rule.fork is not None and not waits(x):
            x = self._narrowed(rule.fork, self.value(x, ""), module)
            if rule.is_for_branches and any(isinstance(e.call, Fork) for e in self.waiting):
                is_suited = False
        tensors = self._tensors_of(module, rule) if self.waiting or self._copies else ()
        if not (is_suited and rule.of_module):
            x = self._input(rule, x, module, tensors)
        elif (found := self._begin(rule, rule.of_module, module, x, is_spent, tensors)) is None:
            x = self.value(x, "")
        else:
            return found
        if self.waiting and module.__dict__.get("inplace"):
            self.changing(x, module)
        # It has no hooks, so only a tracer has a use for the way through `__call__`.
        is_direct = not self._is_traced and stock is module and type(x) is Tensor
        return module.forward(x) if is_direct else stock(x)

    def in_turn(self, layers: Any, x: Any, is_spent: bool) -> Any:
        line = self._line
        for each in layers:
            y = self.call(line, is_spent, each, x)
            x, is_spent = y, is_spent or self._is_traced or y is not x
        return x

    def take_over(self, other: "Frame") -> None:
        """Goes on from where another frame stands."""
        self.waiting, self._copies, self._kept = other.waiting, other._copies, other._kept
        self._owner, self._line, self._has_sources = other._owner, other._line, other._has_sources

    def method(
        self, line: str, is_spent: bool, x: Any, name: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._line = line
        if not is_tensor(x):
            self.flush(_UNKNOWN, name)
        elif (found := self._function(name, x, is_spent, args, kwargs)) is not None:
            return found
        return getattr(self.value(x, ""), name)(*args, **kwargs)

    def cut(self, line: str, x: Any, axis: int, end: Any) -> Any:
        """`x[..., :end]`, where the axis is -1; or else `x[:, :end]` with so many colons."""
        may_absorb = waits(x) and "cut" in x.call.absorbers and class_of(end) is int
        if may_absorb and self._absorbs(x, "cut", {"axis": axis, "end": end}, "the slice"):
            return x
        x = self.container(self.value(x, "its result is needed at {}", line), line)
        return x[..., :end] if axis == -1 else x[(*[slice(None)] * axis, slice(end))]

    def _for_unknown_code(self, x: Any, callee: object) -> Any:
        if self.waiting or self._copies:
            self.make_way(_UNKNOWN, callee, spared=x if waits(x) else None)
        return self.value(x, _CONSUMED, callee)

    def _forward_of(self, module: Any) -> Callable[..., Any]:
        body: Callable[..., Any] = module._hybridops_forward
        return body

    def _pass_to_hooked(self, module: Module, kind: str) -> None:
        self.flush(_HOOKED, module)
        if not self._is_traced and kind in rules.RULES:
            rule, _ = rules.rule_of(kind, module)
            self._decline(module, rule, "it has hooks, or a forward of its own")
            for tell in ON_HOOKED:
                tell(module)

    def _function(self, name: str, x: Any, is_spent: bool, args: Any, kwargs: Any) -> Any:
        """What stands for the result; or None, once PyTorch's function may be called."""
        kind = name.removesuffix("_")
        options = rules.bind(rules.RULES[kind][-1], args, kwargs)
        if options is None:
            self._for_unknown_code(x, kind)
            self.flush(_UNKNOWN, kind)
            return None
        if kind in OPERATORS:
            return self._combine(name, x, options.get("other"), (is_spent, False))
        given = (options.get("weight"), *options.values())
        if (self.waiting or self._copies) and options:
            self.operand(given, kind)
        if waits(x) and kind in x.call.absorbers and self._absorbs(x, kind, options, kind):
            return x
        rule, in_place = rules.rule_of_call(kind, options), name != kind or options.get("inplace")
        if rule.of_call is not None and not in_place:
            return self._begin(rule, rule.of_call, options, x, is_spent, given)
        x = self._input(rule, x, kind, given)
        if in_place:
            self.changing(x, kind)
        return None

    def _tensors_of(self, module: Any, rule: Rule) -> tuple[Any, ...]:
        """What a layer reads besides its input. If to read that may run code, nothing waits."""
        if class_of(module) not in rule.modules and not purity.has_plain_state(module):
            self.flush(_UNKNOWN, module)
            return ()
        return rules.weights_of(module) if rule.wish or (rule.op and not rule.is_ordered) else ()

    def _input(self, rule: Rule, x: Any, subject: object, tensors: tuple[Any, ...]) -> Any:
        """The value of x, once the call may read it and the `tensors`, which start with its weight.

        Ops that are ordered keep their order, as running statistics and collectives need.
        """
        if rule.wish is not None and waits(x):
            x.grant(rule.wish, tensors[0])
        x = self.value(x, _CONSUMED, subject)
        if self.waiting or self._copies:
            if rule.is_ordered:
                self.keep_order(subject)
            else:
                self.operand((x, tensors), subject)
        return x

    def _begin(
        self, rule: Rule, start: Start, given: Any, x: Any, is_spent: bool, tensors: tuple[Any, ...]
    ) -> Any:
        """The same as `_function`, for a call from whose module or options an op may start."""
        module, subject = (self._owner, rule.kind) if type(given) is dict else (given, given)
        bias = source = None
        if rule.takes_source and waits(x) and x.call.op in rule.takes_source:
            self.operand(tensors, subject)
            source = x.as_source() if x.waits else None
        elif rule.takes_bias is not None and waits(x):
            bias = x.call.bias()
        if source is not None:
            tensor, self._has_sources = source.x, True
        elif bias is not None and rule.takes_bias is not None and rule.takes_bias(bias, x.call.x):
            self.keep_order(subject, spared=x)
            tensor = x.call.x
        else:
            tensor, bias = self._input(rule, x, subject, tensors), None
        if self._is_traced and not rule.is_traced:
            return None
        if not purity.is_plain(tensor):
            self._decline(module, rule, "its input is not a plain tensor")
            return None
        # Compiled code cannot find out that a view fails, and then take a copy.
        keeps_layout = not (self._is_traced and self._has_views())
        outcome = start(tensor, given, Site(keeps_layout, self._is_spent(tensor, is_spent), source))
        if source is not None and rule.is_ordered and not self._is_inert(outcome, source):
            self.keep_order(subject, spared=x)
        if source is not None and outcome is source:
            return x
        if isinstance(outcome, Call):
            if bias is not None:
                self._release(x)
                outcome.take_bias(bias)
            elif source is not None and outcome.source is not source:
                self.value(x, _CONSUMED, subject)
            elif source is not None and not x.shared:
                self._noted(x, TAKEN, subject)
            return self._hold(module, outcome)
        if isinstance(outcome, Forked):
            return self._keep(module, outcome)
        tensor = self.value(x, _CONSUMED, subject)
        if outcome is None:
            return None
        self._decline(module, rule, outcome.reason, tensor)
        return None if outcome.run is None else outcome.run(tensor)

    def _is_inert(self, outcome: object, source: Call) -> bool:
        """A norm that joins its source has no effects. It must still come after those of others."""
        joins = isinstance(outcome, Call) and outcome.source is source
        return joins and not any(each.call.writes for each in self.waiting)

    def _keep(self, module: Module, outcome: Forked) -> Tensor:
        if self._notes is not None and outcome.op:
            self._notes.calls.append(Note(module, outcome.op, (), "", None))
        if outcome.fork is not None:
            self._hold_fork(outcome.fork)
        return outcome.result

    def _narrowed(self, fork: Callable[[Tensor], Fork | None], x: Any, module: Module) -> Any:
        """What a layer may read in the place of x: a stand-in, cast as autocast would cast x."""
        if self._is_traced or type(x) is not Tensor:
            return x
        held = self._fork_of(x)
        if held is not None and held.call.outlasts_norms and purity.has_plain_state(module):
            narrow = held.call.narrow
            self._release(held)  # it serves one other branch
            return narrow
        if x.dtype != torch.float32 or not rules.may_cast(x, module):
            return x
        if held is None and (made := fork(self.operand(x, module))) is not None:
            held = self._hold_fork(made)
        return x if held is None else held.call.narrow

    def _decline(self, module: Module, rule: Rule, reason: str, x: object = None) -> None:
        if self._notes is not None and rule.op:
            self._notes.calls.append(Note(module, rule.op, None, reason, x))

    def _enter(self, owner: Any, body: Any, x: Any, is_spent: bool, args: Any, kwargs: Any) -> Any:
        """x may still wait in there, and so may the result after it has been returned."""
        earlier, outer, kept, self._owner = self.waiting, self._owner, self._kept, owner
        if not (is_spent or self._is_traced):
            self._kept = (*kept, x)
        elif waits(x) and not x.shared:
            earlier = tuple([each for each in earlier if each is not x])
        try:
            result = body(x, *args, _hybridops_frame=self, **kwargs)
        finally:
            self._owner, self._kept = outer, kept
        if self.waiting or self._copies:
            self._leave(owner, earlier, x, result)
        return result
