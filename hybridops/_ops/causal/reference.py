"""The causal convolution in plain PyTorch."""

import torch
import torch.nn.functional as F

from hybridops._base import activations
from hybridops._base.tensors import widened
from hybridops._ops.causal.problem import CausalProblem

Tensor = torch.Tensor


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None, ids: Tensor | None
) -> Tensor:
    length, width = x.shape[-1], weight.shape[-1]
    x = F.pad(x, (width - 1, 0)) if initial is None else torch.cat((initial.mT, x), -1)
    total = x.new_zeros(()) if bias is None else bias[:, None]
    for tap in range(width):
        reach = width - 1 - tap
        values = x[..., tap : tap + length]
        if ids is not None:
            # The states, or the zeros in their place, belong to the sequence that comes first.
            earlier = torch.cat((ids[:, :1].expand(-1, reach), ids), 1)[:, :length]
            values = values.where(((earlier == ids) & (ids >= 0))[:, None], 0)
        total = total + values * weight[:, tap, None]
    return total


def _finish(total: Tensor, ids: Tensor | None, activation: str | None) -> Tensor:
    y = activations.activate(total, activation)
    return y if ids is None else y.where(ids[:, None] >= 0, 0)


def compose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    ids: Tensor | None,
    activation: str | None,
) -> Tensor:
    """`initial` is (batch, width - 1, channels)."""
    wide = widened(x)
    bias, initial = (each if each is None else each.to(wide.dtype) for each in (bias, initial))
    total = _convolve(wide, weight.to(wide.dtype), bias, initial, ids)
    return _finish(total, ids, activation).to(x.dtype)


def expected(problem: CausalProblem, given: dict[str, Tensor]) -> dict[str, Tensor]:
    batch, channels, length = shape = problem.batch, problem.channels, problem.length
    ids = given.get("ids")
    if ids is not None:
        # Sequences of 97 positions and of 3, and every fifth of them is padding.
        places = torch.arange(ids.numel(), device=ids.device)
        numbers = places // 100 * 2 + (places % 100 < 3)
        ids = ids.copy_(numbers.where(numbers % 5 != 3, -1)).view(batch, length)
    shapes = {"weight": (channels, -1), "bias": (-1,), "initial": (batch, -1, channels)}
    leaves = {name: given[name].view(each) for name, each in shapes.items() if name in given}
    leaves["x"] = given["x"].as_strided(shape, problem.strides)
    leaves = {name: each.float().detach().requires_grad_() for name, each in leaves.items()}

    def in_order(tensor: Tensor) -> Tensor:
        return tensor.mT if problem.channels_last else tensor

    with torch.enable_grad():
        optional = leaves.get("bias"), leaves.get("initial")
        total = _convolve(leaves["x"], leaves["weight"], *optional, ids)
        y = in_order(_finish(total, ids, problem.activation))
    if problem.direction == "forward":
        return {"y": y.detach()}
    kinks = activations.near_kinks(in_order(total.detach()), problem.activation)
    grad_y = given["grad_y"].view(y.shape).masked_fill_(kinks, 0)
    gradients = torch.autograd.grad(y, list(leaves.values()), grad_y.float())
    found = {f"grad_{name}": each for name, each in zip(leaves, gradients, strict=True)}
    return found | {"grad_x": in_order(found["grad_x"])}
