"""How `patch` runs a depthwise Conv2d, with the zeros before it and an evaluating norm after it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.rules import Call, Declined, Rule, Site, Source
from hybridops._dispatch import operators
from hybridops._ops.common import rules
from hybridops._ops.convolution.padding import widths_of
from hybridops._ops.depthwise.rules import is_depthwise
from hybridops._ops.depthwise2d.function import convolve_and_normalize, depthwise_conv2d
from hybridops._ops.scale_shift.fork import fork_of
from hybridops._ops.scale_shift.rules import OF_CONVOLUTION
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import parameter, suggest_memory_format

_OP = "depthwise_conv2d"
_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1}
# For other windows, the kernels are built to be right, not fast.
_MAX_TAPS, _MAX_REACH, _MAX_STRIDE = 49, 12, 2
NO_FAST_KERNEL = (
    "it has three dimensions, a multiplier, padding that is not zeros, or a wide window"
)


def _pair(given: Any) -> Sequence[int] | None:
    values = [given] if type(given) is int else given
    if type(values) not in (tuple, list) or len(values) not in (1, 2):
        return None
    return (values[0], values[-1]) if all([type(each) is int for each in values]) else None  # noqa: C419


def _is_small(taps: Sequence[int], stride: Any, dilation: Any) -> bool:
    steps, gaps = _pair(stride), _pair(dilation)
    if steps is None or gaps is None or min(*steps, *gaps, *taps) < 1:
        return False
    reach = max(gaps[0] * (taps[0] - 1), gaps[1] * (taps[1] - 1))
    return taps[0] * taps[1] <= _MAX_TAPS and reach <= _MAX_REACH and max(steps) <= _MAX_STRIDE


def has_fast_kernel(conv: Any) -> bool:
    is_plain = is_depthwise(conv) and conv.out_channels == conv.groups
    is_plain = is_plain and conv.padding_mode == "zeros"
    return is_plain and _is_small(conv.kernel_size, conv.stride, conv.dilation)


def suits_call(options: dict[str, Any]) -> bool:
    weight: Any = options.get("weight")
    if not (rules.is_plain(weight) and weight.dim() == 4 and weight.shape[1] == 1):
        return False
    is_plain = type(groups := options.get("groups")) is int and 1 < groups == weight.shape[0]
    return is_plain and _is_small(
        weight.shape[2:], options.get("stride", 1), options.get("dilation", 1)
    )


def _has_operands(x: Tensor, weight: Any, bias: Any) -> bool:
    is_cast = rules.autocast_dtype(x) is not None and x.dtype != torch.float64
    dtypes = (torch.float32, rules.autocast_dtype(x)) if is_cast else (x.dtype,)
    if not (rules.is_plain(weight) and weight.dtype in dtypes and weight.device == x.device):
        return False
    if x.dim() != 4 or weight.dim() != 4 or weight.shape[:2] != (x.shape[1], 1):
        return False
    return rules.are_per_channel(rules.present(bias), x, (weight.dtype,))


_obstacle = rules.obstacle_to(_has_operands)


@remembered
def _geometry(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, widths: Sequence[int]
) -> tuple[int, ...]:
    """The padding with the `widths` of `F.pad`, and the result's plane; or (), if not for us."""
    steps, gaps = _pair(stride), _pair(dilation)
    own = (0, 0) if type(padding) is str and padding == "valid" else _pair(padding)
    is_same = type(padding) is str and padding == "same" and steps == (1, 1)
    if steps is None or gaps is None or (own is None and not is_same):
        return ()
    zeros: list[int] = []
    plane: list[int] = []
    for axis in (1, 0):
        reach = gaps[axis] * (weight.shape[2 + axis] - 1)
        ends = (own[axis],) * 2 if own else (reach // 2, reach - reach // 2)
        before, after = ends[0] + widths[2 - 2 * axis], ends[1] + widths[3 - 2 * axis]
        room = x.shape[2 + axis] + before + after - reach
        if min(ends) < 0 or max(before, after) > reach or room < 1:
            return ()
        zeros, plane = [*zeros, before, after], [(room - 1) // steps[axis] + 1, *plane]
    return *zeros, *plane


class _Convolution(Call):
    """`plane` is that of its result."""

    def __init__(self, x: Tensor, arguments: Sequence[Any], plane: Sequence[int]) -> None:
        super().__init__(_OP, depthwise_conv2d, x, arguments, rules.ACTIVATING)
        self.dtype, self._plane = rules.autocast_dtype(x) or x.dtype, plane
        if x.dtype == torch.float64:
            self.dtype = x.dtype
        self.reads += rules.present(*arguments[:2])

    def shape(self) -> Sequence[int]:
        return *self.x.shape[:2], *self._plane

    def is_a_source(self, is_shared: bool) -> bool:
        is_free = not (operators.wants_gradient(*self.reads) or operators.is_traced(*self.reads))
        return is_free and not (is_shared or self.fused)

    def with_norm(self, norm: Sequence[Any]) -> Call:
        call = _Convolution(self.x, (*self.arguments, tuple(norm)), self._plane)
        call.op, call.function, call.before = "batch_norm", convolve_and_normalize, (_OP,)
        call.options, call.reads = self.options, [*self.reads, *norm[:4]]
        return call


def _start(x: Tensor, given: dict[str, Any], margins: Source | None) -> Call | str:
    """Or else why PyTorch must run it."""
    weight, bias = given["weight"], given.get("bias")
    if obstacle := _obstacle(x, weight, bias):
        return obstacle
    options = {name: given.get(name, default) for name, default in _DEFAULTS.items()}
    widths = widths_of(margins) if margins else (0,) * 4
    stride, padding, dilation = options.values()
    geometry = _geometry(x, weight, stride, padding, dilation, widths)
    if not geometry:
        return _start(margins.run(), given, None) if margins else rules.UNUSUAL
    # As in PyTorch, either of the two makes the result channels-last.
    is_last = rules.wish_of_product(x, weight).channels_last
    x = x.contiguous(memory_format=torch.channels_last if is_last else suggest_memory_format(x))
    call = _Convolution(x, (weight, bias), geometry[4:])
    call.options, call.source = options | {"padding": geometry[:4]}, margins
    call.before = ("pad",) if margins else ()
    return call


def _of_module(x: Tensor, conv: Any, site: Site) -> Call | Declined:
    given = {name: parameter(conv, name) for name in OF_CONVOLUTION}
    if isinstance(found := _start(x, given, site.source), Call):
        return found
    return rules.declined(found, conv, lambda x: F.conv2d(x, **given))


def _of_call(x: Tensor, given: dict[str, Any], site: Site) -> Call | Declined:
    found = _start(x, given, site.source)
    return found if isinstance(found, Call) else Declined(found)


RULES = (
    Rule(
        "conv2d",
        (nn.Conv2d,),
        OF_CONVOLUTION,
        _of_module,
        _of_call,
        _OP,
        has_fast_kernel,
        suits_call,
        is_traced=True,
        takes_source=("pad", "uneven pad"),
        wish=rules.wish_of_product,
        fork=fork_of,
    ),
)
