"""A pointwise convolution whose input also feeds another branch, as in a bottleneck.

Autograd would add the two branches' gradients in a pass of its own. But the convolution's is a
matrix product, which can add the other as it writes. So the convolution hands its incoming gradient
and its weight back, as the gradients of two `receipts`, to the node through which the other branch
reads x. The gradient of x stays whole, for any hook.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hybridops._base.rules import Fork, Forked, Rule, Site
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import rules
from hybridops._ops.convolution.problem import Geometry
from hybridops._ops.gemm.products import matmul
from hybridops._ops.scale_shift.fork import fork_of
from hybridops._runtime.replay import Node, remembered, replayed
from hybridops._runtime.torch_private import has_bias, parameter

# In elements of x. For less, the host would lose more time than the GPU gains.
_LEAST = 1 << 23
# cuBLASLt counts in 32 bits, and its fast kernels need rows of whole 16 bytes.
_MOST, _MULTIPLE = 1 << 31, 8
_POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


def _rows(image: Tensor) -> Tensor:
    return image.movedim(1, -1).flatten(0, 2)


def _branch_forward(ctx: Any, x: Tensor, width: int, setting: str) -> tuple[Tensor, ...]:
    ctx.setting = setting
    shapes = (len(x), width, *x.shape[2:]), (width, x.shape[1], 1, 1)
    return x.detach(), *(x.new_empty_strided(each, [0] * 4) for each in shapes)


def _branch_backward(
    ctx: Any, of_other: Tensor | None, incoming: Tensor | None, weight: Tensor | None
) -> Results:
    if incoming is None or weight is None:
        return (of_other,)
    if operators.composes_backward() or operators.is_traced(of_other, incoming, weight):
        with torch.autocast(incoming.device.type, enabled=False):
            own = torch.conv_transpose2d(incoming, weight)
        return (own if of_other is None else own + of_other,)
    addend = None if of_other is None else _rows(of_other)
    whole = matmul(_rows(incoming), weight.flatten(1), False, ctx.setting, addend)
    return (whole.view(len(incoming), *incoming.shape[2:], -1).movedim(-1, 1),)


def _convolve_forward(
    ctx: Any, x: Tensor, weight: Tensor, is_the_users: bool, *receipts: Tensor
) -> tuple[Tensor]:
    ctx.is_the_users = is_the_users
    ctx.save_for_backward(x, weight)
    return (torch.convolution(x, weight, None, *_POINTWISE),)


def _convolve_backward(ctx: Any, grad_y: Tensor) -> Results:
    (x, weight), grad_weight = ctx.saved_tensors, None
    if ctx.needs_input_grad[1]:
        tensors, wanted = (grad_y, x, weight, None), (False, True, False)
        grad_weight = torch.ops.aten.convolution_backward(*tensors, *_POINTWISE, wanted)[1]
    # A hook may step the weight as soon as it has its gradient, before the other node has run.
    return None, grad_weight, None, grad_y, weight.clone() if ctx.is_the_users else weight


_branch = Node("Branch", _branch_forward, _branch_backward)
_convolve = Node("PointwiseConvolution", _convolve_forward, _convolve_backward)


@replayed
def _convolve_and_branch(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and what the other branch reads in the place of x."""
    other, *receipts = _branch(x, len(weight), dispatcher.kernel_setting(x))
    return _convolve(x, weight.to(x.dtype), weight.dtype == x.dtype, *receipts)[0], other


def _suits(conv: Any) -> bool:
    if type(conv) is not nn.Conv2d or conv.kernel_size != (1, 1) or not torch.is_grad_enabled():
        return False
    is_dense = (conv.stride, conv.padding, conv.dilation) == _POINTWISE[:3] and conv.groups == 1
    return is_dense and not has_bias(conv)


@remembered
def _gains(x: Tensor, weight: Any) -> bool:
    if not (rules.is_plain(weight) and x.dim() == 4 and x.requires_grad and rules.is_covered(x)):
        return False
    if weight.shape[1:] != (x.shape[1], 1, 1) or weight.device != x.device or x.itemsize != 2:
        return False
    cast = rules.autocast_dtype(x)
    if cast not in (None, x.dtype) or weight.dtype not in (x.dtype, cast and torch.float32):
        return False
    is_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    is_aligned = all(each > 0 and each % _MULTIPLE == 0 for each in weight.shape[:2])
    largest = x.numel() // x.shape[1] * max(weight.shape)
    return is_last and is_aligned and x.numel() >= _LEAST and largest < _MOST


def _of_module(x: Tensor, conv: Any, _: Site) -> Forked | None:
    weight = parameter(conv, "weight")
    if not _gains(x, weight) or operators.is_traced(x, weight):
        return None
    y, other = _convolve_and_branch(x, weight)
    return Forked("", y, Fork(x, other, other, outlasts_norms=True))


RULE = Rule(
    "conv2d",
    (nn.Conv2d,),
    of_module=_of_module,
    suits=_suits,
    is_a_reason=False,
    is_for_branches=True,
    wish=rules.wish_of_product,
    fork=fork_of,
)
