"""From Dynamo's graph to one ATen graph of both directions, by AOTAutograd."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._guards import detect_fake_mode
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch._subclasses import fake_tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import CheckpointPolicy

from hybridops._base import sizes
from hybridops._base.graphs import aten, outputs_of, value
from hybridops._base.patterns import Lowering
from hybridops._base.tensors import empty_in_layout, is_strided, leans_channels_last
from hybridops._graph.decompositions import DECOMPOSITIONS
from hybridops._runtime.override import use_backend
from hybridops._runtime.torch_private import (
    PLAIN_TENSORS,
    is_fake,
    share_memory,
    suggest_memory_format,
    without_autocast,
)

_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
_NO_SETTINGS = (
    *(torch.amp._enter_autocast, torch.amp._exit_autocast),  # type: ignore[attr-defined]
    *(torch._C._set_grad_enabled, torch._C._log_api_usage_once),
)
_NEEDING_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
print_formula: Callable[[Any], str] = PythonPrinter().doprint
# A checkpoint around the call would count the fake tensors that are saved meanwhile.
unseen_by_hooks = _disable_saved_tensors_hooks_during_tracing


def _compare_with_text(_: Any, __: Any, other: Any) -> Any:
    """With None, Dynamo goes on as usual."""
    is_text = isinstance(other, ConstantVariable) and isinstance(other.value, str)
    return ConstantVariable.create(False) if is_text else None


# An older Dynamo gives up all frames around `x == "text"`, and then meets its limits inside them.
if torch.__version__ < "2.14" and not hasattr(TensorVariable, "method___eq__"):
    TensorVariable.method___eq__ = _compare_with_text  # type: ignore[attr-defined]


class NotCaptured(Exception):
    """No program can do what this graph does, so it runs as Dynamo has left it."""


class Alias(NamedTuple):
    """An output that is a view, of an input or of another output. Its `base` is a place among the
    inputs followed by the outputs. The graph gives its sizes, strides and offset; or None, if it is
    the base itself.
    """

    base: int
    requires_grad: bool


class Signature(NamedTuple):
    """The forward outputs are the next values of the inputs that are `updated` under autograd, then
    so many `results`, and then the tensors of which some results are views.
    """

    results: int
    updated: Sequence[int]
    # All inputs that change in place. Autograd counts some of the changes, and not the others.
    mutated: frozenset[int]
    counted: frozenset[int]
    hidden: frozenset[int]
    aliases: dict[int, Alias]
    # The outputs that have a gradient, in the order of the graph's tangents.
    differentiable: Sequence[int]
    # If the graph leaves gradients switched on or off.
    grad_mode: bool | None


def _dtypes_in(values: Any) -> list[torch.dtype]:
    return [each.dtype for each in tree_leaves(values) if isinstance(each, Tensor)]


def _blank(x: Tensor) -> Tensor:
    """An op on x itself could bring a view of it up to date, where no trace would see that."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _lower(lowering: Lowering, node: Node) -> Callable[..., Any]:
    function: Any = node.target
    stock = node.meta["example_value"]
    expected = _dtypes_in(map_arg((node.args, node.kwargs), lambda e: e.meta.get("example_value")))

    def lowered(*args: Any, **kwargs: Any) -> Any:
        like = stock
        # Dynamo misses autocast's cast before a resize, and so the dtypes of all that follows.
        if function is F.interpolate or _dtypes_in((args, kwargs)) != expected:
            with disable_proxy_modes_tracing():
                blank = tree_map_only(Tensor, _blank, (args, kwargs))
                dtype = function(*blank[0], **blank[1]).dtype
                like = torch.empty_strided(
                    stock.shape, stock.stride(), dtype=dtype, device=stock.device
                )
        y = lowering.lower(like, *args, **kwargs)
        return function(*args, **kwargs) if y is None else y

    return lowered


