"""Under autocast, casts a float32 tensor once for all the convolutions that read it.

Autograd would widen each of their gradients, and then add it to that of the residual add that also
reads the tensor. Here one pass does both. The tensor's own gradient stays whole, for any hook.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.rules import Fork
from hybridops._base.tensors import is_dense
from hybridops._dispatch import operators
from hybridops._ops.common import rules
from hybridops._ops.scale_shift.function import fused
from hybridops._ops.scale_shift.op import NO_NUMBERS
from hybridops._runtime.replay import Node, step

# In elements. For less, the host would lose more time than the GPU gains.
_LEAST = 1 << 22


def _forward(_: Any, x: Tensor, narrow: Tensor) -> tuple[Tensor, Tensor]:
    return narrow.detach(), x.detach()


def _backward(_: Any, of_narrow: Tensor | None, of_wide: Tensor | None) -> tuple[Tensor | None]:
    if of_narrow is None:
        return (of_wide,)
    return (fused(of_narrow, None, None, of_wide, NO_NUMBERS, None, torch.float32),)


_fork = Node("Fork", _forward, _backward)


@step
def _stand_ins(x: Tensor, narrow: Tensor) -> Sequence[Tensor]:
    return _fork(x, narrow)


def is_worth_a_fork(x: Tensor) -> bool:
    is_large = x.numel() >= _LEAST and rules.autocast_dtype(x) is not None
    return is_large and is_dense(x) and rules.is_covered(x) and not operators.is_traced(x)


def fork(x: Tensor, narrow: Tensor) -> Fork:
    """`narrow` has the values of x already."""
    return Fork(x, *_stand_ins(x, narrow)) if operators.wants_gradient(x) else Fork(x, narrow, x)


def fork_of(x: Tensor) -> Fork | None:
    return fork(x, x.detach().to(rules.autocast_dtype(x))) if is_worth_a_fork(x) else None
