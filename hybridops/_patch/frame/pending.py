"""The placeholder for the result of an op that has not run yet."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hybridops._base.rules import Call, Source, Unseen, Wish
from hybridops._ops.common.rules import NO_PLACE
from hybridops._patch.purity import class_of
from hybridops._runtime.torch_private import base_of, share_memory, version_of


def _version(tensors: Sequence[Tensor]) -> int:
    """It rises with each change in place. Inference mode and compilers keep no such count."""
    if torch.compiler.is_compiling():
        return 0
    try:
        return sum(map(version_of, tensors))
    except RuntimeError:
        return sum(version_of(each) for each in tensors if not each.is_inference())


def _overlaps(tensor: Tensor, others: Sequence[Tensor | None]) -> bool:
    """A compiler does not tell what shares memory."""
    if not others or torch.compiler.is_compiling():
        return len(others) > 0
    return any(each is not None and share_memory(tensor, each) for each in others)


class Pending:
    """While it `waits` it has a `call`, and then a `tensor`. Until `shared`, one name has it."""

    tensor: Tensor
    waits, shared = True, False
    # How often its op has absorbed a step or was offered to another.
    uses = 0
    # Whether it ran for a fork, and whether as one that no other code sees.
    is_forked = is_unseen = False
    granted: tuple[Any, Any] | None = None

    def __init__(self, module: Module, call: Call, line: str) -> None:
        self.module, self.call, self._line = module, call, line
        self._version = _version(call.reads)

    def count_changes(self) -> None:
        """From now on."""
        self._version = _version(self.call.reads)

    def release(self) -> Call:
        """Only the result may outlive the call, and no input may be mistaken for it."""
        call, self.waits = self.call, False
        del self.call
        if _version(call.reads) != self._version:
            raise RuntimeError(
                f"hybridops.patch held back the {call.op} at {self._line} to fuse it with what "
                "follows, and meanwhile one of its tensors was changed in place. Use "
                "hybridops.unpatch on the module with that line."
            )
        return call

    def settle(self, result: Tensor) -> None:
        """Autograd would refuse to change a view in place that was made without gradients."""
        is_free = result.requires_grad or torch.compiler.is_compiling() or base_of(result) is result
        self.tensor = result if is_free else result.detach()

    def absorb(self, kind: str, options: dict[str, Any]) -> str | None:
        """Takes in a step, or tells why not."""
        call = self.call
        if kind not in call.absorbers:
            return NO_PLACE
        count = len(call.reads)
        refusal = call.absorbers[kind](call, kind, options)
        self.uses += not refusal
        if len(call.reads) > count:
            self._version += _version(call.reads[count:])
        if call.successor is not None:
            self.call, call.successor.reads = call.successor, call.reads
        return refusal

    def grant(self, wish: Callable[[Tensor, Any], Wish], weight: Any) -> None:
        """Unless it may have other readers."""
        if not isinstance(self.call, Source | Unseen):
            self.granted = wish, weight
            self.call.grant(wish, weight)

    def traits(self) -> tuple[Any, ...]:
        """What code can learn of its op, and what decides whether that can absorb a step."""
        call = self.call
        outline = tuple(call.shape() or ()), call.dtype
        kinds = type(call) is Source, type(call) is Unseen
        return call.x, call.op, call.fused, *outline, call.is_exposed, *kinds

    def as_source(self, is_shared: bool = False) -> Source | None:
        """From then on it absorbs nothing."""
        if not isinstance(self.call, Source):
            if not self.call.is_a_source(is_shared):
                return None
            self.call = Source(self.call)
        elif is_shared and not self.call.call.is_a_source(is_shared):
            return None
        self.shared |= is_shared
        self.uses += not is_shared
        return self.call

    def waits_unseen(self) -> bool:
        """Has it wait for its first reader, if its op gains by that."""
        if self.call.gains_if_unseen():
            self.call, self.shared = Unseen(self.call), True
        return isinstance(self.call, Unseen)

    def likeness(self) -> Tensor | None:
        """A tensor with the shape, the dtype and the device of the result, if those are known."""
        call = self.call
        if (shape := call.shape()) is None:
            return None
        if call.dtype == call.x.dtype and shape == call.x.shape:
            return call.x
        return call.x.new_empty((), dtype=call.dtype).expand(shape)

    def writes(self, tensor: Tensor) -> bool:
        return _overlaps(tensor, self.call.writes)

    def touches(self, tensor: Tensor) -> bool:
        return _overlaps(tensor, self.call.reads) or self.writes(tensor)


def waits(x: Any) -> bool:
    return class_of(x) is Pending and x.waits
