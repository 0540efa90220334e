"""Copies of the user's model and inputs."""

import copy
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Value = TypeVar("_Value")


def tensors_in(value: object, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Each once, in a fixed order: in sequences, in mappings, and among an object's attributes."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
        return
    seen.add(id(value))
    parts: Iterable[object]
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, tuple | list):
        parts = value
    else:
        slots = (getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ()))
        parts = [*slots, *getattr(value, "__dict__", {}).values()]
    for part in parts:
        yield from tensors_in(part, seen)


def copy_of(value: _Value, widened: bool = False, sharing: Iterable[object] = ()) -> _Value:
    """A deep copy with no gradients and no history. If `widened`, 16-bit floats become float32."""
    memo: dict[int, Any] = {id(each): each for each in sharing}
    for tensor in tensors_in(value, set(memo)):
        if id(tensor) not in memo:
            memo[id(tensor)] = _copy_of_tensor(tensor, widened)
    return copy.deepcopy(value, memo)


def _copy_of_tensor(tensor: Tensor, widened: bool) -> Tensor:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    if isinstance(tensor, nn.Parameter):
        made = copy.deepcopy(tensor)
        if widened and is_narrow:
            made.data = made.data.float()
        return made
    found = tensor.detach().to(torch.float32 if widened and is_narrow else tensor.dtype, copy=True)
    return found.requires_grad_(tensor.requires_grad)
