"""Cuts Dynamo's graph into pieces, each of which becomes one node of autograd's.

    h = first(x)                h = first(x)
    y = head(h)         ->      ------------
    return y, h                 y = head(h)

The gradient of `h` now holds the head's share, as in stock. Under DDP there is also a cut after
each bucket of parameters, so that its all-reduce starts while backward goes on. A call that is
marked `runs_eagerly` is a piece of its own, which is not compiled, and another may be marked
`starts_a_piece`.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.passes.split_module import split_module

from hybridops._base.graphs import nodes_in, outputs_of
from hybridops._base.patterns import Lowering
from hybridops._graph import capture
from hybridops._graph.rewrites.nodes import example_of
from hybridops._graph.symbols import SYMBOLIC
from hybridops._runtime.torch_private import tree_leaves


def _wanting(node: Node) -> list[Tensor]:
    return [x for x in tree_leaves(example_of(node)) if isinstance(x, Tensor) and x.requires_grad]


def _passing_gradients(calls: Sequence[Node], returned: Sequence[Node]) -> set[Node]:
    """Those that backward may come through."""
    found = {each for each in returned if _wanting(each)}
    for node in reversed(calls):
        is_in_place = any(example_of(each) is example_of(node) for each in node.all_input_nodes)
        is_read = not found.isdisjoint(node.users)
        if node.target is operator.setitem or (_wanting(node) and (is_in_place or is_read)):
            found.add(node)
    return found


def _readers_of_features(calls: Sequence[Node], returned: Sequence[Node]) -> Iterator[Node]:
    """A call in place, and one that does nothing, give the very tensor that they take."""
    features = {id(x) for each in returned for x in _wanting(each)}
    passing, made_here = _passing_gradients(calls, returned), set[int]()
    for node in calls:
        own = {id(x) for x in _wanting(node)}
        read = {id(example_of(each)) for each in node.all_input_nodes}
        if node in passing and (read - own) & features & made_here:
            made_here.clear()
            yield node
        if isinstance(example_of(node), Tensor):
            made_here |= own - read


def _starts_of_buckets(calls: Sequence[Node], bucket_bytes: int) -> Iterator[Node]:
    """DDP fills them from the last layer backwards. A cut lies just before a matrix's reader."""
    filled = 0
    for node in reversed(calls[1:]):
        given = (example_of(each) for each in node.all_input_nodes if each.op == "placeholder")
        weights = [x for x in given if isinstance(x, nn.Parameter) and x.requires_grad]
        filled += sum(x.numel() * x.itemsize for x in weights)
        if filled >= bucket_bytes and any(x.dim() > 1 for x in weights):
            filled = 0
            yield node


def is_inside_a_context(node: Node) -> bool:
    """The pieces get autocast and the mode of gradients anew, but no other setting."""
    settings = [e for e in node.graph.nodes if e.op.startswith("call") and capture.is_setting(e)]
    return bool(settings) and settings[0] < node <= settings[-1]


def _runs_eagerly(node: Node) -> bool:
    return bool(node.meta.get("runs_eagerly"))


def _picks_eager_result(node: Node) -> bool:
    return node.target is operator.getitem and any(map(_runs_eagerly, node.all_input_nodes))


def _unpack_tuples(graph: Graph, numbers: dict[Node, int]) -> None:
    """Only tensors and numbers may pass a cut, so a later piece builds a tuple anew."""

    def add(place: Node, number: int, example: Any, function: Any, *args: Any) -> Node:
        with graph.inserting_before(place):
            made = graph.call_function(function, args)
        made.meta["example_value"], numbers[made] = example, number
        return made

    for node in [each for each in graph.nodes if isinstance(example_of(each), tuple | list)]:
        whole, own, after = example_of(node), numbers[node], node.next
        if later := [each for each in node.users if numbers[each] > own]:
            items = [
                each if type(each) is int else add(after, own, each, operator.getitem, node, place)
                for place, each in enumerate(whole)
            ]
            for user in later:
                user.replace_input_with(node, add(user, numbers[user], whole, type(whole), items))


