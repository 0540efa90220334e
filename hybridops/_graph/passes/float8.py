"""Lets the kernels quantise to float8, which they write and copy as bytes.

s = cast(448 / cast(max(x), float64), float32)        s = 448 / cast(amax(x), float32)
q = cast(clamp(x * s, -448, 448), e4m3)         ->    b = e4m3_bits(clamp(x * s, -448, 448))
r = copy(t(q), contiguous)                            r = view(copy(t(b), contiguous), e4m3)
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from hybridops._base import graphs
from hybridops._base.graphs import aten, insert, is_tensor, kind_of, value
from hybridops._base.plan import describe_device
from hybridops._graph.fusion.calls import is_covered
from hybridops._ops.pointwise.functions import TO_FLOAT8

# The first architecture whose instructions convert.
_ADA = 89


def _after_views(node: Any) -> tuple[Any, list[Any]]:
    """What it is a rearrangement of, and the steps from there."""
    views: list[Node] = []
    while kind_of(node) in graphs.REARRANGEMENTS:
        node, views = node.args[0], [node, *views]
    return node, views


def _is_clamped(x: Node, dtype: torch.dtype) -> bool:
    """Torch's versions disagree on what a larger number becomes."""
    clamp, most = _after_views(x)[0], torch.finfo(dtype).max
    limits = clamp.args[1:] if kind_of(clamp) == "clamp" else ()
    return len(limits) == 2 and all(type(e) in (int, float) and abs(e) <= most for e in limits)


def _as_bytes(node: Any) -> Node | None:
    """For a call whose result is float8."""
    x, dtype = node.args[0], value(node).dtype
    if kind_of(node) is graphs.cast:
        device = describe_device(value(x).get_device())
        converts = device.architecture >= _ADA or not device.concurrent
        is_ours = converts and value(x).is_floating_point() and is_covered(_after_views(x)[0])
        return insert(node, TO_FLOAT8[dtype], x) if is_ours and _is_clamped(x, dtype) else None
    source, views = _after_views(x)
    is_bytes = kind_of(source) == "reinterpret" and value(source.args[0]).dtype == torch.uint8
    x = source.args[0] if is_bytes else insert(node, aten.view.dtype, source, torch.uint8)
    for view in views:
        x = insert(node, view.target, x, *view.args[1:])
    return graphs.insert_copy(node, x, node.args[1])


def _scale(cast: Any) -> Node | None:
    """torchao divides in float64 only to get the quotient that float32's own division gives."""
    product: Any = cast.args[0]
    if value(product).dtype != torch.float64 or kind_of(product) != "mul":
        return None
    inverse, number = product.args
    if kind_of(inverse) != "reciprocal" or type(number) not in (int, float):
        return None
    clamp = inverse.args[0]
    limits: Any = clamp.args[1:] if kind_of(clamp) == "clamp" else ()
    if (
        len(limits) != 1
        or type(limits[0]) is not float
        or not 1e-30 < limits[0] < 1 <= number < 1e6
    ):
        return None
    wide = clamp.args[0].args[0] if kind_of(clamp.args[0]) is graphs.copy else clamp.args[0]
    if kind_of(wide) is not graphs.cast or not value(x := wide.args[0]).is_floating_point():
        return None
    x = insert(cast, aten.clamp.default, insert(cast, graphs.cast, x, torch.float32), *limits)
    return insert(cast, aten.div.Tensor, graphs.insert_filled(cast, value(x), number), x)


def quantize_in_kernels(graph: Graph) -> None:
    for node in filter(is_tensor, tuple(graph.nodes)):
        kind, dtype = kind_of(node), value(node).dtype
        if kind is graphs.cast and dtype == torch.float32 and (scale := _scale(node)):
            graphs.replace(node, scale)
        elif kind in (graphs.cast, graphs.copy) and dtype in TO_FLOAT8 and (raw := _as_bytes(node)):
            node.replace_all_uses_with(insert(node, aten.view.dtype, raw, dtype))
    graphs.erase_unused(*graph.nodes)
