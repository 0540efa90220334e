"""The Problem of `scale_shift`."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, divide_up
from hybridops._ops.norm.problem import Factor, NormProblem

# How backward learns the activation's slope: by recomputing it from all the inputs, from one saved
# bit for each element, or from the output of a ReLU, which is then given as x.
Slope = Literal["input", "mask", "output"]

INPUTS = "x", "scale", "shift", "residual"
NUMBERS = "factor", "offset", "gain"
# In elements. From here on, blocks do better to follow the order of memory than a channel.
_LONG_PLANE = 4096


class ScaleShiftProblem(NamedTuple):
    """`activation((x * scale * factor + shift + offset + residual * residual_scale) * gain)`.

    x is seen as `batch` by `channels` by `spatial`, whatever its own axes are. Without `numbers`,
    the factor and the gain are 1, and the offset is 0. Backward writes those `gradients` that are
    named; the incoming one is `crossed` as in a NormProblem. If
    it `scales_residual`, that scale is like the other, and gets no gradient.
    """

    direction: Literal["forward", "backward"]
    batch: int
    channels: int
    spatial: int
    channels_last: bool
    dtype: torch.dtype
    result: torch.dtype
    scale: Factor | None = None
    shift: Factor | None = None
    residual: torch.dtype | None = None
    numbers: bool = False
    activation: str | None = None
    slope: Slope = "input"
    gradients: tuple[str, ...] = ()
    crossed: bool = False
    scales_residual: bool = False

    @property
    def scalars(self) -> tuple[str, ...]:
        return NUMBERS if self.numbers else ()

    @property
    def factors(self) -> dict[str, Factor]:
        return {name: f for name, f in (("scale", self.scale), ("shift", self.shift)) if f}

    @property
    def summed(self) -> dict[str, Factor]:
        """The factors that get a gradient."""
        return {name: each for name, each in self.factors.items() if name in self.gradients}

    @property
    def recomputes(self) -> bool:
        """Whether it computes the activation's input."""
        return self.direction == "forward" or bool(self.activation and self.slope == "input")

    def as_norm(self) -> NormProblem:
        """One that is cut in the same way. Its vectors suit the widest of the dtypes."""
        per_sample = any(each.per_sample for each in self.factors.values())
        follows_memory = not (self.channels_last or self.summed) and self.spatial >= _LONG_PLANE
        dtypes = self.dtype, self.result, self.residual or self.dtype
        groups = self.channels if per_sample or follows_memory else 0
        sizes = self.batch, self.channels, self.spatial, groups, self.channels_last
        widest = max(dtypes, key=lambda each: each.itemsize)
        rest = None, None, None, None, False
        return NormProblem(
            self.direction, *sizes, True, widest, *rest, "input", crossed=self.crossed
        )

    def backward(self) -> "ScaleShiftProblem":
        """That of this forward one, if every input wants a gradient."""
        full = own_gradients(self.dtype, self.result, self.residual, self.changes, self.scales)
        return self._replace(
            direction="backward",
            gradients=tuple(n for n in INPUTS if n in full or n in self.factors),
        )

    @property
    def changes(self) -> bool:
        return bool(self.activation or self.numbers or self.scales_residual)

    @property
    def scales(self) -> bool:
        return bool(self.scale or self.numbers)

    def bucket(self) -> dict[str, Any]:
        return self.as_norm().bucket()

    def operands(self) -> dict[str, Operand | None]:
        elements, forward = self.batch * self.channels * self.spatial, self.direction == "forward"

        def full(
            dtype: torch.dtype | None, is_there: object, role: Role = "input"
        ) -> Operand | None:
            return Operand(dtype, elements, role, wide=True) if dtype and is_there else None

        def small(factor: Factor | None, is_there: object, role: Role = "input") -> Operand | None:
            return factor.operand(self.batch, self.channels, role) if factor and is_there else None

        mask = Operand(torch.uint8, divide_up(elements, 8), "output" if forward else "input", True)
        reads_x = self.recomputes or self.slope == "output" or "scale" in self.gradients
        found = {
            "x": full(self.dtype, reads_x),
            "scale": small(self.scale, True),
            "shift": small(self.shift, self.recomputes),
            "residual": full(self.residual, self.recomputes),
            "residual_scale": small(self.scale, self.scales_residual),
            "mask": mask if self.slope == "mask" else None,
        }
        if forward:
            return found | {"y": full(self.result, True, "output")}
        return (
            {"grad_y": full(self.result, True)}
            | found
            | {
                "grad_x": full(self.dtype, "x" in self.gradients, "output"),
                "grad_scale": small(self.scale, "scale" in self.gradients, "output"),
                "grad_shift": small(self.shift, "shift" in self.gradients, "output"),
                "grad_residual": full(self.residual, "residual" in self.gradients, "output"),
            }
        )


def own_gradients(
    dtype: torch.dtype,
    result: torch.dtype,
    residual: torch.dtype | None,
    changes: bool,
    scales: bool,
) -> tuple[str, ...]:
    """Which of x and the residual need a tensor of their own for their gradient.

    The incoming one serves where it `changes` in no way. That of x serves the residual too, unless
    something `scales` x alone.
    """
    for_x = changes or scales or dtype != result
    for_residual = residual and (changes or residual != result) and (scales or residual != dtype)
    return ("x",) * for_x + ("residual",) * bool(for_residual)
