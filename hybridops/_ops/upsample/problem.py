"""The Problem of nearest upsampling, and how both backends cut it."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Device, Operand, Step, by_name, coarsely, divide_up

# Up to this factor along the width, a contiguous row is read in vectors.
MAX_SPREAD = 8


class UpsampleProblem(NamedTuple):
    """The small tensor is `planes` by `height` by `width` by `inner`, in the order of memory.

    `inner` counts the channels if they are last, and is else 1. `planes` counts all else: the
    samples, the depth, and any other channels. `factors` are for depth, height and width.
    """

    direction: Literal["forward", "backward"]
    planes: int
    height: int
    width: int
    inner: int
    factors: tuple[int, ...]
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        return self.planes * self.height * self.width * self.inner

    @property
    def vector(self) -> int:
        run = self.width if self.inner == 1 and self.factors[2] <= MAX_SPREAD else self.inner
        return math.gcd(16 // self.dtype.itemsize, run)

    def bucket(self) -> dict[str, Any]:
        return coarsely(planes=self.elements, height=1, width=1) | {"vector": self.vector}

    def operands(self) -> dict[str, Operand | None]:
        small = Operand(self.dtype, self.elements, wide=True)
        large = small._replace(elements=self.elements * math.prod(self.factors))
        if self.direction == "forward":
            return {"x": small, "y": large._replace(role="output")}
        return {"grad_y": large, "grad_x": small._replace(role="output")}


class UpsampleConfig(NamedTuple):
    """A thread takes `unroll` vectors of the small tensor."""

    threads: int
    unroll: int

    def __str__(self) -> str:
        return f"{self.threads}x{self.unroll}"


def configs(problem: UpsampleProblem, device: Device) -> list[UpsampleConfig]:
    unroll = 1 if problem.vector * problem.dtype.itemsize >= 8 else 4
    return [UpsampleConfig(256, unroll), UpsampleConfig(256, 2), UpsampleConfig(128, unroll)]


def step(problem: UpsampleProblem, config: UpsampleConfig) -> Step:
    vector, spreads = problem.vector, problem.inner == 1
    constants = dict(zip(("deeper", "higher", "wider"), problem.factors, strict=True))
    constants |= {"vector": vector, "unroll": config.unroll, "spreads": spreads and vector > 1}
    # The vectors are cut from the width, or else from the channels.
    sizes = {
        "vectors": problem.elements // vector,
        "height": problem.height,
        "width": problem.width // vector if spreads else problem.width,
        "inner": 1 if spreads else problem.inner // vector,
    }
    blocks = divide_up(sizes["vectors"], config.threads * config.unroll)
    name, arguments = f"upsample_{problem.direction}", by_name(*problem.operands()) | sizes
    return Step("upsample", name, blocks, config.threads, constants, arguments)
