"""What a NormProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._base.activations import (
    activate,
    backpropagate,
    clear_of_kinks,
    gate,
    is_open,
)
from hybridops._ops.common import masks
from hybridops._ops.norm.arithmetic import through_statistics
from hybridops._ops.norm.problem import NormProblem


class Operands:
    """Sees the operands with four axes, in the order of memory. Two of them count the channels."""

    def __init__(self, problem: NormProblem, given: Mapping[str, Tensor]) -> None:
        self.problem, self.given = problem, given
        groups = problem.groups or problem.channels
        sizes = [problem.batch, groups, problem.channels // groups]
        self.positions = 1 if problem.channels_last else 3
        self.shape = [*sizes[: self.positions], problem.spatial, *sizes[self.positions :]]
        within = 3 if problem.channels_last else 2
        self.group_axes = (self.positions, within, *([] if problem.groups else [0]))
        self.channel_axes = 0, self.positions

    def whole(self, name: str) -> Tensor:
        return self.given[name].view(self.shape)

    def spread(self, values: Tensor, axes: tuple[int, ...]) -> Tensor:
        return values.float().reshape([1 if i in axes else n for i, n in enumerate(self.shape)])

    def per_channel(self, name: str, default: float = 0.0) -> Tensor:
        if name not in self.given:
            return self.given["x"].new_full((), default, dtype=torch.float32)
        return self.spread(self.given[name], self.channel_axes)

    def factor(self, name: str, default: float = 0.0) -> Tensor:
        if name not in self.given:
            return self.per_channel(name, default)
        return self.spread(self.given[name], self.axes_of(name))

    def axes_of(self, name: str) -> tuple[int, ...]:
        """Those that a factor is broadcast over."""
        return self.channel_axes[self.problem.factors[name].per_sample :]

    def weight(self) -> Tensor:
        return self.per_channel("weight", 1.0) * self.factor("scale", 1.0)

    def known(self, name: str, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The means, and the reciprocals of the standard deviations."""
        if name not in self.given:
            return self.per_channel(name, 0.0), self.per_channel(name, 1.0)
        return self.spread(self.given[name][0::2], axes), self.spread(self.given[name][1::2], axes)

    def before_prologue_activation(self) -> Tensor:
        mean, rstd = self.known("prologue_statistics", self.channel_axes)
        scale = rstd * self.per_channel("prologue_weight")
        return (self.whole("x") - mean).mul_(scale).add_(self.per_channel("prologue_bias"))

    def input(self) -> Tensor:
        """A float32 copy of x, past the prologue."""
        if self.problem.is_biased:
            return self.whole("x") + self.factor("input_bias")
        if not self.problem.prologue:
            return self.whole("x").to(torch.float32, copy=True)
        return activate(self.before_prologue_activation(), self.prologue_activation)

    @property
    def prologue_activation(self) -> str | None:
        return None if self.problem.prologue == "none" else self.problem.prologue

    def before_activation(self, mean: Tensor, rstd: Tensor) -> Tensor:
        value = self.input().sub_(mean).mul_(rstd * self.weight())
        value += self.per_channel("bias") * self.factor("scale", 1.0) + self.factor("shift")
        return value.add_(self.whole("residual")) if "residual" in self.given else value


def _forward(operands: Operands, eps: float, momentum: float) -> dict[str, Tensor]:
    problem, found = operands.problem, {}
    if problem.frozen:
        mean, variance = (
            operands.per_channel("running_mean") - operands.factor("input_bias"),
            operands.per_channel("running_var", 1 - eps),
        )
    else:
        variance, mean = torch.var_mean(
            operands.input(), operands.group_axes, correction=0, keepdim=True
        )
        values = problem.elements // problem.statistics
        unbiased = variance * (values / max(values - 1, 1))
        whole_mean = mean if problem.groups else mean + operands.factor("input_bias")
        found["next_mean"] = operands.per_channel("running_mean").lerp(whole_mean, momentum)
        found["next_var"] = operands.per_channel("running_var").lerp(unbiased, momentum)
    rstd = (variance + eps).rsqrt()
    found["statistics"] = torch.stack([mean, rstd], -1).view(-1, 2).expand(problem.statistics, 2)
    return found | output(operands, mean, rstd)


