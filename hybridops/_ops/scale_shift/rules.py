"""What starts a `scale_shift` under `patch`: a convolution's bias, a product, or an add."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.rules import Call, Declined, Rule, Site, Source
from hybridops._base.tensors import is_dense
from hybridops._ops.common import rules
from hybridops._ops.convolution import padding
from hybridops._ops.convolution.sequences import prepared
from hybridops._ops.norm.arithmetic import spread
from hybridops._ops.scale_shift import squeezing
from hybridops._ops.scale_shift.expression import Expression
from hybridops._ops.scale_shift.fork import fork_of
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import convolution_of, has_bias, parameter

OF_CONVOLUTION = "weight", "bias", "stride", "padding", "dilation", "groups"
_OF_TRANSPOSED = "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"


def _has_positions(x: Tensor) -> bool:
    return x.dim() > 2 and x.numel() > x.shape[0] * x.shape[1]


@remembered
def _leaves_bias(x: Tensor, weight: Any, bias: Any, groups: Any, is_transposed: bool) -> bool:
    """Whether torch would take the bias, and spend a pass on it."""
    if not (rules.is_plain(weight) and rules.is_plain(bias) and type(groups) is int):
        return False
    if x.dim() != weight.dim() or not (_has_positions(x) and rules.is_covered(x)):
        return False
    if 1 < groups == x.shape[1] and x.is_contiguous() and not is_transposed:
        return False  # its own depthwise kernel adds the bias
    channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
    return bias.shape == (channels,) and (bias.dtype, bias.device) == (weight.dtype, x.device)


def _waiting_bias(y: Tensor, bias: Tensor) -> Call:
    call = Expression(y)
    call.options["shift"] = spread(bias, y)
    call.reads.append(bias)
    call.owns_x = call.owns_shift = True
    call.before = ("bias",)
    return call


def _after_margins(
    function: Callable[..., Tensor], margins: Source, given: dict[str, Any], bias: Tensor
) -> Call:
    given = given | {"bias": None}
    if (joint := padding.padding_with(margins, given.get("padding", 0))) is None:
        return _waiting_bias(function(margins.run(), **given), bias)
    call = _waiting_bias(function(margins.x, **given | {"padding": joint}), bias)
    call.source = margins
    return call


def _of_module(x: Tensor, conv: Any, site: Site) -> Call | Declined | None:
    if conv.transposed and conv.padding_mode != "zeros":
        return None
    weight, bias = parameter(conv, "weight"), parameter(conv, "bias")

    def convolve(x: Tensor, bias: Tensor | None = bias) -> Tensor:
        if conv.transposed:
            function = getattr(F, f"conv_transpose{len(conv.kernel_size)}d")
            options = [getattr(conv, name) for name in _OF_TRANSPOSED[2:]]
        else:
            function, options = functools.partial(convolution_of(type(conv)), conv), []
        y: Tensor = function(x, weight, bias, *options)
        return y

    if not _leaves_bias(x, weight, bias, conv.groups, conv.transposed):
        return Declined("", convolve)
    if site.source is None or conv.padding_mode != "zeros":
        x = site.source.run() if site.source else x
        return _waiting_bias(convolve(prepared(x, weight), None), bias)
    given = {name: getattr(conv, name) for name in OF_CONVOLUTION[2:]} | {"weight": weight}
    return _after_margins(getattr(F, f"conv{x.dim() - 2}d"), site.source, given, bias)


def _of_call(
    function: Callable[..., Tensor],
    is_transposed: bool,
    x: Tensor,
    given: dict[str, Any],
    site: Site,
) -> Call | None:
    weight, bias, groups = given.get("weight"), given.get("bias"), given.get("groups", 1)
    if bias is None or not _leaves_bias(x, weight, bias, groups, is_transposed):
        return None
    if site.source is not None:
        return _after_margins(function, site.source, given, bias)
    return _waiting_bias(function(prepared(x, weight), **given | {"bias": None}), bias)


def _convolution(rank: int, is_transposed: bool) -> Rule:
    kind = f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d"
    return Rule(
        kind,
        (getattr(nn, f"ConvTranspose{rank}d" if is_transposed else f"Conv{rank}d"),),
        _OF_TRANSPOSED if is_transposed else OF_CONVOLUTION,
        _of_module,
        functools.partial(_of_call, getattr(torch, kind), is_transposed),
        suits=has_bias,
        wish=rules.wish_of_product,
        fork=fork_of,
        takes_source=() if is_transposed else ("pad",),
    )


def _of_operator(kind: str, x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    """Arithmetic among the small tensors, such as a model's parameters, stays as it is."""
    other = options["other"]
    is_larger = rules.is_plain(other) and x.dim() > 1 and x.numel() > other.numel()
    if not ((is_larger or _has_positions(x)) and is_dense(x) and rules.is_covered(x)):
        return None
    call = Expression(x)
    call.is_exposed = not site.is_spent
    if not (x.is_floating_point() and call.start(kind, options)):
        return None
    if isinstance(site.fork, squeezing.Squeezed) and "scale" in call.options:
        call.fork, call.started = site.fork, None
    return call


RULES = (
    *padding.RULES,
    *squeezing.RULES,
    *(_convolution(rank, is_transposed) for rank in (1, 2, 3) for is_transposed in (False, True)),
    *(
        Rule(kind, (), ("other",), of_call=functools.partial(_of_operator, kind), is_a_reason=False)
        for kind in ("add", "mul", "div")
    ),
)
