"""Finds, in Dynamo's graph, attention that is written out, and gives it to torch's fused kernels.

    w = softmax(q @ k.mT * 0.125, -1)
    y = w @ v                            ->    y = written_attention(q, k.mT, v, 0.125)

One with a mask or with dropout stays as it is. Those kernels would treat a row that is all masked
in another way, and would draw other numbers.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from hybridops._base import graphs, sizes
from hybridops._base.patterns import Lowering
from hybridops._graph.rewrites import attention, cuts
from hybridops._graph.rewrites.nodes import example_of, factor_of, is_scaling, word_of
from hybridops._ops.common.patterns import is_readable, like_stock
from hybridops._ops.pointwise.expression import FLOATS
from hybridops._runtime import torch_private

# Shorter sequences would leave most of a fused kernel's tile empty.
_SHORTEST = 64
_CASTS = "float", "to", "type", "type_as"
# Equations of `einsum`, by whether the second factor is yet to be transposed.
_PRODUCTS = {False: r"(\w+)(\w)(\w),\1\3(\w)->\1\2\4", True: r"(\w+)(\w)(\w),\1(\w)\3->\1\2\4"}


def written_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, is_turned: bool) -> Tensor:
    """If the key `is_turned`, its last dimension is its length."""
    return (q @ (k if is_turned else k.mT) * scale).softmax(-1).to(v.dtype) @ v


def _fused(stock: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, is_turned: bool) -> Any:
    def as_heads(x: Tensor) -> Tensor:
        x = (x if x.dim() == 4 else x[None]).to(stock.dtype)
        return x if attention.has_whole_vectors(x) else x.contiguous()

    query, key, value = map(as_heads, (q, k.mT if is_turned else k, v))
    if q.is_cuda and not attention.has_kernel(
        stock.dtype, query, key, value, None, 0.0, False, False
    ):
        return None
    y = attention.for_changing_lengths(query, query, key, value, scale=scale)
    y = F.scaled_dot_product_attention(query, key, value, scale=scale) if y is None else y
    return like_stock(y if q.dim() == 4 else y[0], stock.dtype, sizes.order_of(stock))


def _factors(node: Any) -> tuple[Any, ...] | None:
    """Those of a matrix product, and whether the second is yet to be transposed."""
    if (word := word_of(node)) in ("matmul", "bmm") and not node.kwargs:
        return *node.args, False
    if word == "einsum" and len(node.args) == 3 and isinstance(node.args[0], str):
        equation = node.args[0].replace(" ", "")
        for is_transposed, form in _PRODUCTS.items():
            found = re.fullmatch(form, equation)
            if found and len({*"".join(found.groups())}) == len(found[1]) + 3:
                return *node.args[1:], is_transposed
    return None


def _is_cast(node: Any) -> bool:
    if word_of(node) not in _CASTS or not isinstance(after := example_of(node), Tensor):
        return False
    before = example_of(node.args[0])
    return after.device == before.device and after.dtype in FLOATS


def _walk_back(node: Any, is_step: Callable[[Any], bool]) -> list[Any]:
    """These steps, from the last; and then what the first of them takes."""
    steps = [node]
    while is_step(steps[-1]):
        steps.append(steps[-1].args[0])
    return steps


def _is_softmax(node: Any) -> bool:
    if word_of(node) != "softmax" or not node.args:
        return False
    return (node.kwargs.get("dim"), *node.args[1:2])[-1] in (-1, example_of(node).dim() - 1)


def _fits(q: Tensor, k: Tensor, v: Tensor, scores: Tensor, y: Tensor) -> bool:
    are_alike = all(sizes.are_same(x.shape[:-2], y.shape[:-2]) for x in (q, k, v))
    is_narrow = y.itemsize == 2 and scores.dtype == y.dtype and is_readable(y, q, k, v)
    is_long = y.dim() in (3, 4) and min(map(sizes.example, scores.shape[-2:])) >= _SHORTEST
    return are_alike and is_narrow and is_long


def _replace(last: Node) -> bool:
    if not (second := _factors(last)) or second[2]:
        return False
    if not _is_softmax((late := _walk_back(second[0], _is_cast))[-1]):
        return False
    early = _walk_back(late[-1].args[0], lambda each: _is_cast(each) or is_scaling(each))
    if not (first := _factors(early[-1])):
        return False
    steps, given = late + early, (*first[:2], second[1])
    is_alone = all(graphs.only_user(each) for each in steps) and second[1] not in steps
    if not (is_alone and _fits(*example_of((*given, early[-1], last)))):
        return False
    if not all(map(attention.starts_aligned, given)):
        return False
    changes = any(map(torch_private.version_of, example_of((*steps, *given[:2]))))
    is_cut_off = len({each.requires_grad for each in example_of((*steps, last))}) > 1
    if changes or is_cut_off or cuts.is_inside_a_context(last):
        return False
    scale = math.prod(map(factor_of, filter(is_scaling, early)), start=1.0)
    last.op, last.target, last.args = (
        "call_function",
        written_attention,
        (*given, scale, not first[2]),
    )
    for each in steps:
        each.graph.erase_node(each)
    return True


def fuse_attention(module: GraphModule) -> None:
    """The fused kernels add up their gradients in no fixed order."""
    if not torch.are_deterministic_algorithms_enabled() and any(
        [*map(_replace, module.graph.nodes)]
    ):
        module.recompile()


LOWERINGS = (Lowering((written_attention,), _fused),)
