"""How `patch` holds a dense convolution back for the BatchNorm in evaluation that may follow."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._base.rules import Call, Rule, Site
from hybridops._dispatch import operators
from hybridops._ops.common import rules
from hybridops._ops.convolution import normalized
from hybridops._ops.convolution.normalized import Layer
from hybridops._ops.convolution.problem import Geometry
from hybridops._ops.norm.rules import AFTER_BATCH
from hybridops._ops.scale_shift.fork import fork_of
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import has_bias, parameter

# In elements of the result. For less, the host would lose more time than the GPU gains.
_LEAST = 1 << 21
# cuDNN's fused kernels count in 32 bits.
_MOST = 1 << 31


class _Convolution(Call):
    """Until it runs, x is an empty tensor like its result."""

    def __init__(self, like: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> None:
        super().__init__("conv2d", torch.conv2d, like, (weight, None, *geometry[:3]), {})
        self.reads, self._geometry = [x, weight], geometry

    def is_ours(self) -> bool:
        return False

    def is_a_source(self, is_shared: bool) -> bool:
        return not is_shared

    def with_norm(self, norm: Any) -> Call:
        return _Normalized(self.x, Layer(self.reads[0], self.reads[1], self._geometry, norm))

    def run(self) -> Tensor:
        self.x = self.reads[0]  # so that the result can have the empty one's memory
        return super().run()


class _Normalized(Call):
    leads = True

    def __init__(self, like: Tensor, layer: Layer) -> None:
        super().__init__("batch_norm", normalized.run, like, (), _ABSORBERS)
        self.layer, self.reads = layer, [*layer[:2], *layer.norm[:4]]

    def as_operand(self) -> dict[str, Any] | None:
        return None if self.options else {"call": self}

    def run(self) -> Tensor:
        self.x, self.source = self.layer.x, None  # both hold the empty tensor
        return self.function(self.layer, self.dtype, **self.options)


def _add_shortcut(call: _Normalized, kind: str, options: dict[str, Any]) -> str | None:
    other = options["call"]
    if call.options or other.dtype != call.dtype or rules.why_no_residual(call.x, other.x):
        return rules.NO_PLACE
    call.take("add", "shortcut", other.layer)
    call.reads += other.reads
    call.absorbers = rules.ACTIVATING
    return None


_ABSORBERS = AFTER_BATCH | {"add of batch_norm": _add_shortcut}


def _suits(conv: Any) -> bool:
    if torch.is_grad_enabled() or conv.training or type(conv) is not nn.Conv2d:
        return False
    return conv.groups == 1 and conv.padding_mode == "zeros" and not has_bias(conv)


def _geometry(stride: Any, padding: Any, dilation: Any) -> Geometry:
    return Geometry(stride, padding, dilation, False, (0, 0), 1)


@remembered
def _result_shape(x: Tensor, weight: Any, *steps: Any) -> Sequence[int]:
    """Or else (), unless it is large, and torch is known to accept the call."""
    if not (rules.is_plain(weight) and x.dim() == weight.dim() == 4 and rules.is_covered(x)):
        return ()
    is_cast = rules.autocast_dtype(x) is not None and weight.dtype == torch.float32
    if weight.device != x.device or not (is_cast or weight.dtype == x.dtype):
        return ()
    if not all(type(each) is tuple and [*map(type, each)] == [int, int] for each in steps):
        return ()
    if min(*steps[0], *steps[2], *weight.shape) < 1 or min(steps[1]) < 0:
        return ()
    is_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    shape = normalized.result_shape(x.shape, weight.shape, _geometry(*steps))
    fits = is_last and weight.shape[1] == x.shape[1] and min(shape) > 0 and x.numel() < _MOST
    return shape if fits and _LEAST <= math.prod(shape) < _MOST else ()


def _of_module(x: Tensor, conv: Any, _: Site) -> Call | None:
    weight, steps = parameter(conv, "weight"), (conv.stride, conv.padding, conv.dilation)
    if not (shape := _result_shape(x, weight, *steps)) or operators.is_traced(x, weight):
        return None
    dtype = rules.autocast_dtype(x) or x.dtype
    like = torch.empty(shape, dtype=dtype, device=x.device, memory_format=torch.channels_last)
    return _Convolution(like, x, weight, _geometry(*steps))


RULES = (
    Rule(
        "conv2d",
        (nn.Conv2d,),
        of_module=_of_module,
        suits=_suits,
        is_a_reason=False,
        wish=rules.wish_of_product,
        fork=fork_of,
    ),
)
