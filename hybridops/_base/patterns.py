"""What a family tells the graph backend: which parts of a graph its kernels do best."""

import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from hybridops._base.graphs import kind_of

# The nodes and the other arguments that a shape has matched, by their names.
Found = SimpleNamespace
_COMMUTING = "add", "mul"


class Lowering(NamedTuple):
    """Runs a family's differentiable op in the place of one of torch's `functions`.

    `lower(stock, *args, **kwargs)` gets a tensor like stock's result, on which it may call no op,
    and then the arguments of the call. Its result must have stock's dtype and strides.
    It returns None to leave that call to PyTorch.
    """

    functions: tuple[Callable[..., Any], ...]
    lower: Callable[..., Tensor | None]


class Call:
    """The shape of a call of one of these `kinds`, as `kind_of` has them.

    An operand is the shape of an argument, or a name for whatever is there. The first ones are
    enough, and those of a sum or a product match in either order.
    """

    def __init__(self, kinds: Any, *operands: "Call | str | int", name: str = "") -> None:
        self.kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        self._operands, self._name = operands, name

    def matches(self, node: Any) -> Iterator[dict[str, Any]]:
        if (kind := kind_of(node)) not in self.kinds:
            return
        commutes = kind in _COMMUTING
        if not (commutes and node.kwargs):  # a sum with a factor
            for given in (node.args, node.args[::-1])[: 1 + commutes]:
                yield from (each | {self._name: node} for each in _match_all(self._operands, given))


def _match_all(
    shapes: Sequence[Call | str | int], given: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    if not shapes:
        yield {}
    elif given:
        shape, rest = shapes[0], [*_match_all(shapes[1:], given[1:])]
        if isinstance(shape, Call):
            yield from (own | others for own in shape.matches(given[0]) for others in rest)
        elif isinstance(shape, str):
            yield from ({shape: given[0]} | others for others in rest)
        elif shape == given[0]:
            yield from rest


def first_result(call: Call, name: str) -> Call:
    return Call(operator.getitem, call, 0, name=name)


class Pattern(NamedTuple):
    """Where the graph `looks` so, and the pattern `holds`, it is rewritten by `replace`.

    The graph has both directions. The outermost node of the shape is named `root`. A rewrite must
    leave a graph that the pattern no longer matches, with no value's strides changed.
    """

    name: str
    looks: Call
    holds: Callable[[Found], object]
    replace: Callable[[Found], None]
    # 0 takes PyTorch's ops apart or replaces them, before any layout is chosen. 1 joins ours with
    # their neighbours, 2 ends their forms, and 3 takes what is left.
    stage: int = 1

    def apply(self, node: Node) -> bool:
        for names in self.looks.matches(node):
            if self.holds(found := Found(**names, root=node)):
                self.replace(found)
                return True
        return False
