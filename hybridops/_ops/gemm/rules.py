"""How `patch` hands a large `Linear`'s bias to what follows it, which sums its gradient for free.

A bias that nothing takes is cheapest inside torch's product. So the product itself waits.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.rules import Absorber, Call, Declined, Rule, Site
from hybridops._dispatch.operators import wants_gradient
from hybridops._ops.common import rules
from hybridops._ops.gated.op import gated
from hybridops._ops.gated.rules import why_no_value
from hybridops._ops.gemm.op import linear
from hybridops._ops.scale_shift import expression
from hybridops._ops.scale_shift.fork import fork_of
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import has_bias, parameter

# In elements of the result. For less, the host would lose more time than the GPU gains.
_LEAST = 1 << 18
# From here on, `linear` is worth having even where nothing is fused: it sums the bias's gradient
# sooner, and writes the weight's with no cast.
_LEAST_ALONE = 1 << 20


class _Product(expression.Expression):
    """Until the product is made, x is an empty tensor like it."""

    owns_x = owns_shift = True

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor) -> None:
        dtype = rules.autocast_dtype(x) if x.dtype.itemsize <= 4 else None
        super().__init__(x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype))
        self.op, self.arguments, self.options["shift"] = "linear", (x, weight, bias), bias
        self.reads, sums = [x, weight, bias], wants_gradient(bias)
        self.absorbers = _SUMMING if sums else _ACTIVATING
        self._linear: Callable[..., Tensor] = (
            linear if sums and self.x.numel() >= _LEAST_ALONE else F.linear
        )

    def is_ours(self) -> bool:
        return bool(self.fused)

    def is_open_to(self, kind: str) -> bool:
        return kind in self.absorbers and (kind == "mul" or super().is_open_to(kind))

    def is_a_source(self, is_shared: bool) -> bool:
        """A second reader of the biased product alone would have it made again."""
        is_made_once = "residual" in self.options or not is_shared
        return self.absorbers is _SUMMING and is_made_once and super().is_a_source(is_shared)

    def bias(self) -> None:
        return None

    def as_operand(self) -> None:
        return None

    def _multiply_out(self) -> None:
        self.x = self.arguments[0]  # so that the product can have the empty one's memory
        self.x = self._linear(*self.arguments[:2])

    def terms(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        self._multiply_out()
        return super().terms()

    def _forks(self) -> bool:
        return False

    def run(self, copy: Tensor | None = None) -> Tensor:
        activation, value = self.options.get("activation"), self.options.get("value")
        if len(self.fused) > (activation is not None) + (value is not None):
            self._multiply_out()
            return super().run()
        self.x = self.arguments[0]
        if activation and value is None:
            return linear(*self.arguments, activation=activation)
        y = self._linear(*self.arguments)
        return y if value is None else gated(value, y, activation=activation)


def _activate(call: _Product, kind: str, options: dict[str, Any]) -> str | None:
    call.leads = True  # as a gate
    return rules.ACTIVATING[kind](call, kind, options)


def _multiply(call: _Product, kind: str, options: dict[str, Any]) -> str | None:
    """After an activation alone, that is a gate."""
    if call.fused != (call.options.get("activation"),):
        sums = call.absorbers is _SUMMING
        return expression.ABSORBERS[kind](call, kind, options) if sums else rules.NO_PLACE
    value = options["other"]
    if refusal := why_no_value(value, call.x):
        return refusal
    if wants_gradient(value) and not wants_gradient(*call.arguments):
        return rules.EXPOSED
    call.take(kind, "value", value)
    call.absorbers = {}
    return None


_ACTIVATING: dict[str, Absorber] = dict.fromkeys(rules.ACTIVATING, _activate) | {"mul": _multiply}
_SUMMING = {n: each for n, each in expression.ABSORBERS.items() if n != "max_pool2d"} | _ACTIVATING


def _is_large(x: Tensor, outputs: Any) -> bool:
    return x.dim() > 1 and type(outputs) is int and x.numel() * outputs >= _LEAST * x.shape[-1] > 0


@remembered
def _fits(x: Tensor, weight: Any, bias: Any) -> bool:
    if not (rules.is_plain(weight) and rules.is_plain(bias) and rules.is_covered(x)):
        return False
    if weight.shape[1:] != x.shape[-1:] or bias.shape != weight.shape[:1]:
        return False
    is_cast = rules.autocast_dtype(x) is not None and weight.dtype.itemsize <= 4
    is_typed = weight.dtype == x.dtype or (is_cast and weight.is_floating_point())
    return bool(
        is_typed and bias.dtype == weight.dtype and x.device == weight.device == bias.device
    )


def _of_module(x: Tensor, module: Any, _: Site) -> Call | Declined | None:
    if not _is_large(x, vars(module).get("out_features")):
        return None
    weight, bias = parameter(module, "weight"), parameter(module, "bias")
    if _fits(x, weight, bias):
        return _Product(x, weight, bias)
    return Declined("", lambda x: F.linear(x, weight, bias))


def _of_call(x: Tensor, options: dict[str, Any], _: Site) -> Call | None:
    weight, bias = options.get("weight"), options.get("bias")
    if x.dim() == 0 or not (_fits(x, weight, bias) and _is_large(x, options["weight"].shape[0])):
        return None
    return _Product(x, options["weight"], options["bias"])


RULES = (
    Rule(
        "linear",
        (nn.Linear,),
        ("weight", "bias"),
        _of_module,
        _of_call,
        suits=has_bias,
        of_rows=True,
        wish=rules.wish_of_product,
        fork=fork_of,
    ),
)
