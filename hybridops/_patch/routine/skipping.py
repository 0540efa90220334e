"""Finds the calls that a routine can leave out, because they change no value."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import TensorWeakRef

from hybridops._runtime.torch_private import share_memory

# These may return their input, but never change it.
_CONVERSIONS = "to", "float", "type_as", "contiguous"


def does_nothing(name: str, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
    may_pass = name in _CONVERSIONS or (name == "dropout" and not kwargs.get("inplace"))
    return may_pass and bool(args) and result is args[0]


def _scales_by_one(name: str, args: Sequence[Any], kwargs: Any) -> bool:
    is_scaling = name in ("mul", "div") and len(args) == 2 and not kwargs
    return is_scaling and type(args[1]) in (int, float) and args[1] == 1


class Copies:
    """It must be shown each call that keeps its place in a routine, in their order."""

    # The latest result, if no other tensor has its memory.
    _fresh: TensorWeakRef | None = None

    def is_copy(
        self, name: str, args: Sequence[Any], kwargs: Any, given: Sequence[Tensor], result: Any
    ) -> bool:
        """Whether its first argument would do as its result, if that has no further reader."""
        latest = self._fresh() if self._fresh else None
        self._fresh = None
        if type(result) is not Tensor or result.requires_grad:
            return False
        if any(each is result or share_memory(each, result) for each in given):
            return False
        self._fresh = TensorWeakRef(result)
        if not (_scales_by_one(name, args, kwargs) and args[0] is latest) or result.is_complex():
            return False
        return (given[0].dtype, given[0].stride()) == (result.dtype, result.stride())
