"""The symbols in which a graph's sizes are written, and where a call has their values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from hybridops._base.graphs import value

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def _numbers_of(given: Any) -> Sequence[Any]:
    if isinstance(given, Tensor):
        return *given.shape, *given.stride(), given.storage_offset()
    return (given,)


class Symbols:
    """Those that the inputs tell. Any other, such as the length of a `nonzero`, is unknown."""

    def __init__(self, graph: Graph, inputs: int) -> None:
        self._places: dict[Any, tuple[int, int]] = {}
        for place, node in enumerate(graph.find_nodes(op="placeholder")[:inputs]):
            for number, each in enumerate(_numbers_of(value(node))):
                if isinstance(each, torch.SymInt) and each.node.expr.is_Symbol:
                    self._places.setdefault(each.node.expr, (place, number))
        self.names = [*map(str, self._places)]

    def tell(self, given: Any) -> bool:
        """Whether they are all that a number, or the sizes and strides of a tensor, depend on."""
        symbolic = (each for each in _numbers_of(given) if isinstance(each, SYMBOLIC))
        return all(each.node.expr.free_symbols <= self._places.keys() for each in symbolic)

    def read(self, inputs: Sequence[Any]) -> list[int]:
        return [_numbers_of(inputs[place])[number] for place, number in self._places.values()]
