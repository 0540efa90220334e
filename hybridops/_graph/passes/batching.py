"""Casts or copies small inputs, such as autocast's weights, several in one launch.

a = cast(weight, bfloat16)          a, b = cast_each([weight, bias], bfloat16)
b = cast(bias, bfloat16)      ->
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, is_tensor, kind_of, value
from hybridops._graph.fusion.calls import is_fusible
from hybridops._runtime.torch_private import copy_each

# Of a batch's results. They are made earlier than they are needed.
_MOST_BYTES = 16 << 20


def cast_each(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    made = [torch.empty_like(each, dtype=dtype) for each in tensors]
    copy_each(made, tensors)
    return made


def _is_a_launch_of_its_own(node: Node) -> bool:
    source: Any = node.args[0] if kind_of(node) in (graphs.cast, graphs.copy) else None
    if not (is_tensor(source) and source.op == "placeholder" and is_fusible(node)):
        return False
    x, y = value(source), value(node)
    is_small = sizes.are_fixed(*x.shape, *x.stride()) and 2 * y.nbytes <= _MOST_BYTES
    if not (is_small and sizes.lie_alike(x, y)):
        return False
    if kind_of(node) is graphs.copy:  # which forward saves
        return all(each.op == "output" for each in node.users) and node == min(source.users)
    is_narrowed = x.dtype == torch.float32 and y.dtype in (torch.bfloat16, torch.float16)
    # Any other reader might change the input, or share a kernel with the cast.
    is_alone = all(each.op == "output" for each in source.users if each is not node)
    return is_narrowed and is_alone and not any(map(is_fusible, graphs.readers(node)))


def batch_casts(graph: Graph) -> None:
    batches: dict[Any, list[list[Node]]] = {}
    for node in filter(_is_a_launch_of_its_own, graph.nodes):
        alike = batches.setdefault((node.target, value(node).dtype, value(node).device), [[]])
        if sum(value(each).nbytes for each in (*alike[-1], node)) > _MOST_BYTES:
            alike.append([])
        alike[-1].append(node)
    for batch in (each for alike in batches.values() for each in alike if len(each) > 2):
        sources, dtype = [each.args[0] for each in batch], value(batch[0]).dtype
        call = insert(batch[0], cast_each, sources, dtype, like=[*map(value, batch)])
        for place, node in enumerate(batch):
            node.replace_all_uses_with(
                insert(node, operator.getitem, call, place, like=value(node))
            )
            graph.erase_node(node)
