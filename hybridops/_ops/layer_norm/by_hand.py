"""How `patch` finds an RMSNorm that is written out: `x * rsqrt(x.pow(2).mean(-1, True) + eps)`.

Each step waits, until the product with x makes a norm of them. If any other step comes, PyTorch
runs those so far.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridops._base.rules import Absorber, Call, Rule, Site, Source
from hybridops._base.tensors import memory_order
from hybridops._ops.common import rules
from hybridops._ops.common.casts import before_casts
from hybridops._ops.common.rules import NO_PLACE
from hybridops._ops.layer_norm.waiting import RowNorm


def has_known_dtype(x: Tensor, source: Source | None) -> bool:
    """Autocast widens some steps on 16 bits, and not the same ones on every device."""
    return (source or x).dtype.itemsize > 2 or rules.autocast_dtype(x) is None


def axes_along(x: Tensor, dim: Any) -> tuple[int, int] | None:
    """Those of a reduction, if the kernels keep the layout of x for them."""
    dims = dim if type(dim) in (tuple, list) else [dim]
    if not dims or any(type(each) is not int or not -x.dim() <= each < x.dim() for each in dims):
        return None
    ordered = sorted(each % x.dim() for each in dims)
    axes = ordered[0], ordered[-1] + 1
    is_kept = x.is_contiguous() or (len(dims) == 1 and axes[0] > 0 and memory_order(x))
    return axes if is_kept and ordered == list(range(*axes)) else None


class _Steps(Call):
    leads = True
    axes, eps = (0, 0), 0.0

    def __init__(self, x: Tensor, source: Source | None) -> None:
        super().__init__("square", torch.square, x, (), {"mean": _mean})
        self.steps: list[Callable[[Tensor], Tensor]] = [torch.square]
        self.take_source(source)

    def then(self, step: Callable[[Tensor], Tensor], absorbers: dict[str, Absorber]) -> None:
        self.steps.append(step)
        self.absorbers = absorbers

    def run(self) -> Tensor:
        x = self.source.run() if self.source else self.x
        return functools.reduce(lambda value, step: step(value), self.steps, x)

    def is_ours(self) -> bool:
        return False

    def shape(self) -> None:
        return None


def _mean(call: _Steps, _: str, options: dict[str, Any]) -> str | None:
    axes = axes_along(call.x, options.get("dim"))
    if axes is None or options.get("keepdim") is not True or len(options) != 2:
        return NO_PLACE
    call.axes = axes
    call.then(lambda x: x.mean(tuple(range(*axes)), True), {"add": _add, "rsqrt": _root})
    return None


def _add(call: _Steps, _: str, options: dict[str, Any]) -> str | None:
    if type(eps := options["other"]) not in (int, float) or not 0 <= eps < 1e30:
        return NO_PLACE
    call.eps = eps
    call.then(functools.partial(operator.add, eps), {"rsqrt": _root})
    return None


def _root(call: _Steps, _: str, options: dict[str, Any]) -> str | None:
    if options:
        return NO_PLACE
    call.then(torch.rsqrt, dict.fromkeys(["mul", "mul of a source"], _multiply))
    return None


def _multiply(call: _Steps, _: str, options: dict[str, Any]) -> str | None:
    """By what was squared, or by what that was cast from."""
    inner, given = before_casts(call.source), options.get("source")
    if given is None:
        is_input = inner is None and options["other"] is call.x
    else:
        is_input = given is call.source or given is inner
    # PyTorch's product has the layout of its left factor.
    if not (is_input and (options["is_left"] or call.x.is_contiguous())):
        return NO_PLACE
    call.successor = RowNorm(call.x, call.source, call.axes, "rms", call.eps)
    return None


def _of_square(x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    exponent = options.get("exponent", 2)
    if type(exponent) not in (int, float) or exponent != 2 or options.keys() - {"exponent"}:
        return None
    fits = x.dim() > 1 and rules.is_covered(x) and has_known_dtype(x, site.source)
    return _Steps(x, site.source) if fits else None


def _of_power(x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    return _of_square(x, options, site) if options else None


RULES = (
    Rule(
        "pow", (), ("exponent",), None, _of_power, takes_source=rules.ELEMENTWISE, is_a_reason=False
    ),
    Rule("square", (), (), None, _of_square, takes_source=rules.ELEMENTWISE, is_a_reason=False),
    # It starts nothing, but tells of a method that may have such a norm.
    Rule("rsqrt", (), (), of_call=lambda *_: None, of_rows=True),
)
