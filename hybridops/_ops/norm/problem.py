"""The Problem of BatchNorm and GroupNorm, and how kernels see its tensors."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely, divide_up, round_up

# How backward learns the activation's slope: by recomputing it from the input, from one saved bit
# for each element, or by recomputing it from the input and the saved residual. With "output", x is
# a ReLU's result, and there are no statistics. With "one", x is the gradient itself, and
# backward only sums it for the bias.
Slope = Literal["input", "mask", "input_and_residual", "output", "one"]


class NormProblem(NamedTuple):
    """`groups` is 0 for BatchNorm. A `frozen` one uses the running statistics; with none, it is
    only a scale, a bias and an activation.

    GroupNorm's input may first pass a BatchNorm with known statistics: `prologue` names the
    activation after that, or is "none". Backward then gives the gradients as far back as that
    BatchNorm's parameters, and its input's as if its statistics were fixed.
    """

    direction: Literal["forward", "backward"]
    batch: int
    channels: int
    spatial: int
    groups: int
    channels_last: bool
    frozen: bool
    dtype: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    running: torch.dtype | None
    activation: str | None
    residual: bool
    slope: Slope
    prologue: str | None = None

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("eps", "momentum") if self.direction == "forward" else ()

    @property
    def elements(self) -> int:
        return self.batch * self.channels * self.spatial

    @property
    def statistics(self) -> int:
        """How many means there are."""
        return self.batch * self.groups or self.channels

    @property
    def reduced_bytes(self) -> int:
        """What must be read before anything can be written."""
        return self.elements * self.dtype.itemsize * (1 if self.direction == "forward" else 2)

    def backward(self) -> "NormProblem":
        """That of this forward one, if every input wants a gradient."""
        gates = self.residual and self.activation is not None
        slope = "input_and_residual" if gates and self.slope != "mask" else self.slope
        return self._replace(direction="backward", running=None, residual=gates, slope=slope)

    def bucket(self) -> dict[str, Any]:
        view = view_of(self)
        kind = {"planar": view.planar, "folded": view.folded, "wide": view.vector_bytes == 16}
        if self.channels_last and not self.groups:
            return kind | coarsely(batch=1, spatial=self.batch * self.spatial)
        return kind | coarsely(batch=self.batch, spatial=self.spatial)

    def operands(self) -> dict[str, Operand | None]:
        def full(role: Role, present: bool = True) -> Operand | None:
            return Operand(self.dtype, self.elements, role, wide=True) if present else None

        def per_channel(dtype: torch.dtype | None, role: Role = "input") -> Operand | None:
            return None if dtype is None else Operand(dtype, self.channels, role)

        forward = self.direction == "forward"
        saved: Role = "output" if forward else "input"
        mask = Operand(torch.uint8, divide_up(self.elements, 8), saved, wide=True)
        statistics = Operand(torch.float32, 2 * self.statistics, saved)
        shared = {
            "x": full("input"),
            "weight": per_channel(self.weight),
            "bias": per_channel(self.bias),
            "residual": full(
                "input", self.slope == "input_and_residual" or (forward and self.residual)
            ),
            "statistics": None if self.slope in ("output", "one") else statistics,
            "mask": mask if self.slope == "mask" else None,
        }
        prologue: dict[str, Operand | None] = {}
        if self.prologue:
            prologue["prologue_statistics"] = Operand(torch.float32, 2 * self.channels)
            prologue |= dict.fromkeys(
                ["prologue_weight", "prologue_bias"], per_channel(torch.float32)
            )
        if self.prologue and not forward:
            names = ["grad_prologue_weight", "grad_prologue_bias"]
            prologue |= dict.fromkeys(names, per_channel(torch.float32, "output"))
        if forward:
            updated = None if self.frozen else self.running
            return (
                shared
                | {
                    "y": full("output"),
                    "running_mean": per_channel(self.running),
                    "running_var": per_channel(self.running),
                    "next_mean": per_channel(updated, "output"),
                    "next_var": per_channel(updated, "output"),
                }
                | prologue
            )
        return (
            shared
            | {
                "grad_y": full("input", self.slope != "one"),
                "grad_x": full("output", self.slope != "one"),
                "grad_weight": per_channel(self.weight, "output"),
                "grad_bias": per_channel(self.bias, "output"),
                "grad_residual": full("output", self.residual),
            }
            | prologue
        )


class View(NamedTuple):
    """A tensor as `domains` x `channels` x `positions`; `group` neighbouring channels share a mean.

    In a planar view a channel's positions lie together, in runs of `run`, and both are counted in
    vectors. Otherwise a position's channels lie together.

    op, layout                  planar  domains  channels  positions  group
    BatchNorm, contiguous       yes     1        C         N * S      1
    BatchNorm, channels-last    no      1        C         N * S      1
    BatchNorm, short odd S      no      1        C * S     N          S
    GroupNorm, contiguous       yes     1        N * C     S          C / G
    GroupNorm, channels-last    no      N        C         S          C / G
    """

    planar: bool
    domains: int
    channels: int
    positions: int
    run: int
    group: int
    vector: int
    vector_bytes: int
    # Whether a tile's share of the mask is whole bytes.
    whole_bytes: bool
    # Whether a plane's values are channels of their own. Small square planes recur, and get kernels
    # for their size; for others, such as lengths, one kernel reads the size of a group.
    folded: Literal["no", "square", "any"] = "no"
    # In a ragged view, the elements of a run. See cuda/common/place.cuh.
    plane: int = 0

    @property
    def channels_per_column(self) -> int:
        return 1 if self.planar else self.vector

    def unfolded(self) -> "View":
        """The planar view in which each run is a channel of its own, in the order of memory."""
        return self._replace(
            channels=self.channels * self.positions // self.run, positions=self.run
        )


# Up to here, eight channels of a sample make a row that one block can span.
_SHORT_RUN = 256


def view_of(problem: NormProblem, ragged: bool = False) -> View:
    batch, channels, spatial = problem.batch, problem.channels, problem.spatial
    widest = 16 // problem.dtype.itemsize
    group = channels // problem.groups if problem.groups else 1

    def rows(domains: int, width: int, positions: int, group: int) -> View:
        vector = math.gcd(widest, width)
        size = vector * problem.dtype.itemsize
        return View(False, domains, width, positions, 1, group, vector, size, width % 8 == 0)

    def planes(count: int, runs: int) -> View:
        vector = widest if ragged else math.gcd(widest, spatial)
        run = round_up(spatial // vector + 3, 8) if ragged else spatial // vector
        size = vector * problem.dtype.itemsize
        view = View(True, 1, count, runs * run, run, group, vector, size, spatial % 8 == 0)
        return view._replace(plane=spatial) if ragged else view

    if problem.groups and spatial == 1:
        return rows(1, batch * channels, 1, group)
    if problem.groups:
        return (
            rows(batch, channels, spatial, group)
            if problem.channels_last
            else planes(batch * channels, 1)
        )
    if problem.channels_last or spatial == 1:
        return rows(1, channels, batch * spatial, 1)
    # A 7 x 7 plane has no whole vectors, but a sample's row of such planes does.
    if (
        spatial % widest
        and spatial < _SHORT_RUN
        and channels * spatial % widest == 0
        and batch >= 16
    ):
        view = rows(1, channels * spatial, batch, spatial)
        return view._replace(folded="square" if math.isqrt(spatial) ** 2 == spatial else "any")
    return planes(channels, batch)
