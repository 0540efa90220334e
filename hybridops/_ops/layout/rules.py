"""Under `patch`, `contiguous()` makes no copy that a convolution would at once turn back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridops._base.rules import Call, Rule, Site, Wish
from hybridops._base.tensors import is_dense
from hybridops._ops.common import rules


class _Contiguous(Call):
    is_needed = True

    def run(self) -> Tensor:
        return self.x.contiguous() if self.is_needed else self.x

    def is_ours(self) -> bool:
        return False

    def grant(self, wish: Callable[[Tensor, Any], Wish], weight: Any) -> None:
        """The convolution keeps its input for backward, so the model must not change that."""
        if not self.is_exposed and wish(self.x, weight).channels_last:
            self.is_needed = weight.dim() != self.x.dim()


def _of_call(x: Tensor, _: dict[str, Any], site: Site) -> Call | None:
    if x.dim() not in (4, 5) or x.is_contiguous() or not (is_dense(x) and rules.is_covered(x)):
        return None
    call = _Contiguous("contiguous", Tensor.contiguous, x, (), {})
    call.is_exposed = not site.is_spent and torch.is_grad_enabled()
    return call


RULES = (Rule("contiguous", (), (), of_call=_of_call, is_a_reason=False),)
