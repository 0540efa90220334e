"""The Problem of BatchNorm with max pooling."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely


class Window(NamedTuple):
    height: int
    width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int

    @property
    def tap_dtype(self) -> torch.dtype:
        """A tap is a place in the window, counted row by row."""
        return torch.uint8 if self.height * self.width <= 256 else torch.int32

    def fitted_to(self, height: int, width: int) -> "Window":
        """Kernels walk over whole strides, so one that leaves the input is cut to its edge."""
        if max(self.stride_y, self.stride_x) <= 4:  # and a traced size is spared the guards
            return self
        return self._replace(
            stride_y=min(self.stride_y, height + 2 * self.padding_y),
            stride_x=min(self.stride_x, width + 2 * self.padding_x),
        )


def pooled_length(length: int, size: int, stride: int, padding: int) -> int:
    return (length + 2 * padding - size) // stride + 1


class PoolProblem(NamedTuple):
    """Forward finds the statistics and each window's winner among the raw inputs.

    It also writes the winners' activations if it `activates`, and their taps if it `saves`.
    Backward spreads the winners' `direct` gradient over the input, and adds the statistics' share.
    """

    direction: Literal["forward", "backward"]
    batch: int
    channels: int
    height: int
    width: int
    channels_last: bool
    dtype: torch.dtype
    window: Window
    frozen: bool
    running: torch.dtype | None = None
    activation: str | None = None
    shifted: bool = False
    activates: bool = False
    saves: bool = True

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("eps", "momentum") if self.direction == "forward" else ()

    @property
    def elements(self) -> int:
        return self.batch * self.channels * self.height * self.width

    @property
    def pooled(self) -> tuple[int, int]:
        return (
            pooled_length(self.height, *self.window[0::2]),
            pooled_length(self.width, *self.window[1::2]),
        )

    def bucket(self) -> dict[str, Any]:
        sizes = coarsely(batch=self.batch, height=self.height, width=self.width)
        return sizes | {"odd": not self.channels_last and self.width % 2 == 1}

    def operands(self) -> dict[str, Operand | None]:
        def pooled(dtype: torch.dtype, role: Role, present: bool = True) -> Operand | None:
            elements = self.batch * self.channels * self.pooled[0] * self.pooled[1]
            return Operand(dtype, elements, role, wide=True) if present else None

        def running(role: Role, present: bool = True) -> Operand | None:
            return Operand(self.running, self.channels, role) if self.running and present else None

        per_channel = Operand(torch.float32, self.channels)
        saved: Role = "output" if self.direction == "forward" else "input"
        shared = {
            "x": Operand(self.dtype, self.elements, wide=True),
            "weight": per_channel,
            "statistics": Operand(torch.float32, 2 * self.channels, saved),
            "taps": pooled(self.window.tap_dtype, saved, self.saves),
        }
        if self.direction == "forward":
            return shared | {
                "bias": per_channel,
                "winners": pooled(self.dtype, "output", self.saves or not self.activates),
                "y": pooled(self.dtype, "output", self.activates),
                "shift": per_channel if self.shifted else None,
                "running_mean": running("input"),
                "running_var": running("input"),
                "next_mean": running("output", not self.frozen),
                "next_var": running("output", not self.frozen),
            }
        return shared | {
            "direct": pooled(self.dtype, "input"),
            "grad_weight": per_channel,
            "grad_bias": per_channel,
            "grad_x": Operand(self.dtype, self.elements, "output", wide=True),
        }