def _name_each_tensor_once(graph: Graph, numbers: dict[Node, int]) -> bool:
    """A call that does nothing gives the very tensor that it takes, and so must its piece."""
    names: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(example_of(node), Tensor) and node.op != "placeholder":
            names.setdefault(id(example_of(node)), []).append(node)
    for user in graph.nodes:
        for node in user.all_input_nodes:
            same = [e for e in names.get(id(example_of(node)), ()) if numbers[e] < numbers[user]]
            if same and numbers[node] < numbers[user]:
                user.replace_input_with(node, same[-1])
    returned = nodes_in(outputs_of(graph))
    return len(set(returned)) < len(returned)


def drop_idle_dropout(stock: GraphModule) -> None:
    """It gives the tensor that it takes, but a trace would give a copy."""
    for node in stock.graph.find_nodes(op="call_function", target=F.dropout):
        options = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        if options.get("p") == 0 or options.get("training") is False:
            node.replace_all_uses_with(options["input"])
            stock.graph.erase_node(node)
    stock.recompile()


def cut(stock: GraphModule, bucket_bytes: int | None) -> GraphModule | None:
    """A graph that calls the pieces in turn, or None if it is one piece."""
    calls = [each for each in stock.graph.nodes if each.op.startswith("call")]
    starts = set(_readers_of_features(calls, nodes_in(outputs_of(stock.graph))))
    if any(map(is_inside_a_context, starts)):
        raise capture.NotCaptured("it returns a feature from inside a context manager")
    for node in _starts_of_buckets(calls, bucket_bytes) if bucket_bytes else ():
        if not is_inside_a_context(node):
            starts.add(node)
    starts.update(e for e in calls if _runs_eagerly(e) or e.meta.get("starts_a_piece"))
    others = (each for each in calls if not _picks_eager_result(each))
    starts.update(node for before, node in itertools.pairwise(others) if _runs_eagerly(before))
    numbers, number = {}, 0
    for node in stock.graph.nodes:
        numbers[node] = number = number + (node in starts or node.op == "output")
    if not (_name_each_tensor_once(stock.graph, numbers) or starts):
        return None
    _unpack_tuples(stock.graph, numbers)
    return split_module(stock, stock, numbers.__getitem__, keep_original_order=True)


def _return_a_tuple(piece: GraphModule) -> bool:
    """As AOTAutograd needs. Tells whether it has returned a single value."""
    given = outputs_of(piece.graph)
    piece.graph.output_node().args = (tuple(nodes_in(given)),)
    piece.recompile()
    return isinstance(given, Node)


class Pieces:
    """Compiles each piece for the fake tensors that those before it give, and runs them all."""

    def __init__(
        self,
        whole: GraphModule,
        inputs: Sequence[Any],
        compile_piece: Callable[[GraphModule, Sequence[Any]], Callable[..., Any]],
        lowerings: Sequence[Lowering],
    ) -> None:
        self.parts: list[Callable[..., Any]] = []
        values = dict(zip(whole.graph.find_nodes(op="placeholder"), inputs, strict=True))
        last = whole.graph.find_nodes(op="call_module")[-1]
        for node in whole.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(whole, node.target)
            elif node.op == "call_function":  # it picks one of a piece's results
                values[node] = node.target(*map_arg(node.args, values.__getitem__))
            elif node.op == "call_module":
                piece, given = getattr(whole, node.target), [*map(values.get, node.args)]
                if not all(isinstance(each, (Tensor, int, *SYMBOLIC)) for each in given):
                    raise capture.NotCaptured("an object would have to pass a cut in it")
                is_single, grad_mode = _return_a_tuple(piece), torch.is_grad_enabled()
                is_eager = any(map(_runs_eagerly, piece.graph.nodes))
                self.parts.append(piece if is_eager else compile_piece(piece, given))
                torch.set_grad_enabled(grad_mode)
                found = () if node is last else capture.results_of(piece, given, lowerings)
                values[node] = found[0] if is_single and found else found
                node.op, node.target = "call_function", _caller(self.parts[-1], is_single)
            if node is last:
                break
        whole.recompile()
        self._whole = whole

    def __call__(self, *inputs: Any) -> Any:
        return self._whole.forward(*inputs)


def _caller(part: Callable[..., Any], is_single: bool) -> Callable[..., Any]:
    part = part.forward if isinstance(part, GraphModule) else part

    def piece(*inputs: Any) -> Any:
        return part(*inputs)[0] if is_single else part(*inputs)

    return piece
