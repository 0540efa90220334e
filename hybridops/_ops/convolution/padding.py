"""Under `patch`, equal margins of zeros before a convolution become its padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.rules import Call, Rule, Site, Source
from hybridops._ops.common import rules


class Margins(Call):
    """`widths` has one for each axis of the positions, which it adds to both ends."""

    def __init__(self, x: Tensor, pad: Sequence[int]) -> None:
        super().__init__("pad", F.pad, x, (tuple(pad),), {})
        self.widths = [0] * (x.dim() - 2 - len(pad) // 2) + [*pad[::-2]]

    def is_ours(self) -> bool:
        return False

    def is_a_source(self, is_shared: bool) -> bool:
        return not is_shared

    def shape(self) -> Sequence[int]:
        sides = zip(self.x.shape[2:], self.widths, strict=True)
        return *self.x.shape[:2], *(side + 2 * width for side, width in sides)


def padding_with(source: Source, own: Any) -> list[int] | None:
    """That of a convolution which takes the margins, if it has its `own` as numbers."""
    assert isinstance(source.call, Margins)
    widths = source.call.widths
    own = [own] * len(widths) if type(own) is int else own
    if type(own) not in (tuple, list) or len(own) != len(widths):
        return None
    is_valid = all(type(each) is int and each >= 0 for each in own)
    return [a + b for a, b in zip(own, widths, strict=True)] if is_valid else None


def _of_call(x: Tensor, options: dict[str, Any], _: Site) -> Call | None:
    if torch.is_grad_enabled():
        return None  # the convolution would keep x for backward, which the model may yet change
    pad, value = options.get("pad"), options.get("value")
    is_zero = value is None or (type(value) in (int, float) and value == 0)
    if not (is_zero and options.get("mode", "constant") == "constant"):
        return None
    if not isinstance(pad, tuple | list) or any(type(e) is not int or e < 0 for e in pad):
        return None
    if x.dim() < 3 or len(pad) > 2 * (x.dim() - 2) or pad[::2] != pad[1::2]:
        return None
    return Margins(x, pad) if rules.is_covered(x) else None


RULES = (Rule("pad", (), ("pad", "mode", "value"), of_call=_of_call, is_a_reason=False),)