def output(operands: Operands, mean: Tensor, rstd: Tensor) -> dict[str, Tensor]:
    """y, and the mask if there is one."""
    problem, found = operands.problem, {}
    if problem.slope == "mask":
        residual = operands.whole("residual")
        clear_of_kinks(residual, operands.before_activation(mean, rstd), problem.activation)
    value = operands.before_activation(mean, rstd)
    if problem.slope == "mask":
        found["mask"] = masks.packed(is_open(value, problem.activation))
    return found | {"y": activate(value, problem.activation)}


def incoming(problem: NormProblem, grad_y: Tensor) -> Tensor:
    """A float32 copy, in the memory order of x."""
    if problem.crossed:
        grad_y = grad_y.view(problem.batch, problem.channels, problem.spatial).mT
    return grad_y.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def gated(operands: Operands, mean: Tensor, rstd: Tensor) -> Tensor:
    """A float32 copy of the gradient before the activation."""
    problem, activation = operands.problem, operands.problem.activation
    gradient = incoming(problem, operands.given["grad_y"]).view(operands.shape)
    if activation is None:
        return gradient
    if problem.slope == "mask":
        return gate(masks.unpacked(operands.given["mask"], gradient), gradient, activation)
    clear_of_kinks(operands.whole("x"), operands.before_activation(mean, rstd), activation)
    return backpropagate(operands.before_activation(mean, rstd), gradient, activation)


def _backward(operands: Operands) -> dict[str, Tensor]:
    problem, axes = operands.problem, operands.channel_axes
    if problem.prologue:
        before = operands.before_prologue_activation
        clear_of_kinks(operands.whole("x"), before(), operands.prologue_activation)
    mean, rstd = operands.known("statistics", operands.group_axes)
    gradient, normal = gated(operands, mean, rstd), operands.input().sub_(mean).mul_(rstd)
    plain, projected = (
        each.sum(operands.positions, keepdim=True) for each in (gradient, gradient * normal)
    )
    scale = operands.factor("scale", 1.0)
    found = {"grad_bias": (plain * scale).sum(axes), "grad_weight": (projected * scale).sum(axes)}
    terms = {
        "scale": projected * operands.per_channel("weight", 1.0)
        + plain * operands.per_channel("bias"),
        "shift": plain,
    }
    if problem.residual:
        found["grad_residual"] = gradient.to(problem.dtype, copy=True)
    gradient *= operands.weight()
    if not problem.frozen:
        tilt = (gradient * normal).mean(operands.group_axes, keepdim=True)
        level = gradient.mean(operands.group_axes, keepdim=True)
        gradient = through_statistics(gradient, normal, level, tilt)
    gradient *= rstd
    del normal
    terms["input_bias"] = gradient
    found |= {f"grad_{name}": terms[name].sum(operands.axes_of(name)) for name in problem.factors}
    if problem.prologue:
        gradient = backpropagate(before(), gradient, operands.prologue_activation)
        mean, rstd = operands.known("prologue_statistics", axes)
        found["grad_prologue_bias"] = gradient.sum(axes)
        found["grad_prologue_weight"] = (
            (operands.whole("x") - mean).mul_(rstd).mul_(gradient).sum(axes)
        )
        gradient *= rstd * operands.per_channel("prologue_weight")
    return found | {"grad_x": gradient}


def expected(
    problem: NormProblem, given: Mapping[str, Tensor], **scalars: float
) -> dict[str, Tensor]:
    rows = problem.batch * problem.spatial, problem.channels
    slices = {n: given[n].as_strided(rows, (rows[1] + gap, 1)) for n, gap in problem.gaps.items()}
    operands = Operands(problem, {**given, **slices})
    return _forward(operands, **scalars) if problem.direction == "forward" else _backward(operands)
