"""How `patch` finds gates, and the rules of all activations, since any may be absorbed."""

import functools
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hybridops._base.activations import MODULES, activate, name_of_call
from hybridops._base.rules import Call, Declined, Rule, Site
from hybridops._base.tensors import is_dense
from hybridops._dispatch.dispatcher import NO_KERNEL
from hybridops._dispatch.operators import wants_gradient
from hybridops._ops.common import rules
from hybridops._ops.gated.op import gated, of_halves
from hybridops._runtime.replay import step
from hybridops._runtime.torch_private import is_gradient_watched

# The activations that wait to see whether they are a gate.
_GATES = "silu", "gelu", "sigmoid"


class _Half(NamedTuple):
    whole: Tensor
    dim: int
    is_second: bool

    def completes(self, other: "_Half") -> bool:
        is_same_cut = self.whole is other.whole and self.dim == other.dim
        return is_same_cut and self.is_second != other.is_second


# Those that patched code has cut, by their tensors.
_halves = WeakIdKeyDictionary()


def why_no_value(value: Any, gate: Tensor) -> str | None:
    if not rules.is_plain(value) or (value.device, value.dtype) != (gate.device, gate.dtype):
        return rules.NO_PLACE
    if (value.shape, value.stride()) != (gate.shape, gate.stride()):
        return "{} broadcasts, or mixes layouts"
    return None


class _Gate(Call):
    """Until it is multiplied, it is PyTorch's activation."""

    leads = True

    def __init__(self, gate: Tensor, activation: str, is_spent: bool) -> None:
        super().__init__("gated", activate, gate, (activation,), {"mul": _multiply})
        self.fused, self.is_exposed = (activation,), not is_spent

    def is_ours(self) -> bool:
        return "value" in self.options

    def run(self) -> Tensor:
        gate, (activation,), value = self.x, self.arguments, self.options.get("value")
        if value is None:
            return activate(gate, activation)
        half, other = _halves.get(gate), _halves.get(value)
        # The halves then get no gradient of their own, so no code may be left to ask for one.
        is_joint = half is not None and other is not None and half.completes(other)
        if is_joint and not (self.is_exposed or any(map(is_gradient_watched, (gate, value)))):
            return of_halves(half.whole, half.dim, 1 if half.is_second else -1, activation)
        return gated(value, gate, activation=activation)


def _multiply(call: Call, kind: str, options: dict[str, Any]) -> str | None:
    value, gate = options["other"], call.x
    if refusal := why_no_value(value, gate):
        return refusal
    # PyTorch's sigmoid keeps only its result, and its product only what the other factor needs.
    keeps_more = call.arguments == ("sigmoid",) and call.is_exposed
    if wants_gradient(value, gate) and (keeps_more or not gate.requires_grad):
        return rules.EXPOSED
    call.take(kind, "value", value)
    call.absorbers, call.is_exposed = {}, call.is_exposed or not options["is_spent"]
    return None


def _of_activation(kind: str, x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    activation = name_of_call(kind, options)
    if activation is None or options.get("inplace") or x.dim() < 2 or not rules.is_covered(x):
        return None
    return _Gate(x, activation, site.is_spent)


def _of_activation_module(kind: str, x: Tensor, module: Any, site: Site) -> Call | None:
    return _of_activation(kind, x, vars(module), site)


def _activations() -> list[Rule]:
    found = {"relu6": Rule("relu6", (), ())}
    for module, (kind, options) in MODULES.items():
        modules = found[kind].modules if kind in found else ()
        found[kind] = Rule(kind, (*modules, module), options)
    for kind in _GATES:
        found[kind] = found[kind]._replace(
            of_module=functools.partial(_of_activation_module, kind),
            of_call=functools.partial(_of_activation, kind),
            is_a_reason=False,
        )
    return [*found.values()]


def _can_be_halved(x: Tensor, dim: Any) -> bool:
    return type(dim) is int and -x.dim() <= dim < x.dim() and x.shape[dim] % 2 == 0 and is_dense(x)


@step
def _cut(x: Tensor, dim: int) -> Any:
    halves = x.chunk(2, dim)
    for half in halves:
        _halves[half] = _Half(x, dim % x.dim(), half is halves[1])
    return halves


def _of_chunk(x: Tensor, options: dict[str, Any], _: Site) -> Declined | None:
    """PyTorch cuts the halves. A gate that gets both can then write one gradient for the whole."""
    dim, chunks = options.get("dim", 0), options.get("chunks")
    is_worth = options.keys() <= {"dim", "chunks"} and wants_gradient(x) and rules.is_covered(x)
    is_two = type(chunks) is int and chunks == 2
    is_halved = is_worth and is_two and _can_be_halved(x, dim)
    return Declined("", functools.partial(_cut, dim=dim)) if is_halved else None


class _Glu(Call):
    def shape(self) -> None:
        return None


def _of_glu(x: Tensor, options: dict[str, Any], _: Site) -> Call | Declined:
    if not rules.is_covered(x):
        return Declined(NO_KERNEL)
    if not _can_be_halved(x, dim := options.get("dim", -1)):
        return Declined(rules.UNUSUAL)
    return _Glu("glu", of_halves, x, (dim, 1, "sigmoid"), {})


def _of_glu_module(x: Tensor, module: Any, site: Site) -> Call | Declined:
    dim = module.dim
    found = _of_glu(x, {"dim": dim}, site)
    return found if isinstance(found, Call) else found._replace(run=lambda x: F.glu(x, dim))


RULES = (
    *_activations(),
    Rule("chunk", (), ("chunks", "dim"), of_call=_of_chunk, is_a_reason=False),
    Rule("glu", (nn.GLU,), ("dim",), _of_glu_module, _of_glu, "glu", of_rows=True),
)
