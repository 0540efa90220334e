"""`torch.compile(model, backend="hybridops")`, which `patch` calls too."""

import functools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from hybridops._base import log
from hybridops._graph import capture, stages, stored
from hybridops._graph.cuda_graphs.launcher import Launcher
from hybridops._graph.function import Backward, Compiled
from hybridops._graph.fusion.calls import runs_kernels
from hybridops._graph.program import Program
from hybridops._graph.rewrites import (
    attention,
    cuts,
    heads,
    masks,
    projections,
    subclasses,
    written_attention,
)


def tensors_of(module: GraphModule) -> Iterator[Tensor]:
    """The fake ones of Dynamo's graph, on a device where kernels run."""
    found = (each.meta.get("example_value") for each in module.graph.nodes)
    return (each for each in found if isinstance(each, Tensor) and runs_kernels(each.device))


def _compile(stock: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if (device := max({each.device for each in tensors_of(stock)}, key=str, default=None)) is None:
        return stock.forward
    built = stored.fetch(stock, inputs, device, lambda: stages.build(stock, inputs, device))
    signature, names = built.signature, built.symbols.names

    @functools.cache
    def backward(missing: frozenset[int]) -> Backward:
        graph = built.backward_without(missing)
        saved = graph.find_nodes(op="placeholder")[: -len(signature.differentiable)]
        reads = frozenset(place for place, each in enumerate(saved) if each.users)
        return Backward(Program(graph, names), reads)

    program = Program(built.forward, names)
    return Compiled(
        stock,
        signature,
        built.symbols,
        program,
        Launcher(program, inputs, signature.mutated, built.gpu, built.is_random),
        backward,
        torch.empty(0, dtype=torch.float32, device=device),
        built.steady,
        built.roles,
        built.is_random,
    )


def _compile_in_pieces(
    stock: GraphModule, inputs: Sequence[Any], bucket_bytes: int | None
) -> Callable[..., Any]:
    masks.drop_masks(stock)
    if masks.may_draw_otherwise(stock):
        raise capture.NotCaptured("a mask that it builds might change attention's dropout")
    cuts.drop_idle_dropout(stock)
    attention.drop_copies(stock)
    attention.group_heads(stock)
    written_attention.fuse_attention(stock)
    projections.join_projections(stock)
    heads.fuse_heads(stock)
    if (pieces := cuts.cut(stock, bucket_bytes)) is None:
        return _compile(stock, inputs)
    return cuts.Pieces(pieces, inputs, _compile, stages.LOWERINGS)


def compile_or_raise(
    stock: GraphModule, inputs: Sequence[Any], bucket_bytes: int | None = None
) -> Callable[..., Any]:
    """With `bucket_bytes`, the gradients of about so many bytes of parameters arrive together."""
    capture.spell_out_scans(stock)
    try:
        compiler = functools.partial(_compile_in_pieces, bucket_bytes=bucket_bytes)
        with capture.unseen_by_hooks():
            return subclasses.with_plain_inputs(stock, inputs, compiler)
    except (capture.RestartAnalysis, capture.NotCaptured):  # Dynamo asks itself for another trace
        raise
    except Exception as error:  # a fault of ours, which need not stop the user's program
        message = "PyTorch's own ops run a graph that hybridops could not compile"
        log.once(f"{message}:\n{traceback.format_exc()}", logging.WARNING)
        raise capture.NotCaptured(f"hybridops failed on it with {error!r}") from None


def compile_graph(stock: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What Dynamo calls for each graph that it captures."""
    try:
        return compile_or_raise(stock, inputs)
    except capture.NotCaptured as reason:
        log.once(f"PyTorch's own ops run a graph, because {reason}")
    return stock.forward
