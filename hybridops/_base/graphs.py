"""Reads and edits a captured graph, and has the few calls in it that are not PyTorch's.

The graph is functional: no call changes its arguments, but for those that `has_effect`. Each node
has a fake tensor as its `value`. The strides of that are only a forecast, so a call must be right
whatever strides it gets. Sizes that are symbolic stand among the arguments as they are.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from hybridops._base import sizes

aten: Any = torch.ops.aten

# Views that give each element a new place, and leave none out.
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"})
PERMUTATIONS = frozenset({"permute", "transpose", "t"})
REARRANGEMENTS = RESHAPES | PERMUTATIONS
CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
# The notes on a node that pass to one that is made for it.
_INHERITED = "checkpoint", "is_backward", "source"


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def copy(x: Tensor, order: Sequence[int]) -> Tensor:
    """A dense one, whose dimensions lie in this order."""
    return in_order(x, order).copy_(x)


def filled(shape: Sequence[int], order: Sequence[int], number: Any, **options: Any) -> Tensor:
    return torch.empty_permuted(shape, [*order], **options).fill_(number)


def pair(first: Tensor, second: Tensor) -> Tensor:
    """A `cat` of two halves along the last dimension, which an expression computes together."""
    return torch.cat((first, second), -1).contiguous()


def window(x: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The view of this shape whose first element is at that place."""
    offset = sum(at * stride for at, stride in zip(start, x.stride(), strict=True))
    return x.as_strided(shape, x.stride(), x.storage_offset() + offset)


def pin(x: Tensor, strides: Sequence[int]) -> Tensor:
    """x with these very strides, at the start of its memory. It is copied only if it must be."""
    if x.storage_offset() == 0:
        if (own := x.stride()) == tuple(strides):
            return x
        if all(n == 1 or a == b for n, a, b in zip(x.shape, own, strides, strict=True)):
            return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def value(node: Any) -> Any:
    return node.meta.get("val")


def arguments(node: Any) -> Any:
    return node.args


