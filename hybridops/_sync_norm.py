"""SyncBatchNorm: reduce, one collective, apply; and the same again backward.

With the setting "torch", PyTorch's ops stand in for each kernel, and the messages stay the same. So
ranks need not agree on a backend. Every rank, an empty one too, must build the same autograd graph,
because that sets the order of backward's collectives.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hybridops import _batch_norm, _dispatch, _merge_reference, _norm, _operator, _ranks
from hybridops._activations import CLOSED_SLOPES, activate, backpropagate, check_activation
from hybridops._merge_problem import MergeProblem
from hybridops._norm_problem import Slope
from hybridops._operator import Results
from hybridops._plan import divide_up
from hybridops._sync_norm_problem import Stage, SyncNormProblem
from hybridops._tensors import (
    conform_residual,
    contiguous,
    dense,
    dtype_of,
    in_layout,
    is_dense,
    laid_out_like,
    new_like,
    widened,
)


def _run(
    direction: Literal["forward", "backward"],
    stage: Stage,
    setting: str,
    tensors: dict[str, Any],
    *options: Any,
) -> None:
    x = tensors["x"]
    batch, channels = x.shape[:2]
    sizes = batch, channels, x.numel() // (batch * channels), not x.is_contiguous()
    dtypes = x.dtype, dtype_of(tensors.get("weight")), dtype_of(tensors.get("bias"))
    problem = SyncNormProblem(direction, stage, *sizes, *dtypes, *options)
    operands = problem.operands().items()
    _dispatch.run(problem, setting, [tensors[name] if each else None for name, each in operands])


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _spread(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _affine(
    normal: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    y = normal if weight is None else normal * _spread(weight, normal)
    y = y if bias is None else y + _spread(bias, y)
    return y if residual is None else y + residual


def _normal(x: Tensor, statistics: Tensor) -> Tensor:
    return (widened(x) - _spread(statistics[:, 0], x)) * _spread(statistics[:, 1], x)


def _message(x: Tensor, setting: str) -> Tensor:
    channels = x.shape[1]
    if x.numel() and setting != "torch":
        message = x.new_empty((channels + 1, 2), dtype=torch.float32)
        _run("forward", "reduce", setting, {"x": x, "totals": message})
        return message
    message = widened(x.new_zeros((channels + 1, 2)))
    if x.numel():
        values = x.numel() // channels
        variance, mean = torch.var_mean(widened(x), _axes(x), correction=0)
        message[:-1, 0], message[:-1, 1] = mean, variance * values
        message[-1, 0].fill_(values)
    return message


def _merge(
    messages: Tensor, running: Results, updated: Results, scalars: tuple[float, float], setting: str
) -> tuple[Tensor, Tensor]:
    """The statistics and the count of all ranks."""
    problem = MergeProblem(len(messages), messages.shape[1] // 2 - 1, dtype_of(running[0]))
    found = messages.new_empty((problem.channels, 2)), messages.new_empty(1)
    tensors = messages, *map(contiguous, running), *updated, *found
    if setting != "torch":
        _dispatch.run(problem, setting, tensors, scalars)
        return found
    given = {n: t for n, t in zip(problem.operands(), tensors, strict=True) if t is not None}
    for name, result in _merge_reference.expected(problem, given, *scalars).items():
        given[name].copy_(result)
    return found


def _forward(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    momentum: float,
    eps: float,
    activation: str | None,
    masked: bool,
    group: str,
    setting: str,
    in_place: bool = False,
) -> Results:
    x, running = dense(x), (running_mean, running_var)
    messages = _ranks.gathered(_message(x, setting), group)
    updated = _operator.next_statistics(*running, False, in_place)
    statistics, count = _merge(messages, running, updated, (eps, momentum), setting)
    y = torch.empty_like(x)
    mask = x.new_empty(divide_up(x.numel(), 8), dtype=torch.uint8) if masked else None
    if setting == "torch":
        y.copy_(activate(_affine(_normal(x, statistics), weight, bias, residual), activation))
    elif x.numel():
        tensors = {"x": x, "weight": contiguous(weight), "bias": contiguous(bias), "y": y}
        tensors |= {"statistics": statistics, "mask": mask}
        tensors["residual"] = None if residual is None else laid_out_like(residual, x)
        options = activation, residual is not None, "mask" if masked else "input"
        _run("forward", "apply", setting, tensors, *options)
    return y, *updated, statistics, count, mask


def _backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    count: Tensor,
    mask: Tensor | None,
    activation: str | None,
    for_residual: bool,
    group: str,
    setting: str,
) -> Results:
    """The gradients of x, weight, bias and residual. Those of the parameters are this rank's."""
    grad_residual = torch.empty_like(x) if for_residual else None
    gradients = torch.empty_like(x), new_like(weight), new_like(bias), grad_residual
    if setting == "torch" or not x.numel():
        normal = _normal(x, statistics)
        gated = backpropagate(_affine(normal, weight, bias, residual), widened(grad_y), activation)
        plain, projected = gated.sum(_axes(x)), (gated * normal).sum(_axes(x))
        level, tilt = (_ranks.add_up(torch.stack([plain, projected], 1), group) / count).unbind(1)
        grad_x = (gated - _spread(level, x) - normal * _spread(tilt, x)) * _spread(
            statistics[:, 1], x
        )
        found = _affine(grad_x, weight, None, None), projected, plain, gated
        return [None if t is None else t.copy_(v) for t, v in zip(gradients, found, strict=True)]
    slope: Slope = "input" if mask is None else "mask"
    if residual is not None:
        slope, residual = "input_and_residual", laid_out_like(residual, x)
    totals, names = torch.empty_like(statistics), ("x", "weight", "bias", "residual")
    tensors = {f"grad_{name}": each for name, each in zip(names, gradients, strict=True)}
    tensors |= {"x": x, "weight": contiguous(weight), "bias": contiguous(bias), "mask": mask}
    tensors |= {"residual": residual, "statistics": statistics, "grad_y": laid_out_like(grad_y, x)}
    tensors |= {"totals": totals, "population": count}
    _run("backward", "reduce", setting, tensors, activation, False, slope)
    _ranks.add_up(totals, group)
    _run("backward", "apply", setting, tensors, activation, for_residual, slope)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], saved: Results) -> None:
    x, _, _, weight, bias, residual, _, eps, activation, masked, group, setting = inputs
    needed = residual if activation is not None and not masked else None
    ctx.save_for_backward(x, weight, bias, needed, *saved)
    ctx.options = not dense(x).is_contiguous(), eps, activation, group, setting


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    x, weight, bias, residual, statistics, count, mask = ctx.saved_tensors
    channels_last, eps, activation, group, setting = ctx.options
    x, for_residual = in_layout(x, channels_last), ctx.needs_input_grad[5]
    if _operator.composes_backward():
        if mask is not None:
            grad_y, activation = _norm.unmask(grad_y, mask, x, activation), None

        def whole(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
            def mean_of(values: Tensor) -> Tensor:
                return _spread(_ranks.Sum.apply(values.sum(_axes(x)), group) / count, x)

            centred = widened(x) - mean_of(widened(x))
            normal = centred * (mean_of(centred.square()) + eps).rsqrt()
            return activate(_affine(normal, weight, bias, residual), activation).to(x.dtype)

        found: Results = _operator.differentiate(whole, (x, weight, bias, residual), grad_y)
    else:
        options = activation, for_residual and activation is not None, group, setting
        saved = x, weight, bias, residual, statistics, count, mask
        found = _registered_backward(grad_y, *saved, *options)
        # Even an empty gradient must go on, as the other ranks wait for this one's earlier layers.
        if x.numel() == 0:
            found = grad_y, *found[1:3], grad_y if for_residual else None
    return (*found[:3], grad_y) if for_residual and activation is None else found


_registered_forward = _operator.Registered(
    "sync_norm",
    _forward,
    "Tensor x, Tensor? running_mean, Tensor? running_var, Tensor? weight, Tensor? bias, "
    "Tensor? residual, float momentum, float eps, str? activation, bool masked, str group, "
    "str setting",
    results=6,
)
_registered_backward = _operator.Registered(
    "sync_norm_backward",
    _backward,
    "Tensor grad_y, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor statistics, "
    "Tensor count, Tensor? mask, str? activation, bool for_residual, str group, str setting",
    results=4,
)
_sync_norm = _operator.StatefulOperator(_registered_forward, _save, _gradients)
# A compiler orders ops by their sizes, and those differ between ranks.
for _each in (_registered_forward, _registered_backward):
    _each.op.register_effect(torch._library.effects.EffectType.ORDERED)


def sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    group: str,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`batch_norm` in training, over the batches of all ranks of the group with this name."""
    state = running_mean, running_var, weight, bias
    momentum, eps = _batch_norm.check_batch_norm(
        x, *state, training, momentum, eps, whole_batch=False
    )
    check_activation(activation)
    if x.shape[1] == 0:
        raise ValueError(f"x must have a channel, but has shape {tuple(x.shape)}")
    residual, setting = conform_residual(residual, x), _dispatch.kernel_setting(x)
    recorded = _operator.wants_gradient(x, weight, bias, residual)
    masked = recorded and residual is not None and activation in CLOSED_SLOPES and bool(setting)
    options = momentum, eps, activation, masked, group, setting or "torch"
    return _sync_norm(recorded, x if is_dense(x) else x.contiguous(), *state, residual, *options)


def step(norm: Any, x: Tensor, **options: Any) -> Tensor:
    group = _ranks.group_of(norm).group_name
    return _batch_norm.State(norm).step(sync_batch_norm, x, group=group, **options)
