"""A 1-D convolution of a transposed (N, L, C), as speech and state-space models have it.

PyTorch makes that input contiguous with a slow copy, and again in backward. Here one of our kernels
makes it so, once.
"""

from typing import Any

from torch import Tensor, nn

from hybridops._base.rules import Declined, Rule, Site
from hybridops._base.tensors import is_dense
from hybridops._dispatch import operators
from hybridops._ops.common import rules
from hybridops._ops.layout.op import contiguous_copy
from hybridops._ops.scale_shift.fork import fork_of
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import convolution_of, has_bias, parameter

# In elements. For less, the host would lose more time than the GPU gains.
_LEAST = 1 << 21


@remembered
def _is_large_and_transposed(x: Tensor) -> bool:
    return x.numel() >= _LEAST and rules.is_covered(x) and is_dense(x) and not x.is_contiguous()


def prepared(x: Tensor, weight: Any) -> Tensor:
    """What a convolution of any rank may read in the place of x."""
    if not (x.dim() == 3 and rules.is_plain(weight) and weight.dim() == 3):
        return x
    return x if operators.is_traced(x) or not _is_large_and_transposed(x) else contiguous_copy(x)


def _suits(conv: Any) -> bool:
    """One with a bias, and a depthwise one, have rules of their own."""
    return type(conv) is nn.Conv1d and conv.groups == 1 and not has_bias(conv)


def _of_module(x: Tensor, conv: Any, _: Site) -> Declined:
    weight, stock = parameter(conv, "weight"), convolution_of(nn.Conv1d)
    return Declined("", lambda x: stock(conv, prepared(x, weight), weight, None))


RULE = Rule(
    "conv1d",
    (nn.Conv1d,),
    of_module=_of_module,
    suits=_suits,
    is_a_reason=False,
    wish=rules.wish_of_product,
    fork=fork_of,
)
