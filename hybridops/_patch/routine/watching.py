"""A frame that tells whether a call did no more than its routine will.

A frame runs its waiting ops before any code that might not be pure. So this one always has
something that waits, and takes each such flush as a doubt.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch.nn import Module

from hybridops._base.rules import Call
from hybridops._ops.common.modules import is_computed
from hybridops._patch import rules
from hybridops._patch.frame.calls import Frame
from hybridops._patch.frame.pending import Pending
from hybridops._patch.routine import heard
from hybridops._patch.routine.findings import Findings
from hybridops._patch.routine.memory import Routine
from hybridops._patch.routine.writing import Unwritable


def function_of(callee: Any) -> FunctionType | None:
    """A module's forward, a method's function, or a function itself."""
    function = type(callee).forward if isinstance(callee, Module) else callee
    function = function.__func__ if type(function) is MethodType else function
    return function if type(function) is FunctionType else None


def _can_be_copied(result: Any) -> bool:
    """A list might be one that the module holds, and that its caller then changes."""
    if type(result) is tuple:
        return all(map(_can_be_copied, result))
    return not isinstance(result, list | dict | Module)


def _computes(kind: type) -> bool:
    return any(is_computed(kind, name) for name in dir(kind) if not name.startswith("__"))


class _Idle(Pending):
    """It stands among the ops that wait, and never runs."""

    waits = False

    def __init__(self) -> None:
        self.call = Call.__new__(Call)


class Watching(Frame):
    def __init__(self, owner: Module, findings: Findings, until: object = None) -> None:
        """It watches only `until` that op runs, if one is given."""
        super().__init__(owner, "")
        self._findings, self._until, self.waiting = findings, until, (_Idle(),)

    def watch(self, frame: Frame, run: Callable[[Frame], Any], body: FunctionType | None) -> Any:
        """Takes the frame's place for `run`, which starts in that body, if in any."""
        (idle,) = self.waiting
        self.take_over(frame)
        self.waiting = (idle, *self.waiting)
        if body is not None:
            self._findings.note_code(body)
        self._findings.listener.start()
        try:
            return run(self)
        finally:
            self._findings.listener.stop()
            self.waiting = tuple(each for each in self.waiting if each is not idle)
            frame.take_over(self)

    def routine_for(self, module: Module, result: Any) -> Routine | None:
        """Once the call is over."""
        self._findings.require(_can_be_copied(result) and not self._copies)
        if not self._findings.is_open:
            return None
        writer = self._findings.listener.writer
        for each in (result, *self.waiting):
            if type(each) is Pending:
                writer.alias(each.module, module)
        try:
            outcome = result, self.waiting, self._has_sources
            return Routine(writer.function(type(module).__name__, outcome), self._findings.premises)
        except Unwritable:
            return None

    def flush(self, reason: str, subject: object = None, spared: object = None) -> None:
        self._findings.require(False)
        self._findings.listener.stop()
        super().flush(reason, subject, spared)

    def reading(self, x: Any, name: str, line: str) -> Any:
        findings = self._findings
        if not findings.is_answered(x, name):
            super().reading(x, name, line)
            findings.require(findings.is_open and findings.is_settled(x, name))
        return x

    def call(self, line: str, is_spent: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is functools.partial:
            self._findings.note_partial(callee)
        function = function_of(callee)
        for table in (rules.STAND_INS, rules.HELPERS):
            if function in table:
                self._findings.premises.checks.add(table[function].is_current)
        return super().call(line, is_spent, callee, *args, **kwargs)

    def forward(self, kind: str, module: Any, stock: Any, x: Any, is_spent: bool = False) -> Any:
        # A rule reads a layer's attributes by itself, and one that is computed may give anything.
        self._findings.require(kind == "sequential" or not _computes(type(module)))
        for name in rules.FUNCTIONS_OF.get(kind, ()):
            self._findings.premises.add(vars(F), name)
        return super().forward(kind, module, stock, x, is_spent)

    def make_way(self, reason: str, subject: object = None, spared: object = None) -> None:
        super().flush(reason, subject, spared)

    def hearing(self, callee: Any) -> Any:
        if heard.is_heard_layer(callee) and not _computes(type(callee)):
            for name in type(callee).forward.__code__.co_names:
                self._findings.premises.add(vars(F), name)
        elif not heard.is_heard(callee):
            self.flush("")
        return callee

    def _enter(self, owner: Any, body: Any, *others: Any) -> Any:
        self._findings.note_code(body)
        return super()._enter(owner, body, *others)

    def _release(self, pending: Pending) -> Call:
        if pending is self._until:
            self._findings.is_over = True
            self._findings.listener.stop()
        return super()._release(pending)
