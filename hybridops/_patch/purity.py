"""What may run while an op waits: code that changes nothing, and reads nothing that the op writes.

Each answer is by the class of a value, and in doubt it is no.
"""

import collections
import math
import types
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._ops.common.modules import is_computed, is_torchs
from hybridops._ops.common.rules import STATE
from hybridops._ops.common.rules import is_plain as is_plain
from hybridops._runtime.torch_private import (
    PLAIN_TENSORS,
    assertion,
    constant,
    stored,
    submodules,
)

SCALARS = (
    *(type(None), bool, int, float, complex, str, type(Ellipsis)),
    *(torch.dtype, torch.device, torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool),
)
# No operator, and none of the functions below, runs the user's code for one of these.
INERT = *SCALARS, torch.memory_format, types.FunctionType
# Pure code can read more of one than its identity, and no code can change it.
VALUES = *SCALARS, torch.memory_format, range
_MAPPINGS: tuple[dict[Any, Any], ...] = {}, collections.OrderedDict()
SETS: tuple[type, ...] = set, *(type(each.keys()) for each in _MAPPINGS)
_CONTAINERS = (
    *(tuple, list, set, range),
    *(type(each) for m in _MAPPINGS for each in (m, m.keys(), m.values(), m.items())),
)
STORES = list, *map(type, _MAPPINGS)
_PROTOCOL = "__bool__", "__len__", "__iter__", "__getitem__"

# A tensor's methods that change nothing, those that need no more than its shape, dtype and device,
# and those that change only the tensor itself.
PEEKS = {"shape", "ndim", "dtype", "device", "is_cuda", "dim", "size", "numel"}
PEEKS |= {"new_empty", "new_ones", "new_zeros"}
_SHARED = """
    reshape flatten unsqueeze squeeze chunk split unbind transpose permute clone detach
    rsqrt sqrt exp pow neg sub square floor clamp mean sum
"""
METHODS = {
    *_SHARED.split(),
    *("add", "mul", "div", "expand"),
    "contiguous",
    "is_contiguous",
    "to",
    "type_as",
    "float",
} | PEEKS
CHANGING_METHODS = {"bernoulli_", "uniform_", "normal_", "floor_", "add_", "mul_", "div_"}
BUILTINS = {"abs", "float", "int", "max", "min", "pow", "range", "set"}
# To draw random numbers is pure enough, because no op that waits does.
_NAMES = *_SHARED.split(), "empty", "ones", "zeros", "rand", "randn", "bernoulli", "is_tensor"
_QUESTIONS = "is_scripting", "is_tracing"
_FUNCTIONS = (
    *filter(is_torchs, (getattr(torch, name) for name in _NAMES)),
    *(getattr(torch.jit, name) for name in _QUESTIONS),
    *(assertion, math.sqrt, math.log, math.ceil, math.floor),
)
# Its stochastic depth calls this, which does no more than tell torch a name.
_COUNTER = "torchvision.utils", "_log_api_usage_once"
FUNCTION_NAMES = {*_NAMES, *_QUESTIONS, "_assert", "log", "ceil", _COUNTER[1]}


def class_of(value: object) -> Any:
    """Dynamo refuses `type` and `isinstance` for some values, such as a Function's `apply`.

    In torch 2.11 it refuses this for iterators and for the views of a dict, so guards use `type`.
    """
    try:
        return value.__class__
    except AttributeError:  # Dynamo's answer for a functools.partial, in torch 2.11
        return object


def is_among(kind: Any, classes: tuple[type, ...]) -> bool:
    """In torch 2.11, Dynamo can compare the class of a symbolic size only by identity."""
    if torch.compiler.is_compiling():
        return any(kind is each for each in classes)
    return kind in classes


def is_pure(function: Any) -> bool:
    if torch.compiler.is_compiling():
        return False
    if (
        type(function) is types.FunctionType
        and (function.__module__, function.__name__) == _COUNTER
    ):
        return True
    return any(function is each for each in _FUNCTIONS)


@constant
def _lookup_of(kind: Any, name: str) -> str:
    """How an instance finds the attribute: "plain", "computed", or by its own "__getattr__"."""
    native = type(kind.__getattribute__) is types.WrapperDescriptorType
    if not native or is_computed(kind, name):
        return "computed"
    if issubclass(kind, nn.Module):
        is_member = any(name in vars(each) for each in kind.__mro__)
        return "plain" if is_member or kind.__getattr__ is nn.Module.__getattr__ else "__getattr__"
    foreign = issubclass(kind, (type, super, Tensor)) and kind not in PLAIN_TENSORS
    return "computed" if foreign or hasattr(kind, "__getattr__") else "plain"


def is_plain_attribute(value: Any, name: str) -> bool:
    """A module's own `__getattr__` is trusted to hand out a submodule, and nothing else."""
    if (kind := class_of(value)) is super and not torch.compiler.is_compiling():
        return not any(is_computed(each, name) for each in value.__self_class__.__mro__)
    lookup = _lookup_of(kind, name)
    if lookup == "__getattr__":
        return name in submodules(value) or name in value.__dict__
    return lookup == "plain"


def lacks(module: nn.Module, names: tuple[str, ...] | None) -> bool:
    """Whether there are such names, perhaps none, and each of those attributes is plainly None."""
    return names is not None and all(
        is_plain_attribute(module, name) and stored(module, name, module) is None for name in names
    )


def has_plain_state(layer: nn.Module) -> bool:
    return all(is_plain_attribute(layer, name) for name in STATE)


@constant
def is_transparent(kind: Any) -> bool:
    """Whether to test, measure, index or iterate over its instances runs no code of the user's."""
    if kind in _CONTAINERS or kind in SCALARS:
        return True
    methods = (getattr(kind, name) for name in _PROTOCOL if hasattr(kind, name))
    return issubclass(kind, nn.Module) and all(map(is_torchs, methods))
