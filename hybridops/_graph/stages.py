"""From Dynamo's graph to those of a forward and a backward: the passes, in their order."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from hybridops._base import sizes
from hybridops._base.graphs import evaluate, is_tensor, kind_of, nodes_in, outputs_of, value
from hybridops._dispatch import precompile
from hybridops._graph import capture
from hybridops._graph.again import Roles
from hybridops._graph.function import is_steady
from hybridops._graph.fusion.calls import is_fusible
from hybridops._graph.fusion.groups import fuse
from hybridops._graph.passes import arrivals, assembly, pins
from hybridops._graph.passes.batching import batch_casts
from hybridops._graph.passes.canonical import canonicalize
from hybridops._graph.passes.convolutions import pin_convolutions
from hybridops._graph.passes.float8 import quantize_in_kernels
from hybridops._graph.passes.in_place import scatter_in_place, update_in_place
from hybridops._graph.passes.layout import choose_layouts
from hybridops._graph.passes.pairs import pair_halves
from hybridops._graph.passes.partition import ancestors, extract, partition
from hybridops._graph.passes.patterns import apply_patterns, replace_torchs_ops
from hybridops._graph.passes.pieces import join_gradients
from hybridops._graph.passes.reshapes import shorten_reshapes
from hybridops._graph.passes.simplify import simplify
from hybridops._graph.passes.stacking import stack_formulas
from hybridops._graph.rewrites import attention, written_attention
from hybridops._graph.showing import show
from hybridops._graph.symbols import Symbols
from hybridops._ops.registry import FAMILIES
from hybridops._runtime import override

LOWERINGS = [
    *attention.LOWERINGS,
    *written_attention.LOWERINGS,
    *(e for family in FAMILIES.values() for e in family.lowerings),
]
_PATTERNS = [each for family in FAMILIES.values() for each in family.patterns]
_ANY_STRIDES = {
    operator.getitem,
    *("cat", "constant_pad_nd"),
    *(each for family in FAMILIES.values() for each in family.any_strides),
}
_SLICE_READERS = {each for family in FAMILIES.values() for each in family.read_slices}


class Built(NamedTuple):
    """All that the passes make of one graph.

    `backward` is for the usual case, in which every gradient arrives, and `general()` gives the
    graph from which that for any other case is made. `reached` has, for each input, the tangents
    from which stock gives it a gradient.
    """

    signature: capture.Signature
    symbols: Symbols
    forward: Graph
    backward: Graph | None
    general: Callable[[], Graph]
    reached: Sequence[frozenset[int]]
    roles: Roles
    # The inputs that are saved only because autograd forbids changing them.
    steady: Sequence[int]
    gpu: int
    is_random: bool

    def backward_without(self, missing: frozenset[int]) -> Graph:
        if self.backward and not missing:
            return self.backward
        whole = self.general()
        pairs = zip(outputs_of(whole), self.reached, strict=True)
        graph = extract(
            whole.find_nodes(op="placeholder"),
            list(whole.nodes)[:-1],
            [None if own and own <= missing else each for each, own in pairs],
        )
        arrivals.specialize(graph, len(self.signature.differentiable), missing)
        return _fused("backward", graph)


def _takes_any_strides(node: Node) -> bool:
    return kind_of(node) in _ANY_STRIDES or is_fusible(node) or assembly.can_assemble(node)


def _only_gpu(graph: Graph) -> int:
    """Its index, or -1 unless there is just one. A capture would miss what another GPU does."""
    tensors = (value(each) for each in graph.nodes if is_tensor(each))
    indices = {each.device.index for each in tensors if each.device.type == "cuda"}
    return indices.pop() if len(indices) == 1 else -1


def _fused(title: str, graph: Graph) -> Graph:
    scatter_in_place(graph := fuse(graph))
    shorten_reshapes(graph)
    show(f"{title}, fused", graph)
    return graph


def _order_kernels(graph: Graph, setting: str) -> None:
    """The workers compile those of the families' ops while the later passes run."""
    with precompile.announcing(setting):
        for node in graph.nodes:
            given = (value(each) for each in node.all_input_nodes if is_tensor(each))
            if "setting" in node.kwargs and all(sizes.are_fixed(*x.shape) for x in given):
                forecast = value(node)
                evaluate(node)
                node.meta["val"] = forecast


def _roles(inputs: Sequence[Any], mutated: frozenset[int], consulted: Any, saved: Any) -> Roles:
    tensors = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
    wanting = [place for place in tensors if inputs[place].requires_grad]
    activations = (place for place in wanting if not isinstance(inputs[place], nn.Parameter))
    return Roles(
        tensors,
        wanting,
        [place for place in tensors if not (inputs[place].is_inference() or place in mutated)],
        consulted,
        [place for place in activations if place not in saved | mutated],
    )


def build(stock: GraphModule, inputs: Sequence[Any], device: torch.device) -> Built:
    setting = override.backend()
    with override.use_backend("auto" if device.type == "cuda" else "triton"):
        graph, signature = capture.capture(stock, inputs, LOWERINGS)
    show("captured", graph)
    count, symbols = len(inputs), Symbols(graph, len(inputs))
    placeholders = graph.find_nodes(op="placeholder")
    sources = arrivals.sources_of(graph, placeholders[count:])
    reached = [sources.get(each, frozenset()) for each in outputs_of(graph)[1]]
    mutated = {placeholders[place] for place in signature.mutated}
    steady = {placeholders[i]: i for i, each in enumerate(inputs) if is_steady(each)}
    parameters = {placeholders[i] for i, x in enumerate(inputs) if isinstance(x, nn.Parameter)}

    with capture.forecasting(graph):
        for rewrite, *options in (
            (canonicalize, symbols),
            (pair_halves,),
            (join_gradients,),
            (quantize_in_kernels,),
            (replace_torchs_ops, _PATTERNS),
            (pins.pin_strides, count, _takes_any_strides),
            (pin_convolutions,),
            (choose_layouts, mutated, assembly.can_assemble),
            (simplify,),
            (apply_patterns, _PATTERNS),
            (stack_formulas, mutated),
            (pins.separate_outputs,),
        ):
            rewrite(graph, *options)
            show(f"after {rewrite.__name__}", graph)
        if device.type == "cuda" and setting != "torch":
            _order_kernels(graph, setting)
        needed = ancestors(nodes_in(outputs_of(graph)[1]))
        changing = {each.args[0] for each in graph.nodes if kind_of(each) == "copy_"}
        forward, backward = partition(graph, count, mutated, steady, parameters)
        update_in_place(forward)
        for title, each in (("forward", forward), ("backward", backward)):
            assembly.write_in_place(each, _SLICE_READERS)
            batch_casts(each)
            show(title, each)

    origins = {each.meta.get("origin") for each in nodes_in(outputs_of(forward)[1])}
    saved = {place for place, each in enumerate(placeholders) if each in origins}
    consulted = [place for place in signature.mutated if placeholders[place] in needed & changing]
    built = Built(
        signature,
        symbols,
        _fused("forward", forward),
        None,
        lambda: backward,
        reached,
        _roles(inputs, signature.mutated, consulted, saved),
        [place for node, place in steady.items() if not node.meta["is_saved_by_stock"]],
        _only_gpu(graph),
        any(each.meta.get("is_random") for each in forward.nodes),
    )
    usual = built.backward_without(frozenset()) if signature.differentiable else None
    return built._replace(backward=usual)
