"""Takes a watch into the Python code that other frames call as it is, such as an attention's.

That code must do what it does without a watch, or else a routine would give other bits. So a
patched method gets the frame that it would have opened, and other code gets one that starts no op.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

from hybridops._base.rules import Rule, Start
from hybridops._patch import rules, source
from hybridops._patch.expressions import FRAME
from hybridops._patch.rewrite import Rewrite
from hybridops._patch.routine.watching import Watching, function_of
from hybridops._patch.short import blocks, limit
from hybridops._runtime.torch_private import is_called_as_usual, is_observed

_Way = Callable[..., Any]
_SIGNATURE = inspect.signature
_CLOSED = {"torch", "hybridops", *sys.stdlib_module_names}


@functools.lru_cache(maxsize=1024)
def _copy_of(function: FunctionType, code: CodeType, is_method: bool) -> FunctionType | None:
    """One that takes a frame. A function can be given other `code`."""
    try:
        return source.changed(function, Rewrite(function, is_method))
    except source.NotUnderstood:
        return None


def _may_be_entered(function: FunctionType) -> bool:
    """No premise covers a closure, and the cache of copies would keep it alive."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in _CLOSED and set(function.__code__.co_freevars) <= {"__class__"}


def _method_of(owner: object, name: str) -> MethodType | None:
    function = inspect.getattr_static(type(owner), name, None)
    return MethodType(function, owner) if type(function) is FunctionType else None


class Entering(Watching):
    def hearing(self, callee: Any) -> Any:
        way = self._way_into(callee) if self._findings.is_open else None
        return way if way and self._findings.is_open else super().hearing(callee)

    def _way_into(self, callee: Any) -> _Way | None:
        if callee is _SIGNATURE:
            return self._signature_of
        if self._findings.is_described(callee):
            return self._way_into(_method_of(callee, "__call__"))
        if type(callee) is FunctionType:
            return self._unfused(callee, is_method=False)
        if type(callee) is not MethodType or type(function := callee.__func__) is not FunctionType:
            return None
        owner: Any = callee.__self__
        if function is Module.__call__:
            is_plain = is_called_as_usual(type(owner)) and not is_observed(owner)
            return self._way_into(_method_of(owner, "forward")) if is_plain else None
        if function in rules.STAND_INS:
            return self._patched(owner, rules.STAND_INS[function])
        way = self._unfused(function, is_method=True)
        return way and functools.partial(way, owner)

    def _signature_of(self, callee: Any, /, **options: Any) -> inspect.Signature:
        """Diffusers asks a processor for its parameters at each call."""
        if options or type(callee) not in (FunctionType, MethodType):
            self.flush("")
        self._findings.note_signature(callee, found := _SIGNATURE(callee, **options))
        return found

    def _unfused(self, function: FunctionType, is_method: bool) -> _Way | None:
        body = _may_be_entered(function) and _copy_of(function, function.__code__, is_method)
        if not body:
            return None
        body.__defaults__, body.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        self._findings.note_function(function)
        self._findings.note_code(body)
        return functools.partial(body, **{FRAME: _Unfused(Module(), self._findings)})

    def _patched(self, module: Module, stand_in: rules.StandIn) -> _Way | None:
        original, body, is_current = stand_in
        if not (is_current() and hasattr(type(module), "_hybridops_base")):
            return None
        self._findings.premises.checks.add(is_current)
        if rules.kind_of_forward(original):
            run = blocks.body_of_stock(original)
        elif body is not None:
            self._findings.note_code(run := body)
        else:
            return None

        def way(*args: Any, **kwargs: Any) -> Any:
            is_short = original.__name__ == "forward" and limit.is_short(module, args or kwargs)
            is_unfused = is_short and not blocks.runs_alone(module, args, kwargs)
            return self._open(_Short if is_unfused else Entering, module, run, args, kwargs)

        return way

    def _open(
        self, kind: type[Watching], module: Module, body: _Way, args: Any, kwargs: Any
    ) -> Any:
        frame = kind(module, self._findings)
        try:
            result = body(module, *args, _hybridops_frame=frame, **kwargs)
        except Exception:
            frame.finish(None)
            raise
        return frame.close(result)


class _Unfused(Entering):
    def call(self, line: str, is_spent: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function_of(callee) in rules.STAND_INS:
            return self.hearing(callee)(*args, **kwargs)
        return super().call(line, is_spent, callee, *args, **kwargs)

    def _begin(
        self, rule: Rule, start: Start, given: Any, x: Any, is_spent: bool, tensors: tuple[Any, ...]
    ) -> None:
        self.operand((x, tensors), rule.kind)

    def _start_from(self, *_: Any) -> None:
        return None

    def _narrowed(self, fork: Any, x: Any, module: Module) -> Any:
        return x


class _Short(_Unfused):
    """For a short call, in which each norm runs alone."""

    def call(self, line: str, is_spent: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and blocks.is_stock_norm(callee, *args):
            body = blocks.body_of_stock(type(callee).forward)
            return self._open(Entering, callee, body, args, kwargs)
        return super().call(line, is_spent, callee, *args, **kwargs)
