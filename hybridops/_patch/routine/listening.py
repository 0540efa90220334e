"""Hears the calls of torch's functions and of our ops, and has each written.

Python may branch on what it learns of a tensor. That holds at the next call too, if it follows from
the signature, as a shape does. A tensor's values do not.
"""

from collections.abc import Sequence
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hybridops._patch.routine.batching import Batching
from hybridops._patch.routine.skipping import Copies, does_nothing
from hybridops._patch.routine.writing import Unwritable, Writer
from hybridops._runtime import recording
from hybridops._runtime.recording import tensors_in

# What the signature answers. The last line is asked only to keep an op safe while it waits.
_ANSWERED = """
    shape size dim ndim ndimension numel nelement __len__ stride is_contiguous layout is_nested
    dtype itemsize element_size is_floating_point is_complex promote_types device get_device is_cuda
    is_cpu is_meta is_sparse is_inference is_neg requires_grad _assert
    _version _base _is_alias_of _has_storage _is_zerotensor
"""
_QUESTIONS = frozenset(_ANSWERED.split())
# And what follows from the code, for a tensor that it has made.
_OF_ITS_OWN = "retains_grad", "_backward_hooks"
_VIEWING_PROPERTIES = "T", "mT", "data"
# An op that waits stands a tensor in for its result, which nothing reads.
_PLACEHOLDERS = "empty", "new_empty", "expand"
_MASKS = torch.bool, torch.uint8


def _may_steer(name: str, tensors: Sequence[Tensor]) -> bool:
    """Whether one's values could decide a shape: as a size, as a factor or as a mask."""
    is_masked = name == "__getitem__" and any(each.dtype in _MASKS for each in tensors[1:])
    if is_masked or (name == "arange" and tensors) or (name == "where" and len(tensors) == 1):
        return True
    single = [(place, each) for place, each in enumerate(tensors) if each.numel() == 1]
    return any(not each.is_floating_point() or (place and not each.dim()) for place, each in single)


def _counts(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name != "add_" or kwargs or len(args) != 2 or type(args[1]) is not int:
        return False
    return bool(args[1] == 1 and args[0].dtype == torch.int64 and args[0].dim() == 0)


class Listener(TorchFunctionMode):
    """It `is_sure` until it meets anything that a routine could not repeat."""

    def __init__(self, parameters: Sequence[object], owned: Sequence[Tensor]) -> None:
        """The `owned` ones among the routine's parameters are its module's tensors."""
        super().__init__()
        self.is_sure, self.writer = True, Writer(parameters)
        self._grad_mode = torch.is_grad_enabled()
        self._owned, self._counted = set(map(id, owned)), set[int]()
        self._batching, self._copies = Batching(owned), Copies()

    def start(self) -> None:
        self.__enter__()
        recording.thread.doubt = self.doubt

    def stop(self) -> None:
        """It must be the innermost mode, and so must stop before any unknown code runs."""
        if recording.thread.doubt == self.doubt:
            recording.thread.doubt = None
            self.__exit__(None, None, None)

    def doubt(self) -> None:
        self.is_sure = False

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # A call that raises leaves it in doubt, and so does one inside an autograd Function.
        is_sure, self.is_sure = self.is_sure and torch.is_grad_enabled() == self._grad_mode, False
        recording.thread.doubt = None
        try:
            result = function(*args, **(kwargs or {}))
            self.is_sure = is_sure and self._note(function, args, kwargs or {}, result)
        finally:
            recording.thread.doubt = self.doubt
        return result

    def _note(self, function: Any, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
        is_property = type(function) is MethodWrapperType
        name = getattr(function.__self__ if is_property else function, "__name__", "")
        given, writer = tensors_in([args, [*kwargs.values()]]), self.writer
        if not all(map(writer.knows, given)):
            return False
        if name in _QUESTIONS or name in _OF_ITS_OWN:
            return name in _QUESTIONS or not writer.is_given(given[0])
        if _counts(name, args, kwargs) and id(result) in self._owned:
            return self._count(result)
        parts = result if type(result) in (tuple, list) else [result]
        if result is None or not all(each is None or isinstance(each, Tensor) for each in parts):
            return False
        if _may_steer(name, given) or (is_property and name not in _VIEWING_PROPERTIES):
            return False
        if does_nothing(name, args, kwargs, result):
            return True
        try:
            if place := self._batching.place_of(name, args, kwargs, given, result):
                writer.call_first(place, function, args, result)
            elif self._copies.is_copy(name, args, kwargs, given, result):
                writer.copy(function, args, result)
            else:
                writer.call(function, args, kwargs, result, is_idle=name in _PLACEHOLDERS)
        except Unwritable:
            return False
        return True

    def _count(self, counter: Tensor) -> bool:
        """No routine reads such a tensor, as it `_may_steer`. So all can be raised at the end."""
        if id(counter) in self._counted:
            self.writer.call(Tensor.add_, (counter, 1), {}, counter, is_idle=False)
        else:
            self._counted.add(id(counter))
            self.writer.count(counter)
        return True
