"""Under `patch`, margins of zeros before a convolution become its padding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.rules import Call, Rule, Site, Source
from hybridops._ops.common import rules


class _Margins(Call):
    """`widths` is as `F.pad` has them, for all axes of the positions."""

    def __init__(self, x: Tensor, pad: Sequence[int]) -> None:
        op = "pad" if pad[::2] == pad[1::2] else "uneven pad"
        super().__init__(op, F.pad, x, (tuple(pad),), {})
        self.widths = (*pad, *[0] * (2 * (x.dim() - 2) - len(pad)))

    def is_ours(self) -> bool:
        return False

    def is_a_source(self, is_shared: bool) -> bool:
        return not is_shared

    def shape(self) -> Sequence[int]:
        sides = zip(self.x.shape[2:], self.widths[-2::-2], self.widths[::-2], strict=True)
        return *self.x.shape[:2], *map(sum, sides)


def widths_of(source: Source) -> tuple[int, ...]:
    assert isinstance(source.call, _Margins)
    return source.call.widths


def padding_with(source: Source, own: Any) -> list[int] | None:
    """That of a convolution which takes even margins, if it has its `own` as numbers."""
    before = widths_of(source)[::-2]
    own = [own] * len(before) if type(own) is int else own
    if type(own) not in (tuple, list) or len(own) != len(before):
        return None
    is_valid = all(type(each) is int and each >= 0 for each in own)
    return [a + b for a, b in zip(own, before, strict=True)] if is_valid else None


def _after_blank_frames(video: Tensor, count: int) -> Tensor:
    """A convolution cannot take these. As rows they are copied in half the time of `F.pad`."""
    (batch, channels, _, *frame), rows = video.shape, video.flatten(2)
    blank = rows.new_zeros(batch, channels, count * math.prod(frame))
    return torch.cat((blank, rows), 2).view(batch, channels, -1, *frame)


def _of_call(x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    if torch.is_grad_enabled() and not site.is_spent:
        return None  # the convolution would keep x for backward, which the model may yet change
    pad, value = options.get("pad"), options.get("value")
    is_zero = value is None or (type(value) in (int, float) and value == 0)
    if not (is_zero and options.get("mode", "constant") == "constant"):
        return None
    if not isinstance(pad, tuple | list) or any(type(e) is not int or e < 0 for e in pad):
        return None
    if x.dim() < 3 or len(pad) > 2 * (x.dim() - 2) or len(pad) % 2:
        return None
    if not rules.is_covered(x):
        return None
    is_causal = len(pad) == 6 and pad[4] > pad[5] and pad[:4:2] == pad[1:4:2]
    if is_causal and x.dim() == 5 and x.is_contiguous():
        x, pad = _after_blank_frames(x, pad[4] - pad[5]), (*pad[:4], pad[5], pad[5])
    return _Margins(x, pad)


def _of_module(x: Tensor, module: Any, site: Site) -> Call | None:
    return _of_call(
        x, {"pad": vars(module).get("padding"), "value": vars(module).get("value", 1)}, site
    )


_MODULES = nn.ZeroPad2d, nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d
RULES = (Rule("pad", _MODULES, ("pad", "mode", "value"), _of_module, _of_call, is_a_reason=False),)
