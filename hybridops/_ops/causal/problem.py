"""The Problem of a causal depthwise convolution over sequences that are read where they lie."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely
from hybridops._ops.depthwise.problem import DepthwiseProblem


class CausalProblem(NamedTuple):
    """x may be a slice of a wider tensor. All others are dense, and the large ones lie as x does.

    A row is a position of a channels-last x, and a channel of any other. `unit` elements divide
    x's address, its strides and its rows. A `packed` problem has an id for each position. One
    that is `continued` has the positions before the first, as [sample][position][channel].
    """

    direction: Literal["forward", "backward"]
    batch: int
    channels: int
    length: int
    channels_last: bool
    batch_stride: int
    row_stride: int
    unit: int
    width: int
    dtype: torch.dtype
    weight: torch.dtype
    bias: torch.dtype | None
    activation: str | None
    packed: bool
    continued: bool

    @property
    def strides(self) -> tuple[int, int, int]:
        """Those of x, as (batch, channels, length)."""
        inner = (1, self.row_stride) if self.channels_last else (self.row_stride, 1)
        return self.batch_stride, *inner

    @property
    def plain(self) -> DepthwiseProblem:
        """The convolution of a dense x, with nothing packed or continued."""
        window = self.width, 1, self.width - 1, 0
        return DepthwiseProblem(
            *self[:5], *window, self.dtype, self.weight, self.bias, None, self.activation
        )

    def bucket(self) -> dict[str, Any]:
        return coarsely(batch=self.batch, length=self.length) | {"batch_stride": 0, "row_stride": 0}

    def operands(self) -> dict[str, Operand | None]:
        def small(prefix: str, role: Role) -> dict[str, Operand | None]:
            wide = role == "input"
            state = Operand(self.dtype, self.batch * (self.width - 1) * self.channels, role)
            bias = Operand(self.bias, self.channels, role, wide) if self.bias else None
            return {
                f"{prefix}weight": Operand(self.weight, self.channels * self.width, role, wide),
                f"{prefix}bias": bias,
                f"{prefix}initial": state if self.continued else None,
            }

        shape = self.batch, self.channels, self.length
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        dense = Operand(self.dtype, self.batch * self.channels * self.length, wide=True)
        result = dense._replace(role="output")
        ids = Operand(torch.int32, self.batch * self.length) if self.packed else None
        given = {"x": Operand(self.dtype, last + 1, wide=self.unit > 1)} | small("", "input")
        if self.direction == "forward":
            return given | {"ids": ids, "y": result}
        return given | {"ids": ids, "grad_y": dense, "grad_x": result} | small("grad_", "output")
