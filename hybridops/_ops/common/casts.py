"""Under `patch`, the casts to float32 and back that libraries write around an op."""

import functools
from typing import Any

import torch
from torch import Tensor

from hybridops._base.rules import Absorber, Call, Rule, Site, Source
from hybridops._base.tensors import memory_order
from hybridops._dispatch.dispatcher import DTYPES
from hybridops._ops.common import rules
from hybridops._ops.common.rules import NO_PLACE


class _Widening(Call):
    """A cast to float32, which a kernel need not make."""

    def __init__(self, x: Tensor, source: Source | None, is_spent: bool) -> None:
        super().__init__("cast", Tensor.float, x, (), {})
        self.take_source(source)
        self.dtype, self.is_exposed = torch.float32, not is_spent

    def run(self) -> Tensor:
        return (self.source.run() if self.source else self.x).float()

    def is_ours(self) -> bool:
        return False

    def is_a_source(self, is_shared: bool) -> bool:
        return True


def before_casts(source: Source | None) -> Source | None:
    return source.source if source is not None and isinstance(source.call, _Widening) else source


def _dtype_of(kind: str, options: dict[str, Any], x: Tensor) -> torch.dtype | None:
    """If the call changes no more than the dtype."""
    given: Any = options.get("other" if kind == "type_as" else "dtype")
    if len(options) != (kind != "float"):
        return None
    if kind != "float" and rules.is_plain(given):
        return given.dtype if given.device == x.device else None
    return torch.float32 if kind == "float" else given if type(given) is torch.dtype else None


def _cast(call: Call, kind: str, options: dict[str, Any]) -> str | None:
    dtype = _dtype_of(kind, options, call.x)
    # A value that is rounded and then widened again may have been rounded on purpose.
    if dtype is None or not (
        dtype == call.dtype or (dtype in DTYPES and call.dtype == torch.float32)
    ):
        return NO_PLACE
    call.dtype = dtype
    return None


def _of_cast(kind: str, x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    dtype, source = _dtype_of(kind, options, x), site.source
    if dtype == (source or x).dtype:
        return source
    widens = dtype == torch.float32 and (source or x).dtype.itemsize == 2
    fits = widens and x.dim() > 1 and (x.is_contiguous() or memory_order(x)) and rules.is_covered(x)
    return _Widening(x, source, site.is_spent) if fits else None


_OPTIONS = {
    "to": ("dtype", "device", "non_blocking", "copy", "memory_format"),
    "type_as": ("other",),
    "float": (),
}
ABSORBERS: dict[str, Absorber] = dict.fromkeys(_OPTIONS, _cast)
RULES = tuple(
    Rule(
        kind,
        (),
        names,
        None,
        functools.partial(_of_cast, kind),
        takes_source=rules.ELEMENTWISE,
        is_a_reason=False,
    )
    for kind, names in _OPTIONS.items()
)
