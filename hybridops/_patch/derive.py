"""Makes the stand-in of a method: a function like it, which opens a Frame."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import PurePath
from types import FunctionType
from typing import Any

import torch
from torch import nn

from hybridops._patch import rules, source
from hybridops._patch.rewrite import Rewrite
from hybridops._patch.routine.repeating import Repeating
from hybridops._patch.short import blocks, limit
from hybridops._runtime import override
from hybridops._runtime.torch_private import dynamo_callback


def _signature(function: FunctionType) -> inspect.Signature:
    """From Python 3.14 this evaluates annotations, whose names need not exist."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:
        return inspect.signature(function)


def disguised(template: Any, original: FunctionType) -> FunctionType:
    """A copy of the template, which may use no global, that looks like the original."""
    # Dynamo counts recompilations for each code object. TorchScript compiles the original's source
    # with this function's globals.
    code = template.__code__.replace(co_name=original.__name__)
    method = FunctionType(code, original.__globals__, None, None, template.__closure__)
    functools.update_wrapper(method, original)
    vars(method)["__signature__"] = _signature(original)  # getfullargspec reads only this
    return method


def _entry(original: FunctionType, body: Callable[..., Any]) -> FunctionType:
    read_setting, open_frame, failure = override.backend, Repeating, Exception
    line = f"{PurePath(original.__code__.co_filename).name}:{original.__code__.co_firstlineno}"
    is_short, short = limit.is_short, blocks.way_of(original, body)
    is_compiling, is_dynamo_on = torch.compiler.is_compiling, dynamo_callback
    untraced = rules.UNTRACED_MARK
    is_forward = original.__name__ == "forward"
    # One of torch's forwards has no routine of its own. The frame looks for a Sequential's.
    is_stock = bool(rules.kind_of_forward(original))

    def template(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo is slow to trace a frame, and after a graph break would compile it in shreds.
        if hasattr(type(self), untraced) if is_compiling() else is_dynamo_on():
            return original(self, *args, **kwargs)
        if is_forward and is_short(self, args or kwargs):
            return short(self, args, kwargs)
        if read_setting() == "torch":
            return original(self, *args, **kwargs)
        frame = open_frame(self, line)
        try:
            if is_stock:
                result = body(self, *args, _hybridops_frame=frame, **kwargs)
            else:
                result = frame.run(self, body, args, kwargs)
        except failure:
            frame.finish(None)  # PyTorch would have updated the statistics by now
            raise
        return frame.close(result)

    return disguised(template, original)


def _derive_helper(function: FunctionType) -> None:
    code, defaults = function.__code__, function.__defaults__

    def is_current() -> bool:
        return function.__code__ is code and function.__defaults__ is defaults

    with contextlib.suppress(source.NotUnderstood):
        body = source.changed(function, rewrite := Rewrite(function, is_method=False))
        rules.HELPERS[function] = rules.StandIn(function, body, is_current)
        for each in rewrite.helpers.values():
            if each not in rules.HELPERS:
                _derive_helper(each)


class Derived:
    """`method` does what `original` does. A frame may call `body`, if any, in its place.

    `called` names the attributes that it calls through its frame.
    """

    def __init__(self, original: FunctionType) -> None:
        self.original, self.called = original, frozenset[str]()
        self.body: FunctionType | None = None
        self._within: Derived | None = None
        self._code = original.__code__
        self._defaults = original.__defaults__, original.__kwdefaults__
        if rules.kind_of_forward(original):
            self.method = _entry(original, blocks.body_of_stock(original))
        elif isinstance(inner := getattr(original, "__wrapped__", None), FunctionType):
            self._within = derive(inner)
            self.method = source.rewrapped(original, inner, self._within.method)
            self.called = self._within.called
        else:
            rewrite = Rewrite(original)
            self.body = source.changed(original, rewrite)
            self.method, self.called = _entry(original, self.body), frozenset(rewrite.called)
            for each in rewrite.helpers.values():
                _derive_helper(each)

    @property
    def is_wrapper(self) -> bool:
        return self._within is not None

    def is_fresh(self) -> bool:
        """A notebook's autoreload changes a function in place."""
        original = self.original
        return (
            original.__code__ is self._code
            and original.__defaults__ is self._defaults[0]
            and original.__kwdefaults__ is self._defaults[1]
            and (self._within is None or self._within.is_fresh())
        )


_derived: dict[FunctionType, Derived] = {}


def derive(original: FunctionType) -> Derived:
    if original not in _derived or not _derived[original].is_fresh():
        _derived[original] = Derived(original)
    return _derived[original]
