"""How `patch` finds nearest upsampling by whole factors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._base.rules import Call, Declined, Rule, Site, Wish
from hybridops._dispatch.dispatcher import NO_KERNEL
from hybridops._ops.common import casts, rules, strides
from hybridops._ops.upsample.op import upsample_nearest, whole_factors
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import is_autocast_to_float32

_OP = "upsample_nearest"
_OPTIONS = "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
_KERNELS = {"nearest": "upsample_nearest{}d", "nearest-exact": "_upsample_nearest_exact{}d"}
# Torch finds a position's source in float32. Beyond these, it may pick the neighbour.
_MAX_FACTOR, _MAX_SIDE = 40, 1 << 20


class _Upsampling(Call):
    def run(self) -> Tensor:
        x = source.run() if (source := casts.before_casts(self.source)) else self.x
        return upsample_nearest(strides.as_suggested(x.to(self.dtype)), self.arguments)

    def shape(self) -> Sequence[int]:
        sides = zip(self.x.shape[2:], self.arguments, strict=True)
        return *self.x.shape[:2], *(side * factor for side, factor in sides)

    def grant(self, wish: Callable[[Tensor, Any], Wish], weight: Any) -> None:
        if self.dtype == torch.float32:
            self.dtype = wish(self.x, weight).dtype or self.dtype


def _factors(x: Tensor, size: Any, scale_factor: Any) -> list[int] | None:
    sides = x.shape[2:]
    if size is not None and scale_factor is None:
        sizes = size if isinstance(size, tuple | list) else [size] * len(sides)
        if len(sizes) != len(sides) or any(type(each) is not int for each in sizes):
            return None
        scale_factor = [wanted / side for wanted, side in zip(sizes, sides, strict=True)]
    elif size is not None:
        return None
    found = whole_factors(scale_factor, len(sides))
    return (
        found
        if found and max(found) <= _MAX_FACTOR and max(found) * max(sides) <= _MAX_SIDE
        else None
    )


@remembered
def _plan(x: Tensor, size: Any, factor: Any, mode: str) -> tuple[list[int], torch.dtype] | str:
    """The factors and the result's dtype, or else why PyTorch must run it."""
    if not rules.is_covered(x):
        return NO_KERNEL
    # A single position has both layouts, and torch goes by its strides.
    if not (3 <= x.dim() <= 5 and x.numel() > x.shape[0] * x.shape[1] and x.is_floating_point()):
        return rules.UNUSUAL
    if (factors := _factors(x, size, factor)) is None:
        return f"it does not grow by whole factors of up to {_MAX_FACTOR}"
    casts = rules.autocast_dtype(x) is not None and x.dtype != torch.float64
    widens = casts and is_autocast_to_float32(_KERNELS[mode].format(x.dim() - 2), x.device.type)
    return factors, torch.float32 if widens else x.dtype


def _is_nearest(mode: Any) -> bool:
    return type(mode) is str and mode in _KERNELS


def _of_call(x: Tensor, options: dict[str, Any], site: Site) -> Call | Declined | None:
    size, mode = options.get("size"), options.get("mode", "nearest")
    if not _is_nearest(mode):
        return None
    recomputes = size is not None and options.get("recompute_scale_factor")
    if options.get("align_corners") is not None or options.get("antialias") or recomputes:
        return Declined(rules.UNUSUAL)
    size = tuple(size) if isinstance(size, torch.Size) else size
    if isinstance(plan := _plan(x, size, options.get("scale_factor"), mode), str):
        return Declined(plan)
    call = _Upsampling(_OP, upsample_nearest, x, plan[0], casts.ABSORBERS)
    call.take_source(site.source)
    call.dtype = torch.promote_types(call.dtype, plan[1])
    return call


def _of_module(x: Tensor, module: Any, site: Site) -> Call | Declined | None:
    return _of_call(x, {name: getattr(module, name) for name in _OPTIONS}, site)


RULES = (
    Rule(
        "interpolate",
        (nn.Upsample, nn.UpsamplingNearest2d),
        (*_OPTIONS, "antialias"),
        _of_module,
        _of_call,
        _OP,
        suits=lambda module: _is_nearest(vars(module).get("mode")),
        takes_source=rules.ELEMENTWISE,
    ),
)
