"""A depthwise 1-D convolution as our op, with the cut that makes it causal and an activation.

y = silu(depthwise(x, padding=3)[..., :length])    ->    y = depthwise(x, causal, "silu")
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import kind_of, only_user, value
from hybridops._base.patterns import Call, Found, Lowering, Pattern, first_result
from hybridops._ops.common import patterns
from hybridops._ops.common.patterns import amend
from hybridops._ops.depthwise import op

FORWARD, BACKWARD = op.depthwise.forward.function, op.depthwise.backward.function
_CONVOLUTION = first_result(Call(FORWARD, name="convolution"), name="y")
# Wider windows get kernels that are built to be right, not fast.
_MAX_WIDTH = 64


def _suits(weight: Tensor, groups: Any, stride: Any, dilation: Any, padding: Any) -> bool:
    numbers = groups, stride, dilation, 0 if padding in ("same", "valid") else padding
    if weight.dim() != 3 or not all(type(each) is int and each >= 0 for each in numbers):
        return False
    return bool(1 < groups == weight.shape[0] and stride == 1 and weight.shape[2] <= _MAX_WIDTH)


def _conv1d(
    stock: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor | None:
    options = {"padding": padding, "dilation": dilation}
    if not (input.dim() == 3 and patterns.is_readable(input, weight, bias, stock)):
        return None
    if not _suits(weight, *map(op.single, (groups, stride, dilation, padding))):
        return None
    y = op.depthwise_conv1d(input.contiguous(), weight, bias, **options)
    return patterns.like_stock(y, stock.dtype, sizes.order_of(stock))


def _backward_of(convolution: Node) -> list[Node]:
    names = "x", "weight", "bias", "geometry", "activation"
    users = (each for each in convolution.kwargs["x"].users if kind_of(each) is BACKWARD)  # type: ignore[union-attr]
    return [e for e in users if all(e.kwargs[name] == convolution.kwargs[name] for name in names)]


def _take(found: Found, **options: Any) -> None:
    """The root goes, and so does its gradient, which comes just before the convolution's."""
    for backward in _backward_of(found.convolution):
        step: Any = backward.kwargs["grad_y"]
        amend(backward, grad_y=step.args[0], **options)
        graphs.erase_unused(step)
    amend(found.convolution, **options)
    graphs.replace(found.root, found.y)
    graphs.erase_unused(found.root)


def _can_activate(found: Found) -> bool:
    gated = [each.kwargs["grad_y"] for each in _backward_of(found.convolution)]
    is_open = found.convolution.kwargs["activation"] is None and {*found.y.users} <= {
        found.root,
        *gated,
    }
    return bool(is_open and patterns.activation_of(found.root)) and all(
        patterns.is_gradient_of(e, found.root) for e in gated
    )


def _is_causal(found: Found) -> bool:
    """Padding by the whole reach of the taps, with as much cut off the end, is causal padding."""
    x, weight, (dilation, *ends) = (
        found.convolution.kwargs[name] for name in ("x", "weight", "geometry")
    )
    reach = dilation * (value(weight).shape[-1] - 1)
    is_cut = (
        found.root.args[1] in (2, -1)
        and found.root.args[2] in (0, None)
        and found.root.args[4:] in ((), (1,))
    )
    if not (is_cut and only_user(found.y) and ends == [reach] * 2 and reach):
        return False
    steps: list[Any] = [each.kwargs["grad_y"] for each in _backward_of(found.convolution)]
    is_undone = all(
        kind_of(each) == "slice_backward" and each.args[2] % 3 == 2 and each.args[3] == 0
        for each in steps
    )
    shapes = (value(each).shape for each in (found.root, *(step.args[0] for step in steps)))
    return is_undone and all(sizes.are_same(each, value(x).shape) for each in shapes)


def _cut(found: Found) -> None:
    found.root.meta["val"] = torch.empty_like(value(found.root))
    _take(found, geometry=[*found.convolution.kwargs["geometry"][:2], 0])


LOWERINGS = (Lowering((torch.conv1d,), _conv1d),)
PATTERNS = (
    Pattern("cut", Call("slice", _CONVOLUTION), _is_causal, _cut),
    Pattern(
        "activation",
        Call(patterns.ACTIVATIONS, _CONVOLUTION),
        _can_activate,
        lambda found: _take(found, activation=patterns.activation_of(found.root)),
    ),
)
