"""`patch` and `unpatch`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from hybridops._patch import holders, marks
from hybridops._runtime.torch_private import dynamo_callback

_Model = TypeVar("_Model")

# On a patched function: itself, and the original. A decorator around it copies that.
_PAIR = "_hybridops_pair"


def is_function(model: object) -> bool:
    return inspect.isfunction(model) or inspect.ismethod(model) or type(model) is functools.partial


def _original_of(function: Any) -> Any:
    patched, original = getattr(function, _PAIR, (None, None))
    return original if patched and patched() is function else function


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    mark = marks.Mark(True)

    @functools.wraps(function)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or dynamo_callback():
            return function(*args, **kwargs)
        return marks.enter(mark, None, function, args, kwargs)

    setattr(patched, _PAIR, (weakref.ref(patched), function))
    return patched


def patch(model: _Model) -> _Model:
    """Has the model's calls captured, and run as fused kernels.

    A module, or an object that holds modules, is changed in place and returned. A function comes
    back wrapped. Classes, parameters, buffers and hooks stay as they are.
    """
    if is_function(model):
        return cast(_Model, _wrapped(_original_of(model)))
    for root in holders.modules_of(model).values():
        for module in root.modules():
            marks.add(module, is_root=module is root)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, in place, and returns the model. For a function, it returns the original."""
    if is_function(model):
        return cast(_Model, _original_of(model))
    for root in holders.modules_of(model).values():
        for module in root.modules():
            marks.remove(module)
    return model
