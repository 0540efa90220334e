"""Under `patch`, margins of zeros before a convolution become its padding."""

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
        super().__init__("pad", F.pad, x, (tuple(pad),), {})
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
    """That of one of torch's convolutions, if it can take the margins beside its `own`."""
    before, after = widths_of(source)[-2::-2], widths_of(source)[::-2]
    own = [own] * len(before) if type(own) is int else own
    if before != after or type(own) not in (tuple, list) or len(own) != len(before):
        return None
    is_valid = all(type(each) is int and each >= 0 for each in own)
    return [a + b for a, b in zip(own, before, strict=True)] if is_valid else None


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
    return _Margins(x, pad) if rules.is_covered(x) else None


def _of_module(x: Tensor, module: Any, site: Site) -> Call | None:
    return _of_call(
        x, {"pad": vars(module).get("padding"), "value": vars(module).get("value", 1)}, site
    )


_MODULES = nn.ZeroPad2d, nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d
RULES = (Rule("pad", _MODULES, ("pad", "mode", "value"), _of_module, _of_call, is_a_reason=False),)
