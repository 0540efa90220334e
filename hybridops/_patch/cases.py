"""Decides when calls that no capture serves are worth one. It counts calls, and reads no clock."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._patch.arguments import Description

# A capture of fewer calls is over in about a second, and so need not wait for a second miss.
_CHEAP_CALLS = 100
# A miss fades by this factor with each later call. Three in a row reach the weight that counts.
_FADING, _WEIGHT = 0.95, 2.5
# So many are enough, however far apart they lie.
_MISSES = 50
# For one kind of call: all captures, and those that no second call has used.
_MAX_CAPTURES, _MAX_UNUSED = 6, 3
# A capture with symbolic sizes takes about as long as so many with fixed ones.
_FIXED = 3
# In layers with parameters, beyond the first copy of each block.
_DEEP = 128
# A linear layer with so many outputs is likely to be the head of a language model.
_VOCABULARY = 1 << 14


@dataclass(eq=False)
class Case:
    """The calls of one kind. They may differ in their sizes and their numbers."""

    # The sizes and strides of the misses since the last capture, and of all earlier ones.
    recent: dict[Any, None] = field(default_factory=dict)
    earlier: dict[Any, None] = field(default_factory=dict)
    misses: int = 0
    weight: float = 0
    last_call: int = 0
    captures: list[Any] = field(default_factory=list)
    memory: Any = None
    pace: Any = None
    # Whether its graphs end at the deep parts of the model.
    is_split: bool = False

    def miss(self, call: int, given: Description) -> None:
        self.weight = 1 + self.weight * _FADING ** (call - self.last_call)
        self.misses, self.last_call = self.misses + 1, call
        self.recent[given.layouts()] = None

    def is_due(self, cost: int) -> bool:
        """`cost` is the number of calls in the largest graph so far."""
        return cost < _CHEAP_CALLS or self.weight >= _WEIGHT or self.misses >= _MISSES

    def keeps_recurring(self) -> bool:
        unused = sum(not each.hits for each in self.captures)
        return unused >= _MAX_UNUSED or len(self.captures) >= _MAX_CAPTURES

    def other_tensors(self, given: Description) -> dict[int, list[Tensor]]:
        """For each of the call's, by its identity, those with the sizes that it should also have.

        Sizes that have come several times in a row get a graph of their own, which is faster.
        """
        has_settled = self.misses > 1 and len(self.recent) == 1 and len(self.captures) < _FIXED
        layouts = self.recent if has_settled else self.earlier | self.recent
        return {
            id(tensor): [torch.empty_strided(*each, device="meta") for each in set(own)]
            for tensor, *own in zip(given.tensors, *layouts, strict=True)
        }

    def start_anew(self) -> None:
        self.earlier |= self.recent
        self.recent, self.misses, self.weight = {}, 0, 0


def structure_of(module: nn.Module) -> tuple[Any, ...]:
    """Modules for which this is equal can mostly share their captures.

    A graph holds the rate of a dropout, which often grows from block to block.
    """
    training = (each for each in module.modules() if each.training)
    rates = (each for part in training for each in vars(part).values() if type(each) is float)
    return *map(type, module.modules()), *map(_shape, module.parameters()), *rates


def _shape(parameter: Tensor) -> Any:
    return None if nn.parameter.is_lazy(parameter) else parameter.shape


def _layers_in(module: nn.Module) -> int:
    return sum(any(True for _ in each.parameters(False)) for each in module.modules())


def _would_turn(module: nn.Module) -> bool:
    """Whether its graph would turn its input channels-last, and its result back."""
    filters = (each for each in module.parameters() if len(_shape(each) or ()) > 2)
    return any(w.is_contiguous() and 1 < w.shape[1] < w.shape[1:].numel() for w in filters)


def _repeats(module: nn.Module) -> Iterator[int]:
    children = {structure_of(each): each for each in module.children()}
    counts = collections.Counter(map(structure_of, module.children()))
    for structure, child in children.items():
        yield 0 if _would_turn(child) else (counts[structure] - 1) * _layers_in(child)
        yield from _repeats(child)


def is_deep(module: nn.Module) -> bool:
    """Whether one capture of each kind of block would save most of a long wait."""
    repeats = sum(_repeats(module))
    return repeats > _DEEP and repeats > 0.7 * _layers_in(module)


def _parts_beside_a_head(module: nn.Module | None) -> list[nn.Module]:
    """There are none unless it is a language model."""
    parts = [] if module is None else [*module.modules()][1:]
    has_head = any(isinstance(e, nn.Linear) and e.out_features >= _VOCABULARY for e in parts)
    return parts if has_head else []


def trains_a_head(module: nn.Module | None) -> bool:
    """The head and the loss then take most memory, so they are captured from the first call."""
    return torch.is_grad_enabled() and bool(_parts_beside_a_head(module))


def bodies_in(module: nn.Module | None) -> set[int]:
    """The identities of the deep parts of a language model."""
    parts = _parts_beside_a_head(module)
    called = (each for each in parts if not isinstance(each, nn.ModuleList | nn.ModuleDict))
    return {id(each) for each in called if _layers_in(each) > _DEEP and is_deep(each)}
