"""Gives a graph the plain tensors inside its frozen subclasses, such as quantised weights.

y = linear(x, w)    ->    y = linear(x, Float8Tensor(w.qdata, w.scale))

The subclass then turns that call into PyTorch's ops while it is traced.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from hybridops._base import sizes
from hybridops._base.graphs import nodes_in, outputs_of
from hybridops._runtime.torch_private import PLAIN_TENSORS, tree_leaves, version_of

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def _is_subclass(x: Any) -> bool:
    return isinstance(x, Tensor) and type(x) not in PLAIN_TENSORS


def _can_open(node: Node, x: Any) -> bool:
    """Torch's own subclasses talk to other ranks, or have sizes of their own kind."""
    if not hasattr(x, "__tensor_flatten__") or type(x).__module__.startswith("torch."):
        return False
    example = node.meta["example_value"]
    parts = [getattr(example, name) for name in x.__tensor_flatten__()[0]]
    is_frozen = not (x.requires_grad or any(map(version_of, (example, *parts))))
    return is_frozen and all(not _is_subclass(e) and sizes.are_fixed(*e.shape) for e in parts)


def _open(node: Node, x: Any) -> list[str]:
    """Puts the inputs for its parts in the place of this one, and gives their names."""
    (names, context), kind, layout = x.__tensor_flatten__(), type(x), (x.shape, x.stride())

    def rebuilt(*parts: Tensor) -> Any:
        return kind.__tensor_unflatten__(dict(zip(names, parts, strict=True)), context, *layout)

    graph, example = node.graph, node.meta["example_value"]
    with graph.inserting_before(node):
        parts = [graph.placeholder(f"{node.name}_{name}") for name in names]
    for part, name in zip(parts, names, strict=True):
        part.meta["example_value"] = getattr(example, name)
    with graph.inserting_before(min(node.users, default=graph.output_node())):
        whole = graph.call_function(rebuilt, tuple(parts))
    whole.meta["example_value"] = example
    node.replace_all_uses_with(whole)
    graph.erase_node(node)
    return [*names]


def with_plain_inputs(
    module: GraphModule, inputs: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    """What the compiler makes of the graph. It refuses any subclass that is left."""
    places = [place for place, each in enumerate(inputs) if _is_subclass(each)]
    given = module.graph.find_nodes(op="placeholder")
    results = [each.meta.get("example_value") for each in nodes_in(outputs_of(module.graph))]
    can_open = all(_can_open(given[place], inputs[place]) for place in places)
    if not (places and can_open) or any(map(_is_subclass, tree_leaves(results))):
        return compiler(module, inputs)
    graph = copy.deepcopy(module.graph)
    given = graph.find_nodes(op="placeholder")
    names = {place: _open(given[place], inputs[place]) for place in reversed(places)}

    def opened(inputs: Sequence[Any]) -> list[Any]:
        plain = list(inputs)
        for place, own in names.items():
            plain[place : place + 1] = [getattr(inputs[place], name) for name in own]
        return plain

    return Opened(compiler(GraphModule(module, graph), opened(inputs)), opened)


class Opened:
    def __init__(self, compiled: Any, opened: Callable[[Sequence[Any]], list[Any]]) -> None:
        self.parts = getattr(compiled, "parts", [compiled])
        self._compiled, self._opened = compiled, opened

    def __call__(self, *inputs: Any) -> Any:
        return self._compiled(*self._opened(inputs))
