"""The Problem of a depthwise convolution over images."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, coarsely
from hybridops._ops.depthwise.problem import DepthwiseProblem

NORM = "mean", "variance", "gain", "offset"


class Window(NamedTuple):
    """Along one axis. `before` and `after` are the zeros at its ends."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @classmethod
    def centred(cls, taps: int, stride: int, dilation: int) -> "Window":
        """With as many zeros as it reaches."""
        reach = dilation * (taps - 1)
        return cls(taps, stride, dilation, reach // 2, reach - reach // 2)

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return self.dilation * (self.taps - 1)

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - self.reach - 1) // self.stride + 1


class Depthwise2dProblem(NamedTuple):
    """`down` is the window along the height, and `across` that along the width.

    Only a forward that gets no gradient has an activation. Before that it may have a BatchNorm with
    known statistics, whose tensors are those of NORM, in the dtype `norm`.
    """

    direction: Literal["forward", "backward"]
    batch: int
    channels: int
    height: int
    width: int
    channels_last: bool
    down: Window
    across: Window
    dtype: torch.dtype
    weight: torch.dtype
    bias: torch.dtype | None
    input_bias: torch.dtype | None
    activation: str | None = None
    norm: torch.dtype | None = None

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("eps",) if self.norm else ()

    @property
    def plane(self) -> tuple[int, int]:
        """That of the result."""
        return self.down.outputs(self.height), self.across.outputs(self.width)

    @property
    def flat(self) -> DepthwiseProblem:
        """One along a single axis, with the same parameters and the same sums for them."""
        sizes = self.batch, self.channels, 1, False, self.down.taps * self.across.taps, 1, 0, 0
        dtypes = self.dtype, self.weight, self.bias, self.input_bias
        return DepthwiseProblem(self.direction, *sizes, *dtypes, None)

    def bucket(self) -> dict[str, Any]:
        sizes = coarsely(batch=self.batch, height=self.height, width=self.width)
        return sizes | {"run": 1 if self.channels_last else math.gcd(self.width, 8)}

    def operands(self) -> dict[str, Operand | None]:
        planes, (height, width) = self.batch * self.channels, self.plane
        sizes = dict.fromkeys(["x", "grad_x"], planes * self.height * self.width)
        sizes |= dict.fromkeys(["y", "grad_y"], planes * height * width)
        found = {
            name: each._replace(elements=sizes[name]) if each and name in sizes else each
            for name, each in self.flat.operands().items()
        }
        return found | (dict.fromkeys(NORM, Operand(self.norm, self.channels)) if self.norm else {})
