"""Finds the convolutions whose ending cuDNN could apply as it writes.

y = relu(convolution(x, w) + bias)                      y = folded((x, w, bias))
z = norm(convolution(y, v), activation="relu")    ->    z = folded((y, v, norm))
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, kind_of, only_user, result, value
from hybridops._base.patterns import Call, Found, Pattern
from hybridops._ops.convolution import normalized
from hybridops._ops.convolution.calls import geometry_of, is_plain_2d
from hybridops._ops.convolution.problem import Geometry
from hybridops._ops.norm import patterns as norms

# In elements of the result: from where it gains, and up to where cuDNN can count.
_LEAST, _MOST = 1 << 21, 1 << 31


def folded(layer: Any, shortcut: Any, residual: Tensor | None) -> Tensor:
    """A convolution, a bias or a BatchNorm in evaluation, any add and a ReLU."""

    def as_layer(x: Tensor, weight: Tensor, geometry: Any, norm: Any) -> normalized.Layer:
        return normalized.Layer(
            x.contiguous(memory_format=torch.channels_last), weight, Geometry(*geometry), norm
        )

    return normalized.run(as_layer(*layer), shortcut and as_layer(*shortcut), residual)


def _layer(convolution: Any, ending: Any) -> Any:
    """The arguments of a Layer, if it is a convolution that only its ending reads."""
    if kind_of(convolution) != "convolution" or not only_user(convolution):
        return None
    (x, weight), geometry = convolution.args[:2], geometry_of(convolution)
    counts = [sizes.example_count(value(each)) for each in (convolution, x)]
    # Few channels gain more from another form of the convolution.
    fits = counts[0] >= _LEAST and max(counts) < _MOST and sizes.example(value(x).shape[1]) >= 8
    is_plain = is_plain_2d(value(x), geometry) and convolution.args[2] is None
    return (x, weight, tuple(geometry), ending) if fits and is_plain else None


def _layer_before(norm: Any) -> Any:
    """None unless it is a BatchNorm in evaluation, without a backward."""
    options = norm.kwargs
    tensors = [options[name] for name in ("running_mean", "running_var", "weight", "bias")]
    is_fixed = options["frozen"] and len(norm.users) == 1 and norms.lacks(norm, "input_bias")
    if is_fixed and all(tensors) and len({value(each).dtype for each in tensors}) == 1:
        return _layer(options["x"], (*tensors, options["eps"]))
    return None


def _shortcut_of(norm: Node) -> Any:
    """The Layer that makes its residual, if there is one."""
    names = next(norms.NORM.matches(norm.kwargs["residual"]), None)
    is_plain = (
        names and only_user(names["y"]) and norms.lacks(names["norm"], "residual", "activation")
    )
    return _layer_before(names["norm"]) if names and is_plain else None


def _fold(found: Found) -> None:
    norm, y, shortcut = found.root, result(found.root, 0), _shortcut_of(found.root)
    residual = None if shortcut else norm.kwargs["residual"]
    y.replace_all_uses_with(
        insert(norm, folded, _layer_before(norm), shortcut, residual, like=value(y))
    )
    graphs.erase_unused(y)


def _biased_layer(found: Found) -> Any:
    bias, y = value(found.bias), value(found.root)
    is_bias = y.dim() == 4 and sizes.are_same(bias.shape, (y.shape[1], 1, 1))
    is_alone = only_user(found.sum) and bias.dtype == y.dtype == value(found.y).dtype
    return is_bias and is_alone and _layer(found.y, found.bias)


def _fold_bias(found: Found) -> None:
    made = insert(found.y, folded, _biased_layer(found), None, None, like=value(found.y))
    found.root.prepend(made)
    graphs.replace(found.root, made)
    graphs.erase_unused(found.root)


_BIASED = Call("add", Call("convolution", name="y"), Call("view", name="bias"), name="sum")
PATTERNS = (
    Pattern(
        "folded norm",
        Call(norms.FORWARD),
        lambda found: found.root.kwargs["activation"] == "relu" and _layer_before(found.root),
        _fold,
        stage=2,
    ),
    Pattern("folded bias", Call("relu", _BIASED), _biased_layer, _fold_bias, stage=2),
)
