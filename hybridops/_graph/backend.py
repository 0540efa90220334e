"""`torch.compile(model, backend="hybridops")`: the passes, in their order."""

import functools
import logging
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from hybridops._base import log
from hybridops._base.graphs import is_tensor, kind_of, nodes_in, outputs_of, value
from hybridops._graph import attention, capture
from hybridops._graph.again import Roles
from hybridops._graph.cuda_graphs.launcher import Launcher
from hybridops._graph.function import Backward, Compiled, is_steady
from hybridops._graph.fusion.calls import is_fusible, runs_kernels
from hybridops._graph.fusion.groups import fuse
from hybridops._graph.passes import arrivals, assembly, pins
from hybridops._graph.passes.batching import batch_casts
from hybridops._graph.passes.canonical import canonicalize
from hybridops._graph.passes.in_place import update_in_place
from hybridops._graph.passes.layout import choose_layouts
from hybridops._graph.passes.partition import ancestors, extract, partition
from hybridops._graph.passes.patterns import apply_patterns
from hybridops._graph.passes.simplify import simplify
from hybridops._graph.program import Program
from hybridops._graph.showing import show
from hybridops._graph.symbols import Symbols
from hybridops._ops.registry import FAMILIES
from hybridops._runtime.override import use_backend

_LOWERINGS = [attention.LOWERING, *(e for family in FAMILIES.values() for e in family.lowerings)]
_PATTERNS = [each for family in FAMILIES.values() for each in family.patterns]
_ANY_STRIDES = {
    operator.getitem,
    *(each for family in FAMILIES.values() for each in family.any_strides),
}


def _takes_any_strides(node: Node) -> bool:
    return kind_of(node) in _ANY_STRIDES or is_fusible(node) or assembly.can_assemble(node)


def _device_of(module: GraphModule) -> torch.device | None:
    """Where kernels would run."""
    tensors = (each.meta.get("example_value") for each in module.graph.nodes)
    devices = {each.device for each in tensors if isinstance(each, Tensor)}
    return max(filter(runs_kernels, devices), key=str, default=None)


def _only_gpu(graph: Graph) -> int:
    """Its index, or -1 unless there is just one. A capture would miss what another GPU does."""
    tensors = (value(each) for each in graph.nodes if is_tensor(each))
    indices = {each.device.index for each in tensors if each.device.type == "cuda"}
    return indices.pop() if len(indices) == 1 else -1


def _finish(title: str, graph: Graph, symbols: Symbols) -> Program:
    show(f"{title}, fused", graph := fuse(graph))
    return Program(graph, symbols.names)


def _backwards(
    whole: Graph, reached: Sequence[frozenset[int]], tangents: int, symbols: Symbols
) -> Callable[[frozenset[int]], Backward]:
    """`reached` has the tangents from which stock gives each input a gradient."""

    @functools.cache
    def backward(missing: frozenset[int]) -> Backward:
        inputs, gradients = whole.find_nodes(op="placeholder"), outputs_of(whole)
        pairs = zip(gradients, reached, strict=True)
        graph = extract(
            inputs,
            list(whole.nodes)[:-1],
            [None if own and own <= missing else e for e, own in pairs],
        )
        arrivals.specialize(graph, tangents, missing)
        saved = graph.find_nodes(op="placeholder")[:-tangents]
        reads = frozenset(place for place, each in enumerate(saved) if each.users)
        return Backward(_finish("backward", graph, symbols), reads)

    return backward


def _compile(
    stock: GraphModule,
    inputs: Sequence[Any],
    graph: Graph,
    signature: capture.Signature,
    device: torch.device,
) -> Compiled:
    show("captured", graph)
    count, symbols = len(inputs), Symbols(graph, len(inputs))
    placeholders = graph.find_nodes(op="placeholder")
    sources = arrivals.sources_of(graph, placeholders[count:])
    reached = [sources.get(each, frozenset()) for each in outputs_of(graph)[1]]
    mutated = {placeholders[place] for place in signature.mutated}
    steady = {placeholders[i]: i for i, each in enumerate(inputs) if is_steady(each)}

    with capture.forecasting(graph):
        for rewrite, *options in (
            (canonicalize, symbols),
            (pins.pin_strides, count, _takes_any_strides),
            (choose_layouts, mutated, assembly.can_assemble),
            (simplify,),
            (apply_patterns, _PATTERNS),
            (pins.separate_outputs,),
        ):
            rewrite(graph, *options)
            show(f"after {rewrite.__name__}", graph)
        needed = ancestors(nodes_in(outputs_of(graph)[1]))
        changing = {each.args[0] for each in graph.nodes if kind_of(each) == "copy_"}
        forward, backward = partition(graph, count, mutated, steady)
        update_in_place(forward)
        for title, each in (("forward", forward), ("backward", backward)):
            assembly.write_in_place(each)
            batch_casts(each)
            show(title, each)

    saved = {each.meta.get("origin") for each in nodes_in(outputs_of(forward)[1])}
    unsaved = (i for i, each in enumerate(inputs) if type(each) is Tensor and each.requires_grad)
    tensors = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
    roles = Roles(
        tensors,
        [place for place in tensors if inputs[place].requires_grad],
        [i for i in tensors if not (inputs[i].is_inference() or i in signature.mutated)],
        [place for place in signature.mutated if placeholders[place] in needed & changing],
        [place for place in unsaved if placeholders[place] not in saved | mutated],
    )
    program = _finish("forward", forward, symbols)
    is_random = any(each.meta.get("is_random") for each in forward.nodes)
    compiled = Compiled(
        stock.forward,
        signature,
        symbols,
        program,
        Launcher(program, inputs, signature.mutated, _only_gpu(graph), is_random),
        _backwards(backward, reached, len(signature.differentiable), symbols),
        torch.empty(0, dtype=torch.float32, device=device),
        [place for node, place in steady.items() if not node.meta["is_saved_by_stock"]],
        roles,
        is_random,
    )
    if signature.differentiable:
        compiled.backward(frozenset())
    return compiled


def compile_graph(stock: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What Dynamo calls for each graph that it captures."""
    if (device := _device_of(stock)) is None:
        return stock.forward
    try:
        attention.drop_empty_masks(stock)
        with use_backend("auto" if device.type == "cuda" else "triton"):
            graph, signature = capture.capture(stock, inputs, _LOWERINGS)
        return _compile(stock, inputs, graph, signature, device)
    except capture.RestartAnalysis:  # Dynamo's way to ask itself for another trace
        raise
    except capture.NotCaptured as reason:
        log.once(f"PyTorch's own ops run a graph, because {reason}")
    except Exception:  # a fault of ours, which need not stop the user's program
        message = "PyTorch's own ops run a graph that hybridops could not compile"
        log.once(f"{message}:\n{traceback.format_exc()}", logging.WARNING)
    return stock.forward
