"""A tensor's sizes and strides as traced numbers, and what a view makes of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._runtime.replaying.traced import Untraceable, value_of

_CHANNELS_LAST = torch.channels_last, torch.channels_last_3d


class TracedLayout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    @classmethod
    def dense(cls, shape: Sequence[Any], order: Sequence[int] | None = None) -> "TracedLayout":
        """Its dimensions lie in this order, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return cls(tuple(shape), tuple(strides))

    def lies_in(self, order: Sequence[int] | None) -> bool:
        axes = zip(*self, self.dense(self.shape, order).strides, strict=True)
        return all(size == 1 or has == due for size, has, due in axes)

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        if memory_format == torch.contiguous_format:
            return self.lies_in(None)
        rank = 4 + _CHANNELS_LAST.index(memory_format)
        return len(self.shape) == rank and self.lies_in([0, *range(2, rank), 1])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def like(self) -> "TracedLayout":
        order = sorted(range(len(self.shape)), key=lambda axis: -value_of(self.strides[axis]))
        if not self.lies_in(order):
            raise Untraceable
        return self

    def reordered(self, function: Callable[[Tensor], Tensor]) -> "TracedLayout":
        """What the function does shows on a tensor whose axes have telling strides."""
        sizes = [1 if size == 1 else 2 for size in self.shape]
        marks = range(3, 3 + 2 * len(sizes), 2)
        found = function(torch.empty_strided(sizes, [*marks], device="meta"))
        meant = {1: (1, 1)}
        for mark, size, stride in zip(marks, *self, strict=True):
            meant |= {mark: (size, stride), 2 * mark: (1, size * stride)}
        shape, strides = ([meant[mark][i] for mark in found.stride()] for i in range(2))
        return TracedLayout(tuple(shape), tuple(strides))

    def reshaped(self, shape: Sequence[Any]) -> "TracedLayout":
        known = math.prod(size for size in shape if size != -1)
        found = self.dense([self.numel() // known if size == -1 else size for size in shape])
        if not (self.is_contiguous() and found.numel() == self.numel()):
            raise Untraceable
        return found
