"""Finds the arithmetic on a module's own small tensors, which a routine can do first, in batches.

A frozen BatchNorm takes five launches to compute its factors. One launch can take the same step for
all such layers, with the same bits. Nothing is moved ahead of a call that may write to its inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hybridops._runtime.torch_private import FOR_EACH, share_memory

# In elements. The results of a batch are all alive at once.
_MOST = 1 << 14
# A batch takes its number as a float32.
_LARGEST = 1e30
_VIEWS = "reshape", "view", "unsqueeze", "__getitem__"


class Place(NamedTuple):
    """Calls with one place can be made together, after all that have a lesser `depth`."""

    depth: int
    # It takes lists in the place of the tensors. A view has none.
    batch: Callable[..., Sequence[Tensor]] | None
    kind: object


def _is_elementwise(name: str, args: Sequence[Any], result: Tensor) -> bool:
    """PyTorch turns a division by a number into a product, which a batch does not."""

    def is_like(each: Any) -> bool:
        if not isinstance(each, Tensor):
            return name != "div" and type(each) in (int, float) and abs(each) < _LARGEST
        return (each.shape, each.stride(), each.dtype) == outline

    outline = result.shape, result.stride(), result.dtype
    fits = name in FOR_EACH and len(args) <= 2 and isinstance(args[0], Tensor)
    return fits and all(map(is_like, args))


class Batching:
    """It must be shown each call of a routine, in their order."""

    def __init__(self, owned: Sequence[Tensor]) -> None:
        # How many calls lie between the module's tensors and each that can be made first.
        self._depths = WeakIdKeyDictionary()
        self._depths.update((each, 0) for each in owned)
        # The tensors whose memory none of those can have.
        self._apart = WeakIdKeyDictionary()

    def place_of(
        self, name: str, args: Sequence[Any], kwargs: Any, given: Sequence[Tensor], result: Any
    ) -> Place | None:
        """None, if the call must stay where it is. `given` are all its tensors."""
        if not kwargs and (place := self._early(name, args, given, result)):
            self._depths[result] = place.depth
            return place
        results = [result] if isinstance(result, Tensor) else [e for e in result if e is not None]
        others = [each for each in given if each not in self._apart]
        returns_one = any(each is one for each in results for one in others)
        # Running statistics change, and so may the table of an embedding.
        if "norm" in name or name == "embedding" or returns_one:
            self._depths.clear()
        for each in results:
            if not any(share_memory(each, one) for one in others):
                self._apart[each] = True
        return None

    def _early(
        self, name: str, args: Sequence[Any], given: Sequence[Tensor], result: Any
    ) -> Place | None:
        if not (given and all(each in self._depths for each in given) and type(result) is Tensor):
            return None
        if result.requires_grad or not (result.is_floating_point() and result.numel() <= _MOST):
            return None
        depth = 1 + max(self._depths[each] for each in given)
        if name in _VIEWS and len(given) == 1:
            return Place(depth, None, None)
        if not _is_elementwise(name, args, result):
            return None
        numbers = repr([each for each in args if not isinstance(each, Tensor)])
        return Place(depth, FOR_EACH[name], (result.dtype, result.device, numbers))
