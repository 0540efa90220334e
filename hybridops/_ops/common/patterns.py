"""What the families' patterns share: ATen's activations, and how a call of ours is amended."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.activations import name_of_call
from hybridops._base.graphs import is_tensor, kind_of, value
from hybridops._base.patterns import Call, Found, Pattern, first_result
from hybridops._dispatch import dispatcher
from hybridops._runtime.torch_private import PLAIN_TENSORS, suggest_memory_format

# For each of ATen's activations: the op of its gradient, and the names of its options.
_ACTIVATIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "relu": ("threshold_backward", ()),
    "hardtanh": ("hardtanh_backward", ("min_val", "max_val")),
    "leaky_relu": ("leaky_relu_backward", ("negative_slope",)),
    **{
        name: (f"{name}_backward", ())
        for name in ("silu", "gelu", "tanh", "sigmoid", "hardswish", "hardsigmoid", "mish")
    },
}
ACTIVATIONS = tuple(_ACTIVATIONS)


def activation_of(node: Node) -> str | None:
    """Our name for one of ACTIVATIONS with its options, if the kernels have it."""
    options = dict(zip(_ACTIVATIONS[kind_of(node)][1], node.args[1:], strict=False))
    return name_of_call(kind_of(node), options | dict(node.kwargs))


def is_gradient_of(gradient: Any, activation: Node) -> bool:
    """Whether it takes a gradient back through that very activation."""
    kind = kind_of(activation)
    if kind_of(gradient) != _ACTIVATIONS[kind][0] or gradient.kwargs != activation.kwargs:
        return False
    saved: Any = (activation,) if kind in ("tanh", "sigmoid") else (activation.args[0],)
    saved += (activation,) * (kind in ("relu", "hardtanh", "leaky_relu"))
    options = {"relu": (0,), "leaky_relu": activation.args[1:] or (0.01,)}.get(
        kind, activation.args[1:]
    )
    return gradient.args[1] in saved and gradient.args[2:][: len(options)] == options


def is_like(node: Any, other: Node) -> bool:
    """Whether it is a tensor with the other's sizes, dtype, device and strides."""
    if not is_tensor(node):
        return False
    a, b = value(node), value(other)
    is_alike = (a.dtype, a.device) == (b.dtype, b.device) and sizes.are_same(a.shape, b.shape)
    return is_alike and sizes.lie_alike(a, b)


def is_readable(*tensors: Any) -> bool:
    """Whether kernels run on the first, and read the others too. Those may be None."""
    x = tensors[0]
    given = [each for each in tensors if each is not None]
    if not all(type(each) in PLAIN_TENSORS and each.device == x.device for each in given):
        return False
    is_known = all(not isinstance(n, torch.SymInt) or n.node.has_hint() for n in x.shape)
    are_floats = all(
        each.dtype in dispatcher.DTYPES and each.layout == torch.strided for each in given
    )
    return is_known and are_floats and 0 not in map(sizes.formula, x.shape) and dispatcher.covers(x)


def suggested_order(x: Tensor) -> Sequence[int]:
    """That of the layout which most of PyTorch's ops on images choose for the input x."""
    is_last = suggest_memory_format(x) != torch.contiguous_format
    return (0, *range(2, x.dim()), 1) if is_last else range(x.dim())


def like_stock(y: Tensor, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """The end of a lowering. The passes drop the cast and the copy if nothing needs them."""
    y = y.to(dtype)
    return y if sizes.lie_alike(y, graphs.in_order(y, order)) else graphs.copy(y, order)


def amend(call: Node, place: Node | None = None, **options: Any) -> None:
    """Gives one of our calls these options. With a `place`, it moves to just before that."""
    call.kwargs = call.kwargs | options
    graphs.evaluate(call)
    for node in (call, *call.users) if place else ():
        place.prepend(node)  # type: ignore[union-attr]
    for node in call.users:
        graphs.evaluate(node)


def can_move(call: Node, place: Node) -> bool:
    """Whether none of its results is used before that place."""
    return not any(user < place for each in call.users for user in each.users)


def cast_first(function: Any, suits: Callable[[Node], bool] = lambda _: True) -> Pattern:
    """For an op that only copies the values of its x: a cast to 16 bits goes before it."""

    def holds(found: Found) -> bool:
        is_narrow = value(found.root).dtype in (torch.bfloat16, torch.float16)
        return bool(is_narrow and graphs.only_user(found.y) and suits(found.call))

    def replace(found: Found) -> None:
        x, dtype = found.call.kwargs["x"], value(found.root).dtype
        amend(found.call, x=graphs.insert(found.call, graphs.cast, x, dtype))
        graphs.replace(found.root, found.y)
        graphs.erase_unused(found.root)

    made = first_result(Call(function, name="call"), "y")
    return Pattern("cast first", Call(graphs.cast, made), holds, replace)
