"""Casts and copies weights, or their gradients, several in one launch.

a = cast(bias, bfloat16)                      a, b = cast_each([bias, matrix], bfloat16)
b = cast(matrix, bfloat16)              ->
c = copy(cast(filters, bfloat16), last)       c, ... = turn([filters, ...], bfloat16)
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, kind_of, value
from hybridops._base.tensors import is_dense
from hybridops._graph.fusion.calls import is_fusible
from hybridops._graph.fusion.space import source_of
from hybridops._ops.pointwise.expression import FLOATS
from hybridops._ops.weights.op import kind_of_weight, turn
from hybridops._runtime.torch_private import copy_each

# Of a batch. Its results are made earlier than they are needed, or its sources are kept longer.
_MOST_BYTES, _MOST_TENSORS = 16 << 20, 32


class _Kind(NamedTuple):
    """What the members of a batch share. Those that are `turned` have a kind of weight."""

    is_late: bool
    dtypes: tuple[torch.dtype, torch.dtype]
    device: torch.device
    turned: tuple[int, int] | None = None
    channels_last: bool = False


def cast_each(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    made = [torch.empty_like(each, dtype=dtype) for each in tensors]
    copy_each(made, tensors)
    return made


def _source(node: Node) -> Any:
    """What is cast, or copied, or cast and then copied."""
    source: Any = node.args[0]
    is_both = kind_of(node) is graphs.copy and kind_of(source) is graphs.cast
    return source.args[0] if is_both and graphs.only_user(source) else source


def _is_early(node: Node, source: Node) -> bool:
    """Whether it reads an input, and may do so before its turn."""
    if source.op != "placeholder":
        return False
    if kind_of(node) is graphs.copy and all(each.op == "output" for each in node.users):
        return node == min(source.users)  # forward saves it
    # Any other reader might change the input, or share a kernel with the cast.
    return sum(each.op != "output" for each in source.users) == 1


def _is_late(node: Node, source: Node) -> bool:
    """Whether only the output waits for it. Its source must stay as it is."""
    are_pins = all(
        kind_of(each) is graphs.pin and each.meta.get("is_output") for each in node.users
    )
    is_returned = are_pins and all(each.op == "output" for each in graphs.readers(node))
    return (
        is_returned
        and graphs.root_of(source).op != "placeholder"
        and not is_fusible(source_of(source))
    )


def _kind(node: Node) -> _Kind | None:
    """None unless it would be a launch of its own."""
    if kind_of(node) not in (graphs.cast, graphs.copy) or not is_fusible(node):
        return None
    x, y = value(source := _source(node)), value(node)
    if not sizes.are_fixed(*x.shape, *x.stride()) or any(map(is_fusible, graphs.readers(node))):
        return None
    is_early = _is_early(node, source)
    if not (is_early or _is_late(node, source)):
        return None
    kind, are_floats = (
        _Kind(not is_early, (x.dtype, y.dtype), y.device),
        {x.dtype, y.dtype} <= {*FLOATS},
    )
    if sizes.lie_alike(x, y):
        is_small = 2 * _bytes(node) <= _MOST_BYTES
        return kind if is_small and (are_floats or x.dtype == y.dtype) else None
    turned = kind_of_weight(x.shape) if are_floats and is_dense(x) and is_dense(y) else None
    return kind._replace(turned=turned, channels_last=x.is_contiguous()) if turned else None


def _bytes(node: Node) -> int:
    return min(sizes.example_bytes(value(each)) for each in (node, _source(node)))


def _launch_together(batch: Sequence[Node], kind: _Kind) -> None:
    place, arguments = batch[-kind.is_late], ([*map(_source, batch)], kind.dtypes[1])
    options: dict[str, Any] = {"channels_last": kind.channels_last, "setting": "auto"}
    function, options = (turn, options) if kind.turned else (cast_each, {})
    call = insert(place, function, *arguments, like=[*map(value, batch)], **options)
    for number, node in enumerate(batch):
        own = insert(call.next, operator.getitem, call, number, like=value(node))
        for user in node.replace_all_uses_with(own):
            graphs.delay(user, own)
    graphs.erase_unused(*batch)


def batch_casts(graph: Graph) -> None:
    batches: dict[_Kind, list[list[Node]]] = {}
    for node in graph.nodes:
        if kind := _kind(node):
            last = (alike := batches.setdefault(kind, [[]]))[-1]
            is_full = kind.turned and len(last) == _MOST_TENSORS
            if is_full or sum(map(_bytes, (*last, node))) > _MOST_BYTES:
                alike.append([])
            alike[-1].append(node)
    for kind, alike in batches.items():
        for batch in (each for each in alike if len(each) > (0 if kind.turned else 2)):
            _launch_together(batch, kind)