def _lowered(
    module: GraphModule, lowerings: Sequence[Lowering], is_top: bool = True
) -> GraphModule:
    """A copy. Its children are the bodies of checkpoints and of autograd Functions."""
    graph, table = copy.deepcopy(module.graph), {f: e for e in lowerings for f in e.functions}
    for place, node in enumerate(graph.nodes):
        stock = node.meta.get("example_value")
        node.meta["custom"] = {"source": place if is_top else None}  # AOTAutograd passes it on
        if node.op == "call_function" and node.target in table and isinstance(stock, Tensor):
            node.target = _lower(table[node.target], node)
    made = GraphModule(module, graph)
    made.meta.update(module.meta)
    for name, child in made.named_children():
        if isinstance(child, GraphModule):
            setattr(made, name, _lowered(child, lowerings, False))
    return made


def spell_out_scans(stock: GraphModule) -> None:
    """Torch's op for a scan has a wrong gradient where its results depend on each other, as in a
    linear recurrence. Code may choose it only because it is traced. Plain ops can also be fused.
    """
    for module in (each for each in stock.modules() if isinstance(each, GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=associative_scan_op):
            node.target = _scan
            module.recompile()


def _scan(combine: Callable[..., Any], leaves: Sequence[Tensor], others: Sequence[Any]) -> Any:
    """`combine` was traced for one step, and `others` are what it has closed over."""
    steps = torch.vmap(lambda *pairs: combine(*pairs, *others))
    return tuple(generic_associative_scan(steps, leaves))


def _resize(op: Any, x: Tensor, size: Any, *options: Any) -> Any:
    *flags, factors = options
    y = op(x, upsample_compute_output_size(x.shape, size, factors), *flags, *factors or ())
    # For few channels, torch's forecast has another layout than its kernel gives.
    return y.contiguous(memory_format=suggest_memory_format(x))


def _resize_backward(gradient: Tensor, _: Any, shape: Any, *options: Any, **named: Any) -> Tensor:
    """Torch's own forecast takes no symbolic size."""
    return empty_in_layout(gradient, shape, gradient.dim() > 3 and leans_channels_last(gradient))


@contextlib.contextmanager
def _keeping_resizes() -> Iterator[None]:
    """Torch would trace them as gathers, for Inductor to fuse. Their own kernels are far faster."""
    known = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    names = [name for space, _, name in known if space == "aten" and "upsample_" in name]
    packets = [getattr(aten, each[:-4]) for each in names if each.endswith(".vec")]
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    backwards = [getattr(aten, each).default for each in names if each.endswith("_backward")]
    forwards = [op for each in packets for op in (each.default, each.vec)]
    before = {op: op.py_kernels for op in (*forwards, *backwards)}
    try:
        for op, kernels in before.items():
            op.py_kernels = {key: each for key, each in kernels.items() if key not in keys}
            op._dispatch_cache.clear()
        for each in packets:
            each.vec.py_kernels |= dict.fromkeys(keys, functools.partial(_resize, each.default))
        for op in backwards:
            op.py_kernels.setdefault(torch._C.DispatchKey.Meta, _resize_backward)
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()


def _draws(node: Node) -> bool:
    """Whether it takes numbers from a generator. Attention does only for its dropout."""
    target: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    given: Any = dict(
        zip((each.name for each in target._schema.arguments), node.args, strict=False)
    )
    return "attention" not in target.name() or bool((given | node.kwargs).get("dropout_p"))


@contextlib.contextmanager
def _keeping_effects() -> Iterator[None]:
    """Torch would drop a draw that is not used, and all later ones would then give other numbers.

    It would also drop the check that raises for a singular matrix.
    """
    usual: Any = Node.is_impure

    def is_impure(node: Node, *args: Any, **kwargs: Any) -> bool:
        is_check = node.target is aten._linalg_check_errors.default
        return bool(is_check or _draws(node) or usual(node, *args, **kwargs))

    with mock.patch.object(Node, "is_impure", is_impure):
        yield


def _annotate(node: Node, module: GraphModule, has_backward: bool) -> None:
    """Leaves only what the passes read, under our names."""
    notes, schema, is_random = node.meta, getattr(node.target, "_schema", None), _draws(node)
    tag = notes.get("partitioner_tag")
    is_backward = has_backward and tag in ("is_backward", "must_be_in_backward")
    changes = bool(schema and (schema.is_mutable or not schema.returns))
    if changes and is_backward and schema and schema.is_mutable:
        raise NotCaptured("its backward changes a tensor in place")
    node.meta = {"val": notes.get("val"), "is_backward": is_backward}
    node.meta["has_effect"] = (changes or is_random) and not is_backward
    node.meta["is_random"] = is_random
    node.meta["source"] = notes.get("custom", {}).get("source")
    if notes.get("recompute") in _RECOMPUTED and not is_backward:
        node.meta["checkpoint"] = 1 + notes.get("ac_graph_id", 0)
    if node.op == "get_attr":
        node.meta["constant"] = functools.reduce(getattr, str(node.target).split("."), module)


def _aliases(
    stock: GraphModule, metadata: Any, outputs: list[Any], tensors: Sequence[Any]
) -> dict[int, Alias]:
    """Also puts the geometry of each in its place among the outputs."""
    found, first, inputs = {}, len(metadata.mutated_inp_runtime_indices), len(tensors)
    given = [each.meta.get("example_value") for each in stock.graph.find_nodes(op="placeholder")]
    starts = {
        "is_input": 0,
        "alias_of_input": 0,
        "alias_of_intermediate_base_is_user_output": inputs + first,
        "alias_of_intermediate": inputs + first + metadata.num_outputs,
        "alias_of_intermediate_save_as_output": inputs + first + metadata.num_outputs,
    }
    changed = [x for x, each in zip(given, metadata.input_info, strict=True) if each.mutates_data]
    for number, output in enumerate(metadata.output_info):
        if (start := starts.get(output.output_type.name)) is None:
            made = map_arg(outputs_of(stock.graph)[number], lambda e: e.meta.get("example_value"))
            if isinstance(made, Tensor) and any(share_memory(made, x) for x in changed):
                raise NotCaptured("it returns a piece of an input that it changes in place")
            continue
        found[first + number] = Alias(place := start + output.base_idx, output.requires_grad)
        if place < inputs:  # only Dynamo has seen the input change in place
            view, base = outputs_of(stock.graph)[number].meta["example_value"], given[place]
            if not sizes.lie_alike(base, tensors[place]):  # Dynamo's forecast before a cut was off
                view, base = results_of(stock, tensors, ())[number], tensors[place]
        else:
            view, base = value(outputs[first + number]), value(outputs[place - inputs])
        if view.dtype != base.dtype or view.is_conj() or view.is_neg():
            raise NotCaptured("it returns a view that reads its base in another way")
        geometry = [*view.shape], [*view.stride()], view.storage_offset() - base.storage_offset()
        outputs[first + number] = None if output.output_type.name == "is_input" else geometry
    # A base may be a view itself, and must then be made first.
    return dict(sorted(found.items(), key=lambda each: each[1].base - inputs in found))


def _writes_past_autograd(node: Node) -> bool:
    """Backward would then read the new values, which no graph can say."""
    is_read = getattr(node.target, "__name__", "") == "_get_data_attr"
    if not (is_read or node.target is Tensor.set_):
        return False
    source: Any = node.args[0]
    is_written = not is_read or node.meta["example_value"]._version > 0
    return bool(is_written and source.meta["example_value"].requires_grad)


def _check_effects(graph: Graph, inputs: int) -> None:
    """Forward runs them all, so none may need a tangent."""
    late = set(graph.find_nodes(op="placeholder")[inputs:])
    for node in (each for each in graph.nodes if not late.isdisjoint(each.all_input_nodes)):
        if node.meta["has_effect"]:
            raise NotCaptured("its backward has an effect, such as a random draw")
        late.add(node)


def capture(
    stock: GraphModule, inputs: Sequence[Any], lowerings: Sequence[Lowering]
) -> tuple[Graph, Signature]:
    """The graph takes the inputs and then the tangents. It gives the list of its forward outputs,
    and then that of the inputs' gradients.
    """
    for each in inputs:
        if isinstance(each, Tensor) and not (type(each) in PLAIN_TENSORS and is_strided(each)):
            raise NotCaptured(f"it takes a {type(each).__name__} that is not plain memory")
        if isinstance(each, Tensor) and (each.is_neg() or each.is_conj()):
            raise NotCaptured("it takes a lazy negation or conjugate")
    if any(map(_writes_past_autograd, stock.graph.nodes)):
        raise NotCaptured("it writes to the `data` of a tensor that has a gradient")
    options: dict[str, Any] = {
        "decompositions": DECOMPOSITIONS,
        "keep_inference_input_mutations": True,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        stack.enter_context(_keeping_resizes())
        stack.enter_context(_keeping_effects())
        try:
            joint = aot_export_joint_with_descriptors(
                stack, _lowered(stock, lowerings), tuple(inputs), **options
            )
        except _NEEDING_VALUES:
            raise NotCaptured("its backward looks at a tensor's values") from None
    graph, metadata = joint.graph_module.graph, joint._aot_state.fw_metadata

    given = [each.meta["desc"] for each in graph.find_nodes(op="placeholder")]
    tangents = [each for each in given if isinstance(each, descriptors.TangentAOTInput)]
    if given != [*map(descriptors.PlainAOTInput, range(len(inputs))), *tangents]:
        raise NotCaptured(
            "it changes an input that shares memory, or has effects that keep an order"
        )
    changes, updated = metadata.input_info, metadata.mutated_inp_runtime_indices
    if any(each.mutates_metadata or each.mutates_storage_metadata for each in changes):
        raise NotCaptured("it changes the sizes or the memory of an input in place")
    if any(inputs[place].is_leaf and inputs[place].requires_grad for place in updated):
        raise NotCaptured("it changes a weight in place, as an embedding with `max_norm` does")

    end = graph.output_node()
    described, made = end.meta["desc"], list(outputs_of(graph))
    count = len(updated) + metadata.num_outputs + metadata.num_intermediate_bases
    outputs, gradients = made[:count], made[count:]
    mutated = frozenset(place for place, each in enumerate(changes) if each.mutates_data)
    hidden = frozenset(place for place in mutated if changes[place].mutations_hidden_from_autograd)
    signature = Signature(
        metadata.num_outputs,
        updated,
        mutated,
        mutated - hidden,
        hidden,
        _aliases(stock, metadata, outputs, inputs),
        [described.index(each.output) for each in tangents],
        metadata.grad_enabled_mutation,
    )
    end.args = ((outputs, gradients),)
    for node in graph.nodes:
        _annotate(node, joint.graph_module, bool(tangents))
    _check_effects(graph, len(inputs))
    graph.set_codegen(torch.fx.graph.CodeGen())
    return graph, signature


@contextlib.contextmanager
def forecasting(graph: Graph) -> Iterator[None]:
    """Meanwhile ops give fake tensors. A pass may look at any size, and that adds no guard."""
    mode: Any = detect_fake_mode([each.meta.get("val") for each in graph.nodes])
    guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, guards, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        yield


def results_of(stock: GraphModule, inputs: Sequence[Any], lowerings: Sequence[Lowering]) -> Any:
    """As fake tensors, with the dtypes and the strides that a program gives them."""
    mode: Any = detect_fake_mode(inputs)
    fakes = [x if is_fake(x) or not isinstance(x, Tensor) else mode.from_tensor(x) for x in inputs]
    setting = "auto" if any(getattr(x, "is_cuda", False) for x in inputs) else "triton"
    with mode, enable_python_dispatcher(), _keeping_resizes(), use_backend(setting):
        found = _lowered(stock, lowerings)(*fakes)
    torch.clear_autocast_cache()
    return found


def is_setting(node: Node) -> bool:
    """Whether it enters or leaves a context manager, but for autocast and the mode of gradients."""
    examples = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    return node.target not in _NO_SETTINGS and all(each is None for each in examples)
