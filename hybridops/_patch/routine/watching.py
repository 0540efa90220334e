"""A frame that tells whether a call did no more than its routine will, and on what that depends.

A frame runs its waiting ops before any code that might not be pure. So this one always has
something that waits, and takes each such flush as a doubt.

The signature has all that the module and its arguments hold, and their classes. What the code reads
besides, such as a global variable, goes into its `Premises`.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from hybridops._base.rules import Call
from hybridops._ops.common.modules import is_computed
from hybridops._patch import purity, rules
from hybridops._patch.frame.calls import Frame
from hybridops._patch.frame.pending import Pending
from hybridops._patch.routine import heard
from hybridops._patch.routine.listening import Listener
from hybridops._patch.routine.memory import ABSENT, Premises, Routine
from hybridops._patch.routine.writing import Unwritable
from hybridops._runtime.torch_private import stored


def _is_fixed(value: Any) -> bool:
    """Whether pure code can learn no more of it than its identity tells."""
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    if type(value) in purity.INERT or type(value) is range:
        return True
    is_open = purity.is_transparent(type(value)) or type(value) is MemberDescriptorType
    return not (is_open or isinstance(value, Module | Tensor))


def _can_be_copied(result: Any) -> bool:
    """A list might be one that the module holds, and that its caller then changes."""
    if type(result) is tuple:
        return all(map(_can_be_copied, result))
    return not isinstance(result, list | dict | Module)


def _computes(kind: type) -> bool:
    return any(is_computed(kind, name) for name in dir(kind) if not name.startswith("__"))


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}


def _only_tells(function: Any) -> bool:
    """Whether it does no more than return a global variable, as `is_x_available` may."""
    names = {"RESUME", "NOP", "LOAD_GLOBAL", "RETURN_VALUE"}
    is_python = type(function) is FunctionType
    return is_python and all(each.opname in names for each in dis.get_instructions(function))


class _Idle(Pending):
    """It stands among the ops that wait, and never runs."""

    waits = False

    def __init__(self) -> None:
        self.call = Call.__new__(Call)


class Watching(Frame):
    """It takes the place of another frame for one call, or watches only `until` that op runs."""

    _is_over = False

    def __init__(
        self, frame: Frame, listener: Listener, others: Sequence[object], until: object = None
    ) -> None:
        """The module's signature has only the addresses of the `others`."""
        super().__init__(Module(), "")
        self.premises, self._frame, self._listener, self._until = Premises(), frame, listener, until
        self.premises.held += [each for each in others if type(each) in purity.VALUES]
        # Pure code can look into a view of a dict, but never into a subclass of Tensor.
        self._require(all(_is_fixed(each) or isinstance(each, Tensor) for each in others))

    def watch(self, run: Callable[[Frame], Any], body: FunctionType | None) -> Any:
        """The result of `run`, which starts in that body, if in any."""
        self.take_over(self._frame)
        self.waiting = (idle := _Idle(), *self.waiting)
        if body is not None:
            self._note_code(body)
        self._listener.start()
        try:
            return run(self)
        finally:
            self._listener.stop()
            self.waiting = tuple(each for each in self.waiting if each is not idle)
            self._frame.take_over(self)

    def routine_for(self, module: Module, result: Any) -> Routine | None:
        """Once the call is over."""
        self._require(_can_be_copied(result) and not self._copies)
        if not self._listener.is_sure:
            return None
        writer = self._listener.writer
        for each in (result, *self.waiting):
            if type(each) is Pending:
                writer.alias(each.module, module)
        try:
            outcome = result, self.waiting, self._has_sources
            return Routine(writer.function(type(module).__name__, outcome), self.premises)
        except Unwritable:
            return None

    def flush(self, reason: str, subject: object = None, spared: object = None) -> None:
        self._require(False)
        self._listener.stop()
        super().flush(reason, subject, spared)

    def reading(self, x: Any, name: str, line: str) -> Any:
        super().reading(x, name, line)
        self._require(self._listener.is_sure and self._is_settled(x, name))
        return x

    def call(self, line: str, is_spent: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is functools.partial:
            self._note_partial(callee)
        function = type(callee).forward if isinstance(callee, Module) else callee
        function = function.__func__ if type(function) is MethodType else function
        for table in (rules.STAND_INS, rules.HELPERS):
            if type(function) is FunctionType and function in table:
                self.premises.checks.add(table[function].is_current)
        return super().call(line, is_spent, callee, *args, **kwargs)

    def forward(self, kind: str, module: Any, stock: Any, x: Any, is_spent: bool = False) -> Any:
        # A rule reads a layer's attributes by itself, and one that is computed may give anything.
        self._require(kind == "sequential" or not _computes(type(module)))
        for name in rules.FUNCTIONS_OF.get(kind, ()):
            self.premises.add(vars(F), name)
        return super().forward(kind, module, stock, x, is_spent)

    def make_way(self, reason: str, subject: object = None, spared: object = None) -> None:
        super().flush(reason, subject, spared)

    def hearing(self, function: Any) -> Any:
        if _only_tells(function):
            code = function.__code__
            self._note_code(function)
            self.premises.checks.add(lambda: function.__code__ is code)
        elif not heard.is_heard(function):
            self.flush("")
        return function

    def _for_unknown_code(self, x: Any, callee: Any) -> Any:
        if not heard.is_heard_layer(callee) or _computes(type(callee)):
            return super()._for_unknown_code(x, callee)
        for name in type(callee).forward.__code__.co_names:
            self.premises.add(vars(F), name)
        self.make_way("", spared=x)
        return self.operand(self.value(x, ""), "")

    def _enter(self, owner: Any, body: Any, *others: Any) -> Any:
        self._note_code(body)
        return super()._enter(owner, body, *others)

    def _require(self, condition: object) -> None:
        if not (condition or self._is_over):
            self._listener.doubt()

    def _release(self, pending: Pending) -> Call:
        if pending is self._until:
            self._is_over = True
            self._listener.stop()
        return super()._release(pending)

    def _note_code(self, body: Any) -> None:
        """Its defaults are among what `is_current` checks."""
        function = body.__func__ if type(body) is MethodType else body
        code, named = function.__code__, function.__kwdefaults__ or {}
        values = [self.premises.add(function.__globals__, name) for name in _globals_in(code)]
        values += [self.premises.add(named, name) for name in named]
        self.premises.held.append(function)
        self._require(_is_fixed((*values, function.__defaults__)))
        self._require(set(code.co_freevars) <= {"__class__"})

    def _note_partial(self, partial: "functools.partial[Any]") -> None:
        options = partial.keywords.copy()
        self.premises.held.append(partial)
        self.premises.checks.add(lambda: partial.keywords == options)
        is_plain = all(type(each) in purity.VALUES for each in options.values())
        self._require(is_plain and rules.kind_of_function(partial.func))

    def _is_settled(self, x: Any, name: str) -> bool:
        """Whether the signature and the premises tell the value of a plain attribute."""
        if isinstance(x, Module):
            is_held = stored(x, name, ABSENT) is not ABSENT
            return is_held or _is_fixed(inspect.getattr_static(type(x), name, None))
        if isinstance(x, Tensor):
            return hasattr(Tensor, name) and not name.startswith("_")
        if isinstance(x, ModuleType):
            return (value := self.premises.add(vars(x), name)) is not ABSENT and _is_fixed(value)
        if type(x) is super:
            return type(getattr(x, name, None)) is MethodType
        return type(x) in purity.SCALARS or purity.is_transparent(type(x))
