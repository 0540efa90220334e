"""How `patch` runs a depthwise Conv1d."""

from typing import Any

from torch import Tensor, nn

from hybridops._base.rules import Call, Declined, Rule, Site
from hybridops._ops.common import rules
from hybridops._ops.depthwise.op import depthwise_conv1d
from hybridops._runtime.torch_private import convolution_of, parameter

_OP = "depthwise_conv1d"
# Wider windows get kernels that are built to be right, not fast.
_MAX_WIDTH = 64


def is_depthwise(conv: Any) -> bool:
    return bool(1 < conv.groups == conv.in_channels)


def _fits(x: Tensor, weight: Any, bias: Any) -> bool:
    dtypes = rules.dtypes_for(x)
    if not (rules.is_plain(weight) and weight.dtype in dtypes and weight.device == x.device):
        return False
    if x.dim() not in (2, 3) or weight.shape[:-1] != (x.shape[-2], 1):
        return False
    return rules.are_per_channel(rules.present(bias), x if x.dim() == 3 else x[None], dtypes)


_obstacle = rules.obstacle_to(_fits)


class _Convolution(Call):
    def run(self) -> Tensor:
        weight, bias, padding, dilation = self.arguments
        options = {"padding": padding, "dilation": dilation} | self.options
        return depthwise_conv1d(self.x, weight, bias, **options)

    def shape(self) -> None:
        return None


def _of_module(x: Tensor, conv: Any, _: Site) -> Call | Declined:
    single = conv.out_channels == conv.in_channels and conv.stride == (1,)
    if not single or conv.padding_mode != "zeros" or conv.kernel_size[0] > _MAX_WIDTH:
        return Declined("it has a stride, a multiplier, padding that is not zeros, or over 64 taps")
    weight, bias = parameter(conv, "weight"), parameter(conv, "bias")
    if obstacle := _obstacle(x, weight, bias):
        stock = convolution_of(type(conv))
        return rules.declined(obstacle, conv, lambda x: stock(conv, x, weight, bias))
    arguments = weight, bias, conv.padding, conv.dilation
    call = _Convolution(_OP, depthwise_conv1d, x.contiguous(), arguments, rules.ACTIVATING)
    call.reads += rules.present(weight, bias)
    return call


RULES = (
    Rule("conv1d", (nn.Conv1d,), None, _of_module, op=_OP, suits=is_depthwise, is_traced=True),
)
