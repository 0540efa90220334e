"""The Problem of a depthwise convolution along one axis."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, Step, Workspace, by_name, coarsely, divide_up


class DepthwiseProblem(NamedTuple):
    """`left` and `right` are the zeros that pad each end."""

    direction: Literal["forward", "backward"]
    batch: int
    channels: int
    length: int
    channels_last: bool
    width: int
    dilation: int
    left: int
    right: int
    dtype: torch.dtype
    weight: torch.dtype
    bias: torch.dtype | None
    input_bias: torch.dtype | None
    activation: str | None

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return self.dilation * (self.width - 1)

    @property
    def output_length(self) -> int:
        return self.length + self.left + self.right - self.reach

    def bucket(self) -> dict[str, Any]:
        ragged = not self.channels_last and self.length * self.dtype.itemsize % 16 > 0
        return coarsely(batch=self.batch, length=self.length) | {"ragged": ragged}

    def operands(self) -> dict[str, Operand | None]:
        def parameters(prefix: str, role: Role) -> dict[str, Operand | None]:
            found = {"weight": Operand(self.weight, self.channels * self.width, role)}
            for name, dtype in (("bias", self.bias), ("input_bias", self.input_bias)):
                if dtype is not None:
                    found[name] = Operand(dtype, self.channels, role)
            return {prefix + name: found.get(name) for name in ("weight", "bias", "input_bias")}

        rows = self.batch * self.channels
        x = Operand(self.dtype, rows * self.length, wide=True)
        y = Operand(self.dtype, rows * self.output_length, wide=True)
        shared = {"x": x} | parameters("", "input")
        if self.direction == "forward":
            return shared | {"y": y._replace(role="output")}
        gradients = {"grad_y": y, "grad_x": x._replace(role="output")}
        return shared | gradients | parameters("grad_", "output")


def partials(problem: DepthwiseProblem, team: int) -> Workspace:
    """[member][sum][channel]. The sums are each tap's, the bias's, and the input bias's."""
    return Workspace(torch.float32, team * (problem.width + 2) * problem.channels)


def finish_step(problem: DepthwiseProblem, team: int) -> Step:
    """Adds up the members' partials. A block has `helpers` threads for each of its sums."""
    threads, helpers = 256, 1 if team <= 8 else 8 if team <= 128 else 32
    blocks = divide_up((problem.width + 2) * problem.channels, threads // helpers)
    arguments = by_name("partials", "grad_weight", "grad_bias", "grad_input_bias")
    arguments |= {"channels": problem.channels, "width": problem.width, "team": team}
    return Step("depthwise", "depthwise_finish", blocks, threads, {"helpers": helpers}, arguments)
