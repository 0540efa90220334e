"""How tensors get into a CUDA graph's memory, and out of it again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base import sizes
from hybridops._runtime import torch_private


class NotCapturable(Exception):
    """No CUDA graph can stand for this program."""


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape, x.stride(), x.dtype, x.device)

    def allocate(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def borrowed(x: Any) -> Any:
    """The same, without a hold on the GPU's memory."""
    return torch_private.unowned(x) if isinstance(x, Tensor) and x.is_cuda else x


def without_repeats(x: Tensor) -> Tensor:
    """The view without the repeats of a broadcast, into which torch refuses to copy."""
    if 0 not in (strides := x.stride()):
        return x
    shape = [size if step else min(size, 1) for size, step in zip(x.shape, strides, strict=True)]
    return x.as_strided(shape, strides)


def view_maker(x: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives what is to any tensor as x is to the base, whose memory it shares."""
    if x is base:
        return lambda other: other
    if x.dtype != base.dtype or x.is_conj() or x.is_neg():
        raise NotCapturable("it returns a view that reads its base in another way")
    shape, strides, offset = x.shape, x.stride(), x.storage_offset() - base.storage_offset()
    return lambda other: other.as_strided(shape, strides, other.storage_offset() + offset)


def _whole(views: Sequence[Tensor]) -> Tensor:
    """A dense tensor that covers them all."""
    first = views[0]
    if (
        all(each is first for each in views)
        and first.permute(sizes.order_of(first)).is_contiguous()
    ):
        return first
    return first.as_strided([first.untyped_storage().nbytes() // first.itemsize], [1], 0)


class Results:
    """Makes these values of a capture anew, from the tensors that a replay has left.

    The copies share memory with each other and with the inputs, just as the values do.
    """

    def __init__(self, values: Sequence[Any], inputs: Sequence[Any]) -> None:
        tensors = {place: each for place, each in enumerate(inputs) if isinstance(each, Tensor)}
        by_storage = {torch_private.storage_of(each): place for place, each in tensors.items()}
        by_identity = {id(each): place for place, each in tensors.items()}
        self._constants = [None if isinstance(each, Tensor) else each for each in values]
        # The place of a value, that of its base among the inputs or the copies, and how it is made.
        self.of_inputs: list[tuple[int, int, Callable[[Tensor], Tensor]]] = []
        self._of_copies: list[tuple[int, int, Callable[[Tensor], Tensor]]] = []
        sharing: dict[int, dict[int, Tensor]] = {}
        for place, x in enumerate(values):
            if not isinstance(x, Tensor):
                continue
            if (storage := torch_private.storage_of(x)) in by_storage:
                base = by_identity.get(id(x), by_storage[storage])
                self.of_inputs.append((place, base, view_maker(x, tensors[base])))
            else:
                sharing.setdefault(storage, {})[place] = x
        alike: dict[Any, list[tuple[Tensor, dict[int, Tensor]]]] = {}
        for views in sharing.values():
            whole = _whole([*views.values()])
            alike.setdefault((whole.device, whole.dtype), []).append((whole, views))
        self._batches = [[borrowed(whole) for whole, _ in each] for each in alike.values()]
        for number, (whole, views) in enumerate(e for batch in alike.values() for e in batch):
            self._of_copies += ((i, number, view_maker(x, whole)) for i, x in views.items())

    def given(self, inputs: Sequence[Any]) -> list[Any]:
        """With None for those that would have to be copied."""
        values = self._constants.copy()
        for place, base, view in self.of_inputs:
            values[place] = view(inputs[base])
        return values

    def copy_into(self, values: list[Any] | dict[int, Any]) -> None:
        """Fills those in."""
        copies = [each for batch in self._batches for each in torch_private.clone_each(batch)]
        for place, base, view in self._of_copies:
            values[place] = view(copies[base])

    def made(self, inputs: Sequence[Any]) -> list[Any]:
        self.copy_into(values := self.given(inputs))
        return values
