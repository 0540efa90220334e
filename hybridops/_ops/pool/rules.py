"""How `patch` finds the pool after a BatchNorm."""

from typing import Any

from torch import nn

from hybridops._base.rules import Absorber, Call, Rule
from hybridops._ops.common.rules import NO_PLACE
from hybridops._ops.pool.functions import MAX_WINDOW_SIDE

UNUSUAL_POOL = "{} has a dilation, ceil_mode or return_indices, or sizes of no kernel"


def pooling_of(options: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    if options.get("ceil_mode") or options.get("return_indices") or "kernel_size" not in options:
        return None
    if options.get("dilation", 1) not in (1, (1, 1), [1, 1]):
        return None
    sizes = options["kernel_size"], options.get("stride"), options.get("padding", 0)
    numbers = (n for each in sizes for n in (each if isinstance(each, tuple | list) else [each]))
    usual = all(n is None or (isinstance(n, int) and n <= MAX_WINDOW_SIDE) for n in numbers)
    return sizes if usual else None


def _pool(call: Call, kind: str, options: dict[str, Any]) -> str | None:
    if call.x.dim() != 4 or "residual" in call.options or "pooling" in call.options:
        return NO_PLACE
    if (pooling := pooling_of(options)) is None:
        return UNUSUAL_POOL
    call.take(kind, "pooling", pooling)
    return None


POOLING: dict[str, Absorber] = {"max_pool2d": _pool}
_OPTIONS = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"
RULES = (
    Rule("max_pool2d", (nn.MaxPool2d,), _OPTIONS),
    *(Rule(f"avg_pool{n}d", (getattr(nn, f"AvgPool{n}d"),)) for n in (1, 2, 3)),
)
