"""How `patch` runs torch's LayerNorm, RMSNorm and `normalize`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.rules import Call, Declined, Rule, Site
from hybridops._dispatch.dispatcher import DTYPES, NO_KERNEL
from hybridops._ops.common import casts, rules
from hybridops._ops.layer_norm import by_hand
from hybridops._ops.layer_norm.op import is_turned
from hybridops._ops.layer_norm.waiting import RowNorm
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import is_autocast_to_float32, parameter

_OPTIONS = {
    "layer": ("normalized_shape", "weight", "bias", "eps"),
    "rms": ("normalized_shape", "weight", "eps"),
}


@remembered
def _result(
    kind: str, x: Tensor, dtype: torch.dtype, shape: Any, eps: Any, weight: Any, bias: Any
) -> torch.dtype | str:
    """Its dtype, for an input like x with this one; or else why PyTorch must run the call."""
    if not rules.is_covered(x):
        return NO_KERNEL
    is_shape = type(shape) is tuple and all(type(each) is int for each in shape)
    if not (is_shape and shape and x.shape[-len(shape) :] == shape):
        return rules.UNUSUAL
    if type(eps) not in (int, float) or not 0 <= eps < 1e30:
        return rules.UNUSUAL
    if kind == "rms" and not x.is_contiguous():
        return "its input is not contiguous, and PyTorch's result may not be"
    casts = rules.autocast_dtype(x) is not None and dtype != torch.float64
    widens = casts and is_autocast_to_float32(f"{kind}_norm", x.device.type)
    allowed = DTYPES if widens else (dtype, torch.float32) if casts else (dtype,)
    for each in (tensors := rules.present(weight, bias)):
        if not (rules.is_plain(each) and each.shape == shape and each.device == x.device):
            return rules.UNUSUAL
        if each.dtype not in allowed or each.dtype != tensors[0].dtype:
            return rules.UNUSUAL
    return torch.float32 if widens else dtype


def _of_call(kind: str, x: Tensor, options: dict[str, Any], site: Site) -> Call | Declined:
    source, shape, eps = site.source, options.get("normalized_shape"), options.get("eps", 1e-5)
    dtype, shape = (source or x).dtype, tuple(shape) if isinstance(shape, list | tuple) else shape
    if kind == "rms" and options.get("eps") is None:
        eps = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    weights = {name: options.get(name) for name in ("weight", "bias")}
    if isinstance(result := _result(kind, x, dtype, shape, eps, *weights.values()), str):
        return Declined(result)
    crosses = False
    if not x.is_contiguous():
        x, source = source.run() if source else x, None
        crosses = len(shape or ()) == 1 and is_turned(x)
        x = x if crosses else x.contiguous()
    call = RowNorm(x, source, (x.dim() - len(shape or ()), x.dim()), kind, eps)
    call.dtype, call.options = result, weights | {"crosses": crosses}
    call.reads += rules.present(*weights.values())
    return call


def _of_module(kind: str, x: Tensor, module: Any, site: Site) -> Call | Declined:
    options = {name: parameter(module, name) for name in _OPTIONS[kind]}
    found = _of_call(kind, x, options, site)
    if isinstance(found, Call):
        return found
    return rules.declined(found.reason, module, lambda x: getattr(F, f"{kind}_norm")(x, **options))


def _of_normalize(x: Tensor, options: dict[str, Any], site: Site) -> Call | None:
    power, eps = options.get("p", 2), options.get("eps", 1e-12)
    if not all(type(each) in (int, float) for each in (power, eps)) or power != 2:
        return None
    # In float16, PyTorch's usual eps is zero.
    least = torch.finfo((site.source or x).dtype).tiny if x.is_floating_point() else 0
    if not (max(least, 1e-30) <= eps < 1e30 and rules.is_covered(x)):
        return None
    axes = by_hand.axes_along(x, options.get("dim", 1))
    if axes is None or not by_hand.has_known_dtype(x, site.source):
        return None
    return RowNorm(x, site.source, axes, "unit", eps)


def _rule(kind: str, module: type[nn.Module]) -> Rule:
    starts = functools.partial(_of_module, kind), functools.partial(_of_call, kind)
    name = f"{kind}_norm"
    return Rule(
        name, (module,), _OPTIONS[kind], *starts, name, takes_source=rules.ELEMENTWISE, of_rows=True
    )


RULES = (
    _rule("layer", nn.LayerNorm),
    _rule("rms", nn.RMSNorm),
    Rule(
        "normalize",
        (),
        ("p", "dim", "eps"),
        of_call=_of_normalize,
        takes_source=rules.ELEMENTWISE,
        of_rows=True,
    ),
    Rule("permute", (), ("dims", "second", "third", "fourth", "fifth")),
    Rule("transpose", (), ("dim0", "dim1")),
    *by_hand.RULES,
    *casts.RULES,
)
