"""How `patch` runs a depthwise Conv1d, and the cut that makes one causal."""

from typing import Any

from torch import Tensor, nn

from hybridops._base.rules import Absorber, Call, Declined, Rule, Site
from hybridops._ops.common import rules
from hybridops._ops.convolution.sequences import prepared
from hybridops._ops.depthwise.op import depthwise_conv1d, single
from hybridops._ops.scale_shift.rules import OF_CONVOLUTION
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


def suits_call(options: dict[str, Any]) -> bool:
    weight: Any = options.get("weight")
    if not (rules.is_plain(weight) and weight.dim() == 3 and weight.shape[2] <= _MAX_WIDTH):
        return False
    sizes = [single(options.get(name, 1)) for name in ("groups", "stride", "dilation", "padding")]
    if sizes[-1] in ("same", "valid"):
        del sizes[-1]
    are_plain = all(type(each) is int and each >= 0 for each in sizes)
    return are_plain and 1 < sizes[0] == weight.shape[0] and sizes[1] == 1


def _cut(call: Call, _: str, options: dict[str, Any]) -> str | None:
    """Padding by the whole reach of the taps, with as much cut off the end, is causal padding."""
    weight, __, padding, dilation = call.arguments
    length, reach = call.x.shape[-1], dilation * (weight.shape[-1] - 1)
    is_last_axis = options["axis"] in (-1, call.x.dim() - 1)
    keeps_length = options["end"] == length or options["end"] == -reach < 0
    if "padding" in call.options or not (is_last_axis and padding == reach and keeps_length):
        return "{} does not leave a causal convolution"
    call.take("cut", "padding", "causal")
    return None


_ABSORBERS: dict[str, Absorber] = rules.ACTIVATING | {"cut": _cut}


class _Convolution(Call):
    def __init__(self, x: Tensor, weight: Tensor, bias: Any, padding: Any, dilation: Any) -> None:
        arguments = weight, bias, single(padding), single(dilation)
        x = prepared(x, weight).contiguous()
        super().__init__(_OP, depthwise_conv1d, x, arguments, _ABSORBERS)
        self.reads += rules.present(weight, bias)

    def run(self) -> Tensor:
        weight, bias, padding, dilation = self.arguments
        options = {"padding": padding, "dilation": dilation} | self.options
        return depthwise_conv1d(self.x, weight, bias, **options)

    def shape(self) -> None:
        return None


def _of_module(x: Tensor, conv: Any, _: Site) -> Call | Declined:
    is_simple = conv.out_channels == conv.in_channels and conv.stride == (1,)
    if not is_simple or conv.padding_mode != "zeros" or conv.kernel_size[0] > _MAX_WIDTH:
        return Declined("it has a stride, a multiplier, padding that is not zeros, or over 64 taps")
    weight, bias = parameter(conv, "weight"), parameter(conv, "bias")
    if obstacle := _obstacle(x, weight, bias):
        stock = convolution_of(type(conv))
        return rules.declined(obstacle, conv, lambda x: stock(conv, x, weight, bias))
    return _Convolution(x, weight, bias, conv.padding, conv.dilation)


def _of_call(x: Tensor, given: dict[str, Any], _: Site) -> Call | Declined:
    weight, bias = given["weight"], given.get("bias")
    if obstacle := _obstacle(x, weight, bias):
        return Declined(obstacle)
    return _Convolution(x, weight, bias, given.get("padding", 0), given.get("dilation", 1))


RULES = (
    Rule(
        "conv1d",
        (nn.Conv1d,),
        OF_CONVOLUTION,
        _of_module,
        _of_call,
        _OP,
        is_depthwise,
        suits_call,
        is_traced=True,
    ),
)
