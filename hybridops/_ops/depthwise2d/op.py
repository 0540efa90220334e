"""The 2-D depthwise convolution: its calls into the dispatcher, its composition and its gradients.

A `geometry` has the stride, the dilation, and the zeros before and after: down, and then across.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._base.tensors import contiguous, dense, dtype_of, empty_in_layout, new_like
from hybridops._dispatch import dispatcher, flops, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem, Window
from hybridops._ops.layout.op import arranged

# The running mean and variance, the weight, the bias and eps.
Norm = tuple[Tensor, Tensor, Tensor, Tensor, float]


def _problem(
    direction: Literal["forward", "backward"],
    x: Tensor,
    parameters: tuple[Tensor, Tensor | None, Tensor | None],
    geometry: Sequence[int],
) -> Depthwise2dProblem:
    (batch, channels, height, width), (weight, bias, input_bias) = x.shape, parameters
    down, across = Window(weight.shape[-2], *geometry[:4]), Window(weight.shape[-1], *geometry[4:])
    dtypes = x.dtype, weight.dtype, dtype_of(bias), dtype_of(input_bias)
    sizes = batch, channels, height, width, not x.is_contiguous()
    return Depthwise2dProblem(direction, *sizes, down, across, *dtypes)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    geometry: Sequence[int],
    activation: str | None,
    setting: str,
    norm: Norm | None = None,
) -> Results:
    """Neither an activation nor a norm has a gradient here."""
    x, parameters = dense(x), (weight, bias, input_bias)
    problem = _problem("forward", x, parameters, geometry)._replace(activation=activation)
    y = empty_in_layout(x, (*x.shape[:2], *problem.plane), problem.channels_last)
    tensors = x, *map(contiguous, parameters), y
    if norm is None:
        dispatcher.run(problem, setting, tensors)
    else:
        tensors += tuple(map(contiguous, norm[:4]))
        dispatcher.run(problem._replace(norm=norm[0].dtype), setting, tensors, norm[4:])
    return (y,)


def _backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    geometry: Sequence[int],
    setting: str,
) -> Results:
    x, parameters = dense(x), (weight, bias, input_bias)
    problem = _problem("backward", x, parameters, geometry)
    # DistributedDataParallel compares even the stride of the weight's axis of size 1.
    grad_weight = torch.empty_like(weight) if weight.is_contiguous() else new_like(weight)
    gradients = torch.empty_like(x), grad_weight, new_like(bias), new_like(input_bias)
    grad_y = arranged(grad_y, problem.channels_last, setting)
    dispatcher.run(problem, setting, (x, *map(contiguous, parameters), grad_y, *gradients))
    return gradients


def compose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    geometry: Sequence[int],
    activation: str | None = None,
) -> Tensor:
    stride, dilation, before, after = (geometry[i::4] for i in range(4))
    y = x if input_bias is None else x + input_bias.to(x.dtype)[:, None, None]
    if before != after:
        y, before = F.pad(y, (before[1], after[1], before[0], after[0])), (0, 0)
    weight = weight.to(x.dtype).reshape(x.shape[1], 1, *weight.shape[-2:])
    bias = None if bias is None else bias.to(x.dtype)
    return activate(F.conv2d(y, weight, bias, stride, before, dilation, x.shape[1]), activation)


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4], inputs[6]


def _gradients(ctx: Any, grad_y: Tensor) -> Results:
    def whole(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor) -> Tensor:
        return compose(x.float(), weight, bias, input_bias, ctx.options[0]).to(x.dtype)

    if operators.composes_backward():
        return operators.differentiate(whole, ctx.saved_tensors, grad_y)
    return on_kernels.backward(grad_y, *ctx.saved_tensors, *ctx.options)


def _flops(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * weight.shape[-2:].numel()


def _backward_flops(grad_y: Tensor, x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    return flops.of_depthwise_backward(grad_y, x, weight, input_bias=rest[1])


on_kernels = operators.Operator("depthwise2d", (_forward, 1), (_backward, 4), _save, _gradients)
on_kernels.count_flops(_flops, _backward_flops)
