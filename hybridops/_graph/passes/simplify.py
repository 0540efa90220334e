"""Drops what changes nothing, computes nothing twice, and brings casts next to their sources.

a = cast(view(x), float32)
b = cast(a * 1, bfloat16)       ->    c = view(x) + view(x)       for a bfloat16 x
c = b + view(x)
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, is_tensor, kind_of, value
from hybridops._graph.symbols import SYMBOLIC

_WIDER = {(torch.bfloat16, torch.float32), (torch.float16, torch.float32)}


def is_widening(node: Any) -> bool:
    return kind_of(node) is graphs.cast and (value(node.args[0]).dtype, node.args[1]) in _WIDER


def _simpler_cast(node: Node) -> Any:
    source: Any = node.args[0]
    dtype, like = value(node).dtype, value(node)
    if value(source).dtype == dtype:
        return source
    if is_widening(source):
        inner = source.args[0]
        return inner if value(inner).dtype == dtype else None
    if kind_of(source) in graphs.REARRANGEMENTS and 0 not in map(
        sizes.example, value(source.args[0]).stride()
    ):
        earlier = insert(node, graphs.cast, source.args[0], dtype)
        if simpler := _simpler_cast(earlier):
            earlier = simpler
        return insert(node, source.target, earlier, *source.args[1:])
    if kind_of(source) == "sum" and is_widening(node) and graphs.only_user(source) is node:
        return insert(node, source.target, *source.args, like=like, dtype=dtype)
    return None


def _simpler(node: Node) -> Any:
    """What gives the same value, if anything."""
    kind, source = kind_of(node), node.args[0] if node.args else None
    if not (is_tensor(node) and is_tensor(source)):
        return None
    if kind is graphs.cast:
        return _simpler_cast(node)
    if kind == kind_of(source) == "t":
        return graphs.arguments(source)[0]
    like, before = value(node), value(source)
    if like.dtype != before.dtype or not sizes.are_same(like.shape, before.shape):
        return None
    if kind in graphs.RESHAPES or kind == "expand":
        return source
    is_one = kind in ("mul", "div") and type(node.args[1]) in (int, float) and node.args[1] == 1
    return source if is_one and not node.kwargs else None


def _key(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if isinstance(argument, dict):
        return tuple((name, _key(each)) for name, each in argument.items())
    # 1 equals 1.0 and True, and 0.0 equals -0.0.
    return repr(argument) if isinstance(argument, (*SYMBOLIC, int, float, slice)) else argument


def simplify(graph: Graph) -> None:
    for node in tuple(graph.nodes):
        if simpler := _simpler(node):
            graphs.replace(node, simpler)
            graphs.erase_unused(node)
    known: dict[object, Node] = {}
    for node in tuple(graph.nodes):
        # Other libraries' ops may do more than they declare.
        is_foreign = getattr(node.target, "namespace", "aten") != "aten"
        if node.op == "call_function" and not (
            is_foreign or node.meta.get("is_random") or graphs.has_effect(node)
        ):
            key = node.target, _key(node.args), _key(node.kwargs), node.meta.get("checkpoint")
            if kind_of(node) is not graphs.pin and known.setdefault(key, node) is not node:
                node.replace_all_uses_with(known[key])
    graphs.erase_unused(*graph.nodes)
