"""SyncBatchNorm: reduce, one collective, apply; and the same again backward.

With the setting "torch", PyTorch's ops stand in for each kernel, and the messages stay the same. So
ranks need not agree on a backend. Every rank, an empty one too, must build the same autograd graph,
because that sets the order of backward's collectives.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hybridops._base.activations import activate, backpropagate, gate, is_gate, name_of
from hybridops._base.plan import divide_up
from hybridops._base.tensors import (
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
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.common import masks
from hybridops._ops.merge import reference as merge_reference
from hybridops._ops.merge.problem import MergeProblem
from hybridops._ops.norm import op as norm
from hybridops._ops.norm.arithmetic import affine, normalized, spread, through_statistics
from hybridops._ops.norm.batch_norm import State, checked
from hybridops._ops.sync_norm import ranks
from hybridops._ops.sync_norm.problem import Stage, SyncNormProblem
from hybridops._runtime.torch_private import keep_in_order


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
    dispatcher.run(problem, setting, [tensors[name] if each else None for name, each in operands])


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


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
        dispatcher.run(problem, setting, tensors, scalars)
        return found
    given = {n: t for n, t in zip(problem.operands(), tensors, strict=True) if t is not None}
    for name, result in merge_reference.expected(problem, given, *scalars).items():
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
    messages = ranks.gathered(_message(x, setting), group)
    updated = operators.next_statistics(*running, False, in_place)
    statistics, count = _merge(messages, running, updated, (eps, momentum), setting)
    y = torch.empty_like(x)
    mask = x.new_empty(divide_up(x.numel(), 8), dtype=torch.uint8) if masked else None
    if setting == "torch":
        y.copy_(activate(affine(normalized(x, statistics), weight, bias, residual), activation))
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
        normal = normalized(x, statistics)
        gated = backpropagate(affine(normal, weight, bias, residual), widened(grad_y), activation)
        plain, projected = gated.sum(_axes(x)), (gated * normal).sum(_axes(x))
        level, tilt = (ranks.add_up(torch.stack([plain, projected], 1), group) / count).unbind(1)
        grad_x = through_statistics(gated, normal, spread(level, x), spread(tilt, x))
        grad_x *= spread(statistics[:, 1], x)
        found = affine(grad_x, weight, None), projected, plain, gated
        return [None if t is None else t.copy_(v) for t, v in zip(gradients, found, strict=True)]
    slope = norm.slope_from(mask, residual)
    residual = None if residual is None else laid_out_like(residual, x)
    totals, names = torch.empty_like(statistics), ("x", "weight", "bias", "residual")
    tensors = {f"grad_{name}": each for name, each in zip(names, gradients, strict=True)}
    tensors |= {"x": x, "weight": contiguous(weight), "bias": contiguous(bias), "mask": mask}
    tensors |= {"residual": residual, "statistics": statistics, "grad_y": laid_out_like(grad_y, x)}
    tensors |= {"totals": totals, "population": count}
    _run("backward", "reduce", setting, tensors, activation, False, slope)
    ranks.add_up(totals, group)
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
    if operators.composes_backward():
        if mask is not None:
            grad_y, activation = gate(masks.unpacked(mask, x), grad_y, activation), None

        def whole(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
            def mean_of(values: Tensor) -> Tensor:
                return spread(ranks.Sum.apply(values.sum(_axes(x)), group) / count, x)

            centred = widened(x) - mean_of(widened(x))
            normal = centred * (mean_of(centred.square()) + eps).rsqrt()
            return activate(affine(normal, weight, bias, residual), activation).to(x.dtype)

        found: Results = operators.differentiate(whole, (x, weight, bias, residual), grad_y)
    else:
        options = activation, for_residual and activation is not None, group, setting
        saved = x, weight, bias, residual, statistics, count, mask
        found = _sync_norm.backward(grad_y, *saved, *options)
        # Even an empty gradient must go on, as the other ranks wait for this one's earlier layers.
        if x.numel() == 0:
            found = grad_y, *found[1:3], grad_y if for_residual else None
    return (*found[:3], grad_y) if for_residual and activation is None else found


_sync_norm = operators.StatefulOperator(
    "sync_norm", (_forward, 6), (_backward, 4), _save, _gradients
)
# A compiler orders ops by their sizes, and those differ between ranks.
for _each in (_sync_norm.forward, _sync_norm.backward):
    keep_in_order(_each.op)
    _each.recurs = False


def sync_batch_norm(
    x: Tensor,
    *arguments: *norm.Arguments,
    group: str,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`batch_norm` in training, over the batches of all ranks of the group with this name."""
    mean, var, weight, bias, _, momentum, eps = checked(x, arguments, whole_batch=False)
    activation = name_of(activation)
    if x.shape[1] == 0:
        raise ValueError(f"x must have a channel, but has shape {tuple(x.shape)}")
    residual, setting = conform_residual(residual, x), dispatcher.kernel_setting(x)
    differentiable = operators.wants_gradient(x, weight, bias, residual)
    masked = differentiable and residual is not None and is_gate(activation) and bool(setting)
    options = momentum, eps, activation, masked, group, setting or "torch"
    x = x if is_dense(x) else x.contiguous()
    return _sync_norm(differentiable, x, mean, var, weight, bias, residual, *options)


def step_together(module: Any, x: Tensor, **options: Any) -> Tensor:
    group = ranks.group_of(module).group_name
    return State(module).step(x, sync_batch_norm, group=group, **options)
