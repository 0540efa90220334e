"""The Problem of a pool, a resize or a pad. Each output takes a few inputs along each axis."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, coarsely, widest_in

Sizes = tuple[int, ...]


class Rule(NamedTuple):
    """Which inputs an output takes, and whether it keeps their maximum or else a weighted sum.

    A `window` has its size, stride, padding and dilation for each axis. A pad's is one input wide.
    `variant` is torch's `count_include_pad`, "nearest-exact" or `align_corners`, or tells that a
    pad reflects where it would replicate. The `factors` are the user's, if any.
    """

    kind: Literal["window", "adaptive", "nearest", "linear", "pad"]
    is_max: bool = False
    variant: bool = False
    window: tuple[Sizes, ...] = ()
    divisor: int | None = None
    factors: tuple[float | None, ...] = ()


class ResampleProblem(NamedTuple):
    """x has `inputs` positions on its one to three axes, and y has `outputs`.

    Forward, the source is x. Backward, it is the gradient of y. It has any `strides`, and if it is
    `aligned`, it starts on a 16-byte boundary. The result is dense. A maximum's `winners` are
    places in a plane of x. They lie as y does, which `saves_last` tells.
    """

    direction: Literal["forward", "backward"]
    rule: Rule
    batch: int
    channels: int
    inputs: Sizes
    outputs: Sizes
    strides: Sizes
    aligned: bool
    dtype: torch.dtype
    result: torch.dtype
    channels_last: bool
    saves_last: bool | None = None

    @property
    def planes(self) -> tuple[Sizes, Sizes]:
        """That of the source, and that of the result."""
        is_forward = self.direction == "forward"
        return (self.inputs, self.outputs) if is_forward else (self.outputs, self.inputs)

    @property
    def leads_last(self) -> bool:
        """Whether the larger of the two tensors has its channels last."""
        source, result = map(math.prod, self.planes)
        return self.channels_last if result >= source else self.strides[1] == 1

    def dense_strides(self, plane: Sizes, channels_last: bool) -> Sizes:
        inner, count = self.channels if channels_last else 1, math.prod(plane)
        steps = (inner * math.prod(plane[axis + 1 :]) for axis in range(len(plane)))
        return self.channels * count, 1 if channels_last else count, *steps

    def bucket(self) -> dict[str, Any]:
        counts = {"inputs": math.prod(self.inputs), "outputs": math.prod(self.outputs)}
        layout = {"channels": widest_in(self.channels, 8), "strides": self.strides[1] == 1}
        return coarsely(batch=self.batch * self.channels, **counts) | layout

    def operands(self) -> dict[str, Operand | None]:
        (source, result), planes = self.planes, self.batch * self.channels
        shape = self.batch, self.channels, *source
        last = sum((n - 1) * step for n, step in zip(shape, self.strides, strict=True))
        winners = Operand(torch.int32, planes * math.prod(self.outputs), wide=True)
        if self.direction == "forward":
            winners = winners._replace(role="output")
        return {
            "source": Operand(self.dtype, last + 1, wide=self.aligned),
            "result": Operand(self.result, planes * math.prod(result), "output", True),
            "winners": None if self.saves_last is None else winners,
        }
