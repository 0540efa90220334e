"""A module's class, as it is and as it was before `patch`.

FSDP2 gives a module a class that only puts a mixin before the one that it had. That wrapper stays
outermost, whether it comes before `patch` or after it.
"""

import functools
import sys
from typing import Any

from torch import nn


def _is_wrapper(kind: type) -> bool:
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return bool(mixin and len(kind.__bases__) == 2 and issubclass(kind.__bases__[0], mixin))


@functools.cache
def _rewrapped(wrapper: type, kind: type) -> type:
    return type(wrapper.__name__, (wrapper.__bases__[0], kind), dict(vars(wrapper)))


def own_class(module: nn.Module) -> Any:
    """The one inside any wrapper."""
    return kind.__bases__[1] if _is_wrapper(kind := type(module)) else kind


def original_class(module: nn.Module) -> Any:
    return vars(kind := own_class(module)).get("_hybridops_base", kind)


def is_patched(module: nn.Module) -> bool:
    return own_class(module) is not original_class(module)


def set_class(module: nn.Module, kind: type) -> None:
    """It becomes the module's `own_class`."""
    if kind is not own_class(module):
        outer: type = type(module)
        kind = _rewrapped(outer, kind) if _is_wrapper(outer) else kind
        object.__setattr__(module, "__class__", kind)
