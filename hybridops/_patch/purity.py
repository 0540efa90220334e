"""What may run while an op waits: code that changes nothing, and reads nothing that the op writes.

Each answer is by the class of a value, and in doubt it is no.
"""

import collections
import types
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._ops.common.modules import is_torchs
from hybridops._runtime.torch_private import PLAIN_TENSORS, constant, submodules

SCALARS = (
    *(type(None), bool, int, float, complex, str, type(Ellipsis)),
    *(torch.dtype, torch.device, torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool),
)
_MAPPINGS: tuple[dict[Any, Any], ...] = {}, collections.OrderedDict()
_CONTAINERS = (
    *(tuple, list, range),
    *(type(each) for m in _MAPPINGS for each in (m, m.keys(), m.values(), m.items())),
)
_PROTOCOL = "__bool__", "__len__", "__iter__", "__getitem__"
# Reading a member of one of these kinds runs no code of the user's.
_PASSIVE = (
    *(types.FunctionType, staticmethod, classmethod),
    *(types.MethodDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
)


def class_of(value: object) -> Any:
    """Dynamo refuses `type` and `isinstance` for some values, such as a Function's `apply`."""
    try:
        return value.__class__
    except AttributeError:  # Dynamo's answer for a functools.partial, in torch 2.11
        return object


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested


@constant
def is_computed(kind: type, name: str) -> bool:
    """Whether the class makes this attribute a property, as a parametrisation does."""
    for each in kind.__mro__:
        if name in each.__dict__:
            member = type(each.__dict__[name])
            return member not in _PASSIVE and hasattr(member, "__get__")
    return False


@constant
def _lookup_of(kind: Any, name: str) -> str:
    """How an instance finds the attribute: "plain", "computed", or by its own "__getattr__"."""
    native = type(kind.__getattribute__) is types.WrapperDescriptorType
    if not native or is_computed(kind, name):
        return "computed"
    if issubclass(kind, nn.Module):
        return "plain" if kind.__getattr__ is nn.Module.__getattr__ else "__getattr__"
    foreign = issubclass(kind, (type, super, Tensor)) and kind not in PLAIN_TENSORS
    return "computed" if foreign or hasattr(kind, "__getattr__") else "plain"


def is_plain_attribute(value: Any, name: str) -> bool:
    """A module's own `__getattr__` is trusted to hand out a submodule, and nothing else."""
    lookup = _lookup_of(class_of(value), name)
    if lookup == "__getattr__":
        return name in submodules(value) or name in value.__dict__
    return lookup == "plain"


@constant
def is_transparent(kind: Any) -> bool:
    """Whether to test, measure, index or iterate over its instances runs no code of the user's."""
    if kind in _CONTAINERS or kind in SCALARS:
        return True
    methods = (getattr(kind, name) for name in _PROTOCOL if hasattr(kind, name))
    return issubclass(kind, nn.Module) and all(map(is_torchs, methods))
