"""A depthwise 2-D convolution as our op, with the zeros before it.

Where there is no gradient, it also takes a BatchNorm in evaluation and an activation:

    y = relu(norm(depthwise2d(pad(x))))    ->    y = depthwise2d(x, norm=..., activation="relu")
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import kind_of, only_user, result, value
from hybridops._base.patterns import Call, Found, Lowering, Pattern, first_result
from hybridops._base.tensors import in_layout
from hybridops._ops.common import patterns
from hybridops._ops.common.patterns import amend
from hybridops._ops.depthwise2d import op
from hybridops._ops.depthwise2d.function import depthwise_conv2d
from hybridops._ops.norm import patterns as norms

FORWARD, BACKWARD = op.on_kernels.forward.function, op.on_kernels.backward.function
_CONVOLUTION = first_result(Call(FORWARD, name="convolution"), name="h")
_OF_NORM = "running_mean", "running_var", "weight", "bias"
# Larger windows get kernels that are built to be right, not fast.
_MAX_TAPS, _MAX_REACH, _MAX_STRIDE = 49, 12, 2


def _pair(given: Any) -> Sequence[int] | None:
    values = [given] if type(given) is int else given
    if not isinstance(values, tuple | list) or len(values) not in (1, 2):
        return None
    return (values[0], values[-1]) if all(type(each) is int for each in values) else None


def _is_small(taps: Sequence[int], stride: Any, dilation: Any) -> bool:
    steps, gaps = _pair(stride), _pair(dilation)
    if steps is None or gaps is None or min(*steps, *gaps, *taps) < 1:
        return False
    reach = max(gaps[0] * (taps[0] - 1), gaps[1] * (taps[1] - 1))
    return taps[0] * taps[1] <= _MAX_TAPS and reach <= _MAX_REACH and max(steps) <= _MAX_STRIDE


def _conv2d(
    stock: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor | None:
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    if not (input.dim() == 4 and patterns.is_readable(input, weight, bias, stock)):
        return None
    is_depthwise = type(groups) is int and groups > 1 and weight.shape[:2] == (groups, 1)
    if not (is_depthwise and weight.dim() == 4 and _is_small(weight.shape[2:], stride, dilation)):
        return None
    order = sizes.order_of(stock)
    y = depthwise_conv2d(in_layout(input, order[-1] == 1), weight, bias, **options)
    return patterns.like_stock(y, stock.dtype, order)


def _backward_of(convolution: Node) -> list[Node]:
    names = "x", "weight", "bias", "geometry"
    users = (each for each in convolution.kwargs["x"].users if kind_of(each) is BACKWARD)  # type: ignore[union-attr]
    return [e for e in users if all(e.kwargs[name] == convolution.kwargs[name] for name in names)]


def _margins(found: Found) -> list[int] | None:
    """Its geometry with the zeros of the `pad` before it."""
    padded, weight, geometry = (found.root.kwargs[name] for name in ("x", "weight", "geometry"))
    if (
        kind_of(padded) != "constant_pad_nd"
        or padded.args[2:] not in ((), (0,))
        or len(padded.args[1]) != 4
    ):
        return None
    if found.root.kwargs["input_bias"] or not {*padded.users} <= {
        found.root,
        *_backward_of(found.root),
    }:
        return None
    widths, geometry = padded.args[1], list(geometry)
    if any(type(each) is not int or each < 0 for each in widths):
        return None
    for axis, ends in enumerate((widths[2:], widths[:2])):
        for end, width in enumerate(ends, 4 * axis + 2):
            geometry[end] += width
            if geometry[end] > geometry[4 * axis + 1] * (value(weight).shape[axis - 2] - 1):
                return None
    crops = (user for each in _backward_of(found.root) for user in result(each, 0).users)
    is_cropped = all(
        kind_of(e) == "constant_pad_nd" and e.args[1] == [-n for n in widths] for e in crops
    )
    return geometry if is_cropped else None


def _take_margins(found: Found) -> None:
    padded, geometry, backwards = found.root.kwargs["x"], _margins(found), _backward_of(found.root)
    y = result(found.root, 0)
    x = padded.args[0]
    if sizes.order_of(value(x)) != sizes.order_of(value(padded)):
        x = graphs.insert_copy(padded, x, sizes.order_of(value(padded)))
    for each in (found.root, *backwards):
        amend(each, x=x, geometry=geometry)
    for gradient in (result(each, 0) for each in backwards):
        for crop in tuple(gradient.users):
            graphs.replace(crop, gradient)
            graphs.erase_unused(crop)
    graphs.erase_unused(padded, y)


def _is_open(found: Found) -> bool:
    options = found.convolution.kwargs
    return bool(only_user(found.h)) and options["activation"] is None


def _activate(found: Found) -> None:
    amend(found.convolution, activation=patterns.activation_of(found.root))
    found.root.replace_all_uses_with(found.h)
    graphs.erase_unused(found.root)


def _can_normalize(found: Found) -> bool:
    norm, options = found.root, found.root.kwargs
    names = next(_CONVOLUTION.matches(options["x"]), None)
    if not (names and options["frozen"] and norms.lacks(norm, "residual", "input_bias")):
        return False
    vars(found).update(names)
    tensors = [options[name] for name in _OF_NORM]
    is_whole = all(tensors) and len({value(each).dtype for each in tensors}) == 1
    return (
        is_whole
        and _is_open(found)
        and len(norm.users) == 1
        and "norm" not in found.convolution.kwargs
    )


def _normalize(found: Found) -> None:
    options, y = found.root.kwargs, result(found.root, 0)
    norm = *(options[name] for name in _OF_NORM), options["eps"]
    amend(found.convolution, found.root, norm=norm, activation=options["activation"])
    y.replace_all_uses_with(found.h)
    graphs.erase_unused(y)


LOWERINGS = (Lowering((torch.conv2d,), _conv2d),)
PATTERNS = (
    Pattern("margins", Call(FORWARD), _margins, _take_margins),
    Pattern("norm", Call(norms.FORWARD), _can_normalize, _normalize, stage=2),
    Pattern(
        "activation",
        Call(patterns.ACTIVATIONS, _CONVOLUTION),
        lambda found: (
            _is_open(found)
            and patterns.activation_of(found.root)
            and not _backward_of(found.convolution)
        ),
        _activate,
    ),
)