def outputs_of(graph: Graph) -> Any:
    return graph.output_node().args[0]


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def kind_of(node: object) -> Any:
    """The name of one of ATen's ops, without its overload; or else the function that is called."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    target: Any = node.target
    if getattr(target, "namespace", None) != "aten":
        return target
    return "reinterpret" if target is aten.view.dtype else target.overloadpacket.__name__


def has_effect(node: Node) -> bool:
    """Whether it must run once, in its place, even if nothing uses its result."""
    return bool(node.meta.get("has_effect"))


def is_view(node: Any) -> bool:
    """Whether its result may share memory with its first argument."""
    if (kind := kind_of(node)) is operator.getitem:
        return is_view(node.args[0])
    if type(kind) is str and node.target.is_view:
        return isinstance(node.args[0], Node)  # and not a number
    return kind in ("_unsafe_view", pin, window)


def root_of(node: Any) -> Node:
    """The node that owns its memory."""
    while is_view(node):
        node = node.args[0]
    assert isinstance(node, Node)
    return node


def readers(node: Node) -> Iterator[Node]:
    """Its users, and in the place of a view the users of that."""
    for user in node.users:
        if is_view(user) and user.args[0] is node:
            yield from readers(user)
        else:
            yield user


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def evaluate(node: Node) -> None:
    """Forecasts its value anew, from those of its arguments."""
    function: Any = aten.reshape if kind_of(node) in ("view", "_unsafe_view") else node.target
    node.meta["val"] = function(*map_arg(node.args, value), **map_arg(node.kwargs, value))


def append(
    graph: Graph, function: Callable[..., Any], args: Any, kwargs: Any, name: str | None = None
) -> Node:
    node = graph.create_node("call_function", function, name=name)
    node.args, node.kwargs = tuple(args), kwargs  # `create_node` would warn of a symbolic size
    return node


def append_copy(graph: Graph, node: Node, copy_of: Callable[[Node], Any]) -> Node:
    """Of a node of another graph, with the copies of its arguments."""
    if node.op == "output":
        return append_output(graph, map_arg(node.args[0], copy_of))
    if node.op != "call_function":
        return graph.node_copy(node, copy_of)
    function: Any = node.target
    made = append(graph, function, *map_arg((node.args, node.kwargs), copy_of), node.name)
    made.meta = dict(node.meta)
    return made


def append_output(graph: Graph, outputs: Any) -> Node:
    end: Node = graph.output(None)
    end.args = (outputs,)
    return end


def insert(
    place: Node, function: Callable[..., Any], *args: Any, like: Any = None, **kwargs: Any
) -> Node:
    """A new call, just before `place`. It is evaluated, unless its value is known to be `like`."""
    with place.graph.inserting_before(place):
        node = append(place.graph, function, args, kwargs)
    node.meta.update({name: place.meta[name] for name in _INHERITED if name in place.meta})
    if like is None:
        evaluate(node)
    else:
        node.meta["val"] = like
    return node


def delay(node: Node, place: Node) -> None:
    """Unless it comes after that place already, it moves there, and its users move with it."""
    if node < place:
        place.append(node)
        for user in tuple(node.users):
            delay(user, node)


def result(node: Node, place: int) -> Node:
    """One of the results of a call that has several."""
    for user in node.users:
        if user.target is operator.getitem and user.args[1] == place:
            return user
    made = insert(node.next, operator.getitem, node, place)
    made.meta.update({name: node.meta.get(name) for name in _INHERITED})
    return made


def in_order(like: Tensor, order: Sequence[int]) -> Tensor:
    """An empty one of its sizes, whose dimensions lie in this order."""
    return torch.empty_permuted(like.shape, [*order], dtype=like.dtype, device=like.device)


def insert_copy(place: Node, x: Node, order: Sequence[int]) -> Node:
    return insert(place, copy, x, tuple(order), like=in_order(value(x), order))


def insert_filled(place: Node, like: Tensor, number: Any) -> Node:
    options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    return insert(
        place, filled, list(like.shape), sizes.order_of(like), number, like=like, **options
    )


def replace(old: Node, new: Node) -> None:
    """The users of `old` get `new`, or a copy if that would not lie in memory as `old` did."""
    if is_tensor(old) and not sizes.lie_alike(value(old), value(new)):
        new = insert_copy(max(old, new).next, new, sizes.order_of(value(old)))
    old.replace_all_uses_with(new)


def erase_unused(*nodes: Node) -> None:
    """These, and then whatever only they have used."""
    waiting, erased = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node.op == "call_function" and not (node in erased or node.users or has_effect(node)):
            waiting += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def summed_dimensions(node: Node) -> tuple[int, ...]:
    """Those of a reduction's input that it runs along."""
    rank, given = value(node.args[0]).dim(), node.args[1] if len(node.args) > 1 else None
    named: Any = given or range(rank)
    return tuple(sorted(each % rank for each in named)) if rank else ()


def side_of(node: Any) -> int | None:
    """0 or 1, if it is that half of the last dimension of a tensor."""
    if getattr(node, "target", None) is not aten.slice.Tensor or len(node.args) != 4:
        return None
    (whole, _, start, _), half = node.args, sizes.formula(value(node).shape[-1])
    is_fixed = type(half) is int and half > 0 and type(start) is int
    if not (is_fixed and sizes.formula(value(whole).shape[-1]) == 2 * half):
        return None
    return {0: 0, half: 1, -half: 1}.get(start)


def permutation_of(node: Any) -> list[int]:
    """For one of PERMUTATIONS: which dimension of its input each of its own is."""
    rank = value(node).dim()
    if kind_of(node) == "permute":
        return [each % rank for each in node.args[1]]
    order, (a, b) = list(range(rank)), node.args[1:] or (0, -1)
    if rank:
        order[a], order[b] = order[b], order[a]
    return order
