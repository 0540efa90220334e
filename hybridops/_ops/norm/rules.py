"""How `patch` runs torch's BatchNorm, GroupNorm and InstanceNorm, and what those absorb."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.rules import Absorber, Call, Declined, Rule, Site, Source
from hybridops._dispatch.operators import wants_gradient
from hybridops._ops.common import rules, strides
from hybridops._ops.common.rules import ACTIVATING, NO_PLACE, NUMBERS, present
from hybridops._ops.norm import factors
from hybridops._ops.norm.batch_norm import State, batch_norm
from hybridops._ops.norm.group_norm import group_norm
from hybridops._ops.norm.instance_norm import arguments_of, instance_norm
from hybridops._ops.pool.functions import norm_and_pool
from hybridops._ops.pool.rules import POOLING
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import (
    AnyBatchNorm,
    AnyInstanceNorm,
    check_rank,
    parameter,
    unbatched_rank,
)

_STATE = dict.fromkeys(["running_mean", "running_var", "weight", "bias"])
_OF_BATCH: dict[str, Any] = _STATE | {"training": False, "momentum": 0.1, "eps": 1e-5}
_OF_INSTANCE: dict[str, Any] = _STATE | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5}
_OF_GROUP: dict[str, Any] = {"num_groups": None, "weight": None, "bias": None, "eps": 1e-5}


def _add(call: Call, _: str, options: dict[str, Any]) -> str | None:
    other = options["other"]
    if "residual" in call.options or "pooling" in call.options:
        return NO_PLACE
    if rules.is_plain(other) and other.dtype != call.dtype:
        return "the add promotes"
    if refusal := rules.why_no_residual(call.x, other):
        return refusal
    call.take("add", "residual", other)
    call.is_exposed = not options["is_spent"]
    return None


def _modulate(call: Call, kind: str, options: dict[str, Any]) -> str | None:
    other, x = options["other"], call.x
    is_factor = rules.is_plain(other) and factors.fits(other, x) and other.numel() < x.numel()
    if kind == "add" and not is_factor:
        return _add(call, kind, options)
    name = "scale" if kind == "mul" else "shift"
    if not is_factor or call.fused not in ((), ("scale",)) or name in call.options:
        return NO_PLACE
    if other.dtype != x.dtype or other.device != x.device:
        return "{} promotes"
    # Backward reads both. PyTorch's add would leave the model free to change its operand.
    call.take(name, name, other.clone() if kind == "add" and torch.is_grad_enabled() else other)
    return None


ENDING: dict[str, Absorber] = ACTIVATING | {"add": _add}
AFTER_BATCH = ENDING | POOLING
_AFTER_GROUP = ACTIVATING | {"add": _modulate, "mul": _modulate}


def waiting_norm(
    op: str,
    function: Callable[..., Tensor],
    x: Tensor,
    arguments: Sequence[Any],
    absorbers: Mapping[str, Absorber],
    state: Sequence[Any],
    counter: Tensor | None = None,
) -> Call:
    """`state` starts as the arguments of `batch_norm` do."""
    call = Call(op, function, x, arguments, absorbers)
    call.reads += present(*state[:4])
    call.leads, call.writes = True, (state[0], state[1], counter) if state[4] else ()
    return call


def _is_positive(eps: Any) -> bool:
    return isinstance(eps, NUMBERS) and bool(eps > 0)


def _fits_batch_norm(x: Tensor, *arguments: Any) -> bool:
    mean, var, weight, bias, training, momentum, eps = arguments
    if not rules.are_per_channel(present(mean, var, weight, bias), x, (x.dtype, torch.float32)):
        return False
    if not (_is_positive(eps) and isinstance(momentum, NUMBERS) and isinstance(training, bool)):
        return False
    if training and x.numel() == x.shape[1]:
        return False
    if mean is None or var is None:
        return training and mean is var
    return not (mean.requires_grad or var.requires_grad)


def _fits_instance_norm(x: Tensor, *arguments: Any) -> bool:
    return x.dim() > 2 and math.prod(x.shape[2:]) > 1 and _fits_batch_norm(x, *arguments)


def _fits_group_norm(x: Tensor, groups: Any, weight: Any, bias: Any, eps: Any) -> bool:
    tensors = present(weight, bias)
    if not (rules.are_per_channel(tensors, x, rules.dtypes_for(x)) and _is_positive(eps)):
        return False
    return isinstance(groups, int) and 0 < groups < x.numel() and x.shape[1] % groups == 0


def _is_elementwise(*arguments: Any) -> bool:
    """Whether it uses its running statistics, and has no backward."""
    return arguments[4] is False and not torch.is_grad_enabled()


_batch_obstacle = rules.obstacle_to(_fits_batch_norm, _is_elementwise)
_instance_obstacle = rules.obstacle_to(_fits_instance_norm, _is_elementwise)
_group_obstacle = rules.obstacle_to(_fits_group_norm)


def batch_norm_or_pool(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    if "pooling" in options:
        bias, activation = options.get("input_bias"), options.get("activation")
        ending = {"pooling": options["pooling"], "shift": None if bias is None else bias.flatten()}
        return norm_and_pool(x, *arguments, activation=activation, **ending)
    # Only the ops have a channels-last layout for these.
    if x.dim() not in (4, 5) and not (
        x.is_contiguous() or strides.batch_norm_keeps_order(x, *arguments)
    ):
        x = x.contiguous()
    return batch_norm(x, *arguments, **options)


@remembered
def _can_join(x: Tensor, dtype: torch.dtype, *arguments: Any) -> bool:
    """Whether the op before it, which gives this dtype, can do its work. x is like its input."""
    *tensors, training, _, _ = arguments
    is_known = training is False and len(present(*tensors)) == 4 and _fits_batch_norm(x, *arguments)
    is_typed = is_known and tensors[0].dtype in (dtype, torch.float32)
    return is_typed and not wants_gradient(*tensors)


def _joined(source: Source, arguments: Sequence[Any]) -> Call | None:
    if not _can_join(source.x, source.dtype, *arguments):
        return None
    call = source.call.with_norm((*arguments[:4], arguments[6] * 1.0))
    call.source = source
    return call


def of_batch_module(x: Tensor, module: Any, site: Site, op: str = "batch_norm") -> Call | Declined:
    check_rank(module, x)
    state = State(module)
    if site.source is not None:
        if state.counter is None and (call := _joined(site.source, state.arguments)):
            return call
        x = site.source.run()
    if obstacle := _batch_obstacle(x, *state.arguments):
        return rules.declined(obstacle, module, lambda x: state.step(x, F.batch_norm))
    how = state.step, x, (batch_norm_or_pool,), AFTER_BATCH
    return waiting_norm(op, *how, state.arguments, state.counter)


def _filled(defaults: dict[str, Any], options: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(options.get(name, default) for name, default in defaults.items())


def _of_batch_call(x: Tensor, options: dict[str, Any], site: Site) -> Call | Declined:
    given = _filled(_OF_BATCH, options)
    if site.source is not None:
        if call := _joined(site.source, given):
            return call
        x = site.source.run()
    if obstacle := _batch_obstacle(x, *given):
        return Declined(obstacle)
    return waiting_norm("batch_norm", batch_norm_or_pool, x, given, AFTER_BATCH, given)


def _of_group(x: Tensor, given: Sequence[Any], site: Site) -> Call:
    if x.dim() not in (4, 5) or not (site.keeps_layout or strides.group_norm_keeps_layout(x)):
        x = x.contiguous()
    state = None, None, given[1], given[2], False
    return waiting_norm("group_norm", group_norm, x, given, _AFTER_GROUP, state)


def _of_group_module(x: Tensor, module: Any, site: Site) -> Call | Declined:
    given = module.num_groups, parameter(module, "weight"), parameter(module, "bias"), module.eps
    if obstacle := _group_obstacle(x, *given):
        return rules.declined(obstacle, module, lambda x: F.group_norm(x, *given))
    return _of_group(x, given, site)


def _of_group_call(x: Tensor, options: dict[str, Any], site: Site) -> Call | Declined:
    given = _filled(_OF_GROUP, options)
    obstacle = _group_obstacle(x, *given)
    return Declined(obstacle) if obstacle else _of_group(x, given, site)


def _of_instance(x: Tensor, given: Sequence[Any], site: Site) -> Call:
    if x.dim() not in (4, 5) or not site.keeps_layout:
        x = x.contiguous()
    return waiting_norm("instance_norm", instance_norm, x, given, ENDING, given)


def _of_instance_module(x: Tensor, module: Any, site: Site) -> Call | Declined:
    check_rank(module, x)
    if x.dim() == unbatched_rank(module) or x.shape[1] != module.num_features:
        return Declined("its input has no batch, or another number of channels")
    given = arguments_of(module)
    if obstacle := _instance_obstacle(x, *given):
        return rules.declined(obstacle, module, lambda x: F.instance_norm(x, *given))
    return _of_instance(x, given, site)


def _of_instance_call(x: Tensor, options: dict[str, Any], site: Site) -> Call | Declined:
    given = _filled(_OF_INSTANCE, options)
    obstacle = _instance_obstacle(x, *given)
    return Declined(obstacle) if obstacle else _of_instance(x, given, site)


def _rule(op: str, modules: Sequence[Any], defaults: dict[str, Any], *starts: Any) -> Rule:
    return Rule(op, tuple(modules), tuple(defaults), *starts)._replace(
        op=op,
        is_ordered=True,
        is_traced=True,
        takes_bias=rules.is_per_channel if op == "batch_norm" else factors.fits,
        takes_source=("conv2d", "depthwise_conv2d") * (op == "batch_norm"),
        keeps_layout=op != "batch_norm",
    )


_BATCH = AnyBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_INSTANCE = AnyInstanceNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
RULES = (
    _rule("batch_norm", _BATCH, _OF_BATCH, of_batch_module, _of_batch_call),
    _rule("group_norm", [nn.GroupNorm], _OF_GROUP, _of_group_module, _of_group_call),
    _rule("instance_norm", _INSTANCE, _OF_INSTANCE, _of_instance_module, _of_instance_call),
)
