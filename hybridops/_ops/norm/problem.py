"""The Problem of BatchNorm and GroupNorm, and how kernels see its tensors."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely, divide_up, round_up, widest_in

# How backward learns the activation's slope: by recomputing it from the input, from one saved bit
# for each element, or by recomputing it from the input and the saved residual.
Slope = Literal["input", "mask", "input_and_residual"]


class Factor(NamedTuple):
    """A small tensor that is broadcast over the positions, and perhaps over more."""

    dtype: torch.dtype
    per_sample: bool
    per_channel: bool = True

    def operand(self, batch: int, channels: int, role: Role = "input") -> Operand:
        length = (batch if self.per_sample else 1) * (channels if self.per_channel else 1)
        return Operand(self.dtype, length, role)


class NormProblem(NamedTuple):
    """`groups` is 0 for BatchNorm. A `frozen` one uses the running statistics; with none, it is
    only a scale, a bias and an activation.

    GroupNorm's input may first pass a BatchNorm with known statistics: `prologue` names the
    activation after that, or is "none". Backward then gives the gradients as far back as that
    BatchNorm's parameters, and its input's as if its statistics were fixed.

    A GroupNorm may have an `input_bias` before it, and a `scale` and a `shift` after it. A forward
    BatchNorm may have an `input_bias` for each channel, which changes only its statistics. In a
    `crossed` backward, the incoming gradient is contiguous though x is channels-last. Where x or
    that gradient is a slice of a channels-last tensor, a `gap` of so many values follows each
    position.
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
    input_bias: Factor | None = None
    scale: Factor | None = None
    shift: Factor | None = None
    crossed: bool = False
    x_gap: int = 0
    grad_y_gap: int = 0

    @property
    def gaps(self) -> dict[str, int]:
        """By the operand's name, for those that have one."""
        return {name: n for name, n in (("x", self.x_gap), ("grad_y", self.grad_y_gap)) if n}

    @property
    def factors(self) -> dict[str, Factor]:
        given = {"input_bias": self.input_bias, "scale": self.scale, "shift": self.shift}
        return {name: each for name, each in given.items() if each}

    @property
    def is_biased(self) -> bool:
        """Whether the bias must be added to each value."""
        return bool(self.input_bias and self.groups)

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
        found = self._replace(direction="backward", running=None, residual=gates, slope=slope)
        return found if self.groups else found._replace(input_bias=None)

    def bucket(self) -> dict[str, Any]:
        view = view_of(self)
        kind = {"planar": view.planar, "folded": view.folded, "wide": view.vector_bytes == 16}
        kind |= {f"{name}_gap": True for name in self.gaps}
        if self.channels_last and not self.groups:
            return kind | coarsely(batch=1, spatial=self.batch * self.spatial)
        return kind | coarsely(batch=self.batch, spatial=self.spatial)

    def operands(self) -> dict[str, Operand | None]:
        def full(role: Role, present: bool = True) -> Operand | None:
            return Operand(self.dtype, self.elements, role, wide=True) if present else None

        def sliced(name: str) -> Operand:
            between = (self.batch * self.spatial - 1) * self.gaps.get(name, 0)
            return Operand(self.dtype, self.elements + between, wide=True)

        def per_channel(dtype: torch.dtype | None, role: Role = "input") -> Operand | None:
            return None if dtype is None else Operand(dtype, self.channels, role)

        forward = self.direction == "forward"
        saved: Role = "output" if forward else "input"
        mask = Operand(torch.uint8, divide_up(self.elements, 8), saved, wide=True)
        statistics = Operand(torch.float32, 2 * self.statistics, saved)
        shared = {
            "x": sliced("x"),
            "weight": per_channel(self.weight),
            "bias": per_channel(self.bias),
            "residual": full(
                "input", self.slope == "input_and_residual" or (forward and self.residual)
            ),
            "statistics": statistics,
            "mask": mask if self.slope == "mask" else None,
        }
        extras: dict[str, Operand | None] = {}
        if self.prologue:
            extras["prologue_statistics"] = Operand(torch.float32, 2 * self.channels)
            extras |= dict.fromkeys(
                ["prologue_weight", "prologue_bias"], per_channel(torch.float32)
            )
        if self.prologue and not forward:
            names = ["grad_prologue_weight", "grad_prologue_bias"]
            extras |= dict.fromkeys(names, per_channel(torch.float32, "output"))
        extras |= factor_operands(self.factors, self.batch, self.channels, not forward)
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
                | extras
            )
        return (
            shared
            | {
                "grad_y": sliced("grad_y"),
                "grad_x": full("output"),
                "grad_weight": per_channel(self.weight, "output"),
                "grad_bias": per_channel(self.bias, "output"),
                "grad_residual": full("output", self.residual),
            }
            | extras
        )


def factor_operands(
    factors: dict[str, Factor], batch: int, channels: int, with_gradients: bool
) -> dict[str, Operand | None]:
    found: dict[str, Operand | None] = {n: f.operand(batch, channels) for n, f in factors.items()}
    if with_gradients:
        found |= {f"grad_{n}": f.operand(batch, channels, "output") for n, f in factors.items()}
    return found


def can_cross(channels: int, spatial: int) -> bool:
    """Whether a contiguous gradient can be read in place beside channels-last tensors."""
    return channels % 8 == 0 and spatial % 8 == 0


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
    crossed: bool = False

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
        vector = widest_in(width, widest)
        size = vector * problem.dtype.itemsize
        view = View(False, domains, width, positions, 1, group, vector, size, width % 8 == 0)
        return view._replace(crossed=problem.crossed)

    def planes(count: int, runs: int) -> View:
        vector = widest if ragged else widest_in(spatial, widest)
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
