"""Sizes that may be symbolic. Nothing here adds a guard."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def formula(size: Any) -> Any:
    """An integer, or an expression of sympy's."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(found) if (found := size.node.expr).is_Integer else found


def is_one(size: Any) -> bool:
    return bool(formula(size) == 1)


def in_eights(size: Any) -> bool:
    """Whether it is a multiple of 8 whatever the symbols are."""
    return bool(formula(size) % 8 == 0)


def are_fixed(*sizes: Any) -> bool:
    return all(isinstance(formula(each), int) for each in sizes)


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they are equal whatever the symbols are."""
    return [*map(formula, first)] == [*map(formula, second)]


def example(size: Any) -> int:
    """Its value in the call that was captured. Only a choice of speed may rest on this."""
    return int((size.node.hint or 2) if isinstance(size, torch.SymInt) else size)


def example_count(tensor: Tensor) -> int:
    return math.prod(map(example, tensor.shape))


def example_bytes(tensor: Tensor) -> int:
    return example_count(tensor) * tensor.itemsize


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions as they lie in memory, outermost first."""
    steps = [example(each) or math.inf for each in tensor.stride()]
    return tuple(sorted(range(tensor.dim()), key=lambda d: (-steps[d], is_one(tensor.shape[d]))))


def lie_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, where those matter."""
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(is_one(size) or example(a) == example(b) for size, a, b in strides)
