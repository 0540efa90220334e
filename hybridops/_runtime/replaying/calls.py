"""How a tape keeps a call of one of torch's ops, without its tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._runtime import torch_private

_PLAIN = type(None), bool, int, float, torch.dtype


def caller(op: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """`op` as a function of the tensors among its arguments, which it does not keep alive."""

    def blank(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(blank, value))
        return Tensor if isinstance(value, Tensor) else value

    def fill(value: Any, tensors: Iterator[Tensor]) -> Any:
        if type(value) is list:
            return [fill(each, tensors) for each in value]
        return next(tensors) if value is Tensor else value

    template = blank(arguments)
    return lambda *tensors: op(*fill(template, iter(tensors)), **options)


def _is_plain(value: Any, kind: str) -> bool:
    if type(value) is list:
        return bool(value) and all(type(each) is int for each in value)
    # A number in the place of a tensor would have to be wrapped.
    return value is None or (type(value) in _PLAIN and "Tensor" not in kind)


def boxed(
    op: Any, arguments: Sequence[Any], options: dict[str, Any], slots: Sequence[int]
) -> tuple[Any, ...] | None:
    """What the host runtime needs to call the op without Python, if it can.

    That is its names, its arguments in full, and the place of each tensor with its slot.
    """
    schema = torch_private.schema_of(op)
    if op.namespace != "aten" or any(str(each.type) != "Tensor" for each in schema.returns):
        return None
    values, places = [], []
    for place, each in enumerate(schema.arguments):
        given = options.get(each.name, each.default_value)
        value = arguments[place] if place < len(arguments) else given
        if isinstance(value, Tensor):
            places.append(place)
        elif not _is_plain(value, str(each.type)):
            return None
        values.append(None if isinstance(value, Tensor) else value)
    return schema.name, schema.overload_name, values, list(zip(places, slots, strict=True))
