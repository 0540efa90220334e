"""Has `FlopCounterMode` count our convolutions and products as it counts torch's.

Importing its module would import Triton, so the formulas are entered once someone else has.
"""

import sys
from collections.abc import Callable
from typing import Any

from hybridops._runtime.torch_private import dispatch_modes

_MODULE = "torch.utils.flop_counter"

# By op. Each takes the op's arguments, and its result as `out_val`.
FORMULAS: dict[Any, Callable[..., int]] = {}


def formula_of(op: Any) -> Callable[..., int]:
    """For one of torch's own ops."""
    formula: Callable[..., int] = sys.modules[_MODULE].flop_registry[op]
    return formula


def enter_formulas() -> None:
    """For the counters to come, and for those that are running: each has a copy of the registry."""
    if module := sys.modules.get(_MODULE):
        counters: list[Any] = [getattr(mode, "counter", None) for mode in dispatch_modes()]
        for holder in (module, *(each for each in counters if hasattr(each, "flop_registry"))):
            for op, formula in FORMULAS.items():
                holder.flop_registry.setdefault(op, formula)
