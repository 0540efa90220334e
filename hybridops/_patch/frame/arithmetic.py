"""Lets a waiting op absorb an operator, or else has a rule start one from it."""

import operator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from hybridops._base.rules import Call, Site, Source
from hybridops._patch import purity, rules
from hybridops._patch.frame.guards import NEXT_OP, Guards
from hybridops._patch.frame.pending import Pending, waits
from hybridops._patch.purity import class_of
from hybridops._runtime.torch_private import PLAIN_TENSORS

TAKEN = "{} runs it along the way"
OPERATORS = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
OPERATORS |= {"add_": operator.iadd, "mul_": operator.imul, "div_": operator.itruediv}


class _Side(NamedTuple):
    value: Any
    is_spent: bool


def is_tensor(x: Any) -> bool:
    return class_of(x) is Pending or purity.is_among(class_of(x), PLAIN_TENSORS)


class Arithmetic(Guards):
    def __init__(self, owner: Module, line: str) -> None:
        super().__init__(owner, line)
        # What the callers of the running method will use again.
        self._kept: tuple[Any, ...] = ()

    def arithmetic(self, line: str, name: str, left: Any, right: Any, spent: Any) -> Any:
        """One of OPERATORS. `spent` tells of each operand whether it is."""
        self._line = line
        if (found := self._combine(name, left, right, spent)) is not None:
            return found
        return OPERATORS[name](self.value(left, ""), self.value(right, ""))

    def gates_itself(self, x: Any, kind: str, sigmoid: Any) -> bool:
        """Whether an op has absorbed the activation that is written as `x * sigmoid(x)`."""
        is_stock = sigmoid is None or rules.kind_of_function(sigmoid) == "sigmoid"
        return is_stock and waits(x) and self._absorbs(x, kind, {}, kind)

    def _absorbs(self, x: Pending, kind: str, options: dict[str, Any], subject: object) -> bool:
        if refusal := x.absorb(kind, options):
            self._run(x, refusal, subject)
        elif self._notes is not None and kind in OPERATORS:
            self._notes.absorbed.append(self._owner)
        return not refusal

    def _is_spent(self, x: Any, is_spent: bool) -> bool:
        return is_spent and not (self._kept and any(x is each for each in self._kept))

    def _combine(self, name: str, left: Any, right: Any, spent: Any) -> Any:
        """What stands for the result; or None, once PyTorch's operator may run."""
        kind = name.removesuffix("_")
        if self._copies:
            self._reconcile()
        if (is_tensor(left) or is_tensor(right)) if name == kind else self._is_fresh(left, right):
            sides = _Side(left, spent[0]), _Side(right, spent[1])
            if found := self._absorb_operand(kind, *sides) or self._start_from(kind, *sides):
                return found
        values = self.operand((self._for(kind, left), self._for(kind, right)), self._line)
        if name != kind:
            self.changing(values[0], self._line)
        return None

    def _for(self, kind: str, x: Any) -> Any:
        if class_of(x) is not Pending:
            return x
        return self.value(x, f"its result goes to the {kind} at {{}}", self._line)

    def _is_fresh(self, x: Any, other: Any) -> bool:
        """Whether a new tensor is as good as x, changed in place by `other`."""
        if class_of(x) is not Pending or x.shared:
            return False
        if not (x.waits or torch.is_grad_enabled()) and x.tensor.requires_grad:
            return False  # it would keep its graph
        x, other = self.peeking(x, self._line), self.peeking(other, self._line)
        if not purity.is_plain(other):
            return True
        keeps_dtype = x.dtype == other.dtype or torch.promote_types(x.dtype, other.dtype) == x.dtype
        return bool(keeps_dtype and other.dim() <= x.dim() and other.numel() <= x.numel())

    def _absorb_operand(self, kind: str, left: _Side, right: _Side) -> Any:
        """If both wait, one that leads goes on, or else the right one."""
        left_can = waits(left.value) and left.value.call.is_open_to(kind)
        right_can = kind != "div" and waits(right.value) and right.value.call.is_open_to(kind)
        if is_left := right_can and not (left_can and left.value.call.leads):
            left, right = right, left
        elif not left_can:
            return None
        x, (other, is_spent) = left.value, right
        if waits(other) and self._absorbs_op(x, kind, other, is_left):
            return x
        other = self.operand(self.value(other, NEXT_OP, x.module), self._line)
        options = {"other": other, "is_spent": self._is_spent(other, is_spent), "is_left": is_left}
        if (fork := self._fork_of(other)) is not None and fork.call.wide is not other:
            options["other"] = fork.call.wide
            self._release(fork)
        subject = f"the {kind} at {self._line}"
        return x if x.waits and self._absorbs(x, kind, options, subject) else None

    def _absorbs_op(self, x: Pending, kind: str, other: Pending, is_left: bool) -> bool:
        if isinstance(other.call, Source):
            return not x.absorb(f"{kind} of a source", {"source": other.call, "is_left": is_left})
        joint = f"{kind} of {other.call.op}"
        options = other.call.as_operand() if joint in x.call.absorbers else None
        if options is None or x.absorb(joint, options):
            return False
        if other.call.leads:
            self._noted(other, TAKEN, x.module)
        else:
            self._release(other)
        if self._notes is not None:
            self._notes.absorbed.append(other.module)
        return True

    def _start_from(self, kind: str, left: _Side, right: _Side) -> Pending | None:
        if self._is_traced or (start := rules.RULES[kind][-1].of_call) is None:
            return None
        for first, second in ((left, right), (right, left))[: 1 + (kind != "div")]:
            x, other = self._for(kind, first.value), self._for(kind, second.value)
            if purity.is_plain(x):
                self.operand((x, other), self._line)
                options = {"other": other, "is_spent": self._is_spent(other, second.is_spent)}
                held = self._fork_of(x)
                site = Site(True, self._is_spent(x, first.is_spent), None, held and held.call)
                if isinstance(call := start(x, options, site), Call):
                    if call.fork is not None:
                        self._release(held)
                    return self._hold(self._owner, call)
        return None
