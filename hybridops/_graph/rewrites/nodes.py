"""Reads and adds the calls of Dynamo's graph, which spells each op as the user did."""

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from hybridops._base import sizes
from hybridops._graph.capture import enable_python_dispatcher
from hybridops._ops.common.patterns import like_stock

_HOMES = "torch", "_operator", "torch._C._nn", "torch.nn.functional", "torch.functional"


def example_of(argument: Any) -> Any:
    """With fake tensors in the place of nodes."""
    return map_arg(argument, lambda node: node.meta.get("example_value"))


def word_of(node: Any) -> str:
    """The name of the method, the operator or the function of torch's that it calls."""
    is_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    is_torchs = is_call and getattr(node.target, "__module__", "torch") in _HOMES
    return str(getattr(node.target, "__name__", node.target)) if is_torchs else ""


def is_scaling(node: Any) -> bool:
    """Whether it multiplies or divides its first argument by a positive number."""
    is_step = word_of(node) in ("mul", "truediv", "div") and not node.kwargs
    return is_step and type(node.args[1]) in (int, float) and 0 < node.args[1] < math.inf


def factor_of(scaling: Any) -> float:
    return float(scaling.args[1] if word_of(scaling) == "mul" else 1 / scaling.args[1])


def insert(place: Node, function: Callable[..., Any], *args: Any) -> Node:
    with (
        place.graph.inserting_before(place),
        example_of(place).fake_mode,
        enable_python_dispatcher(),
    ):
        made = place.graph.call_function(function, args)
        made.meta = place.meta | {"example_value": function(*example_of(args))}
    return made


def keep_layout(node: Node) -> None:
    """Its users get the strides that were traced, although its arguments have changed."""
    traced = example_of(node)
    with node.graph.inserting_after(node):
        same = node.graph.call_function(like_stock, (node, traced.dtype, sizes.order_of(traced)))
    same.meta["example_value"] = traced
    node.replace_all_uses_with(same, lambda user: user is not same)
