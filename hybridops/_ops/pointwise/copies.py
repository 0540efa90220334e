"""Copies between tensors that have gaps, which PyTorch's own kernel does at half the speed."""

from collections.abc import Sequence

from torch import Tensor

from hybridops._ops.pointwise import formulas
from hybridops._ops.pointwise.values import Value


def _unchanged(x: Value) -> Sequence[Value]:
    return (x,)


def copy(x: Tensor, target: Tensor, setting: str) -> Tensor:
    formulas.compute(_unchanged, (x,), (target,), setting=setting)
    return target


def padded(x: Tensor, shape: Sequence[int], setting: str, value: float = 0) -> Tensor:
    """A contiguous tensor of a shape that is no smaller, which begins with x. It may be x."""
    if tuple(shape) == tuple(x.shape) and x.is_contiguous():
        return x
    whole = inside = x.new_empty(shape)
    for dim, size in enumerate(x.shape):
        if size < shape[dim]:
            inside.narrow(dim, size, shape[dim] - size).fill_(value)
            inside = inside.narrow(dim, 0, size)
    copy(x, inside, setting)
    return whole
