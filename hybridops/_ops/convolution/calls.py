"""Reads and edits a graph's calls of ATen's `convolution` and `convolution_backward`."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs
from hybridops._base.graphs import kind_of, value
from hybridops._base.tensors import is_in_layout
from hybridops._ops.common.patterns import is_readable
from hybridops._ops.convolution.problem import Geometry

# The place of backward's list of the gradients that are wanted.
WANTED = 10


def operands_of(node: Node) -> Any:
    """Any gradient of the result, x and the weight."""
    return node.args[: 2 + (kind_of(node) != "convolution")]


def geometry_of(node: Node) -> Geometry:
    """With a number for each axis, where ATen lets one stand for all."""
    rank = value(node.args[0]).dim() - 2
    given = graphs.arguments(node)[len(operands_of(node)) + 1 :][:6]
    full: Any = ((*e,) * (rank // len(e)) if isinstance(e, list | tuple) else e for e in given)
    return Geometry(*full)


def is_plain_2d(x: Tensor, geometry: Geometry) -> bool:
    """Whether it is channels-last, has one group and is not transposed."""
    is_last = x.dim() == 4 and is_in_layout(x, True) and not x.is_contiguous()
    return is_last and geometry.groups == 1 and not geometry.transposed and is_readable(x)


def stop_wanting(backward: Node, gradient: Node) -> None:
    """That is one of its results, and has no users left."""
    wanted: Any = backward.args[WANTED]
    rest = [each and place != gradient.args[1] for place, each in enumerate(wanted)]
    backward.update_arg(WANTED, rest)
    graphs.erase_unused(gradient)
