"""Tells whether a checkpoint may yet recompute a call, which must then give the same bits again."""

import sys
import weakref
from types import FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction

from hybridops._runtime import torch_private

# The graph holds a checkpoint's unpack hook until backward has freed what was saved.
_hooks = weakref.WeakSet[Any]()
# A reentrant checkpoint is an autograd Function. So are other libraries', and a compiled model.
_contexts = weakref.WeakSet[BackwardCFunction]()


def _enclosing_context() -> BackwardCFunction | None:
    """That of the outermost Function whose `forward` is running. Torch only passes it as `ctx`."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            found = first if isinstance(first, BackwardCFunction) else found
        frame = frame.f_back
    return found


def note_call() -> None:
    """An op is about to run."""
    if hooks := torch_private.checkpoint_hooks():
        _hooks.add(hooks[1])
    if torch_private.may_be_in_function() and (context := _enclosing_context()):
        _contexts.add(context)


def may_recompute() -> bool:
    """Whether that goes for any call that was noted."""
    return bool(_hooks) or not all(map(torch_private.has_freed_saved, tuple(_contexts)))
