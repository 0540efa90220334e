"""The Problem of a gated activation, and how both backends cut it."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Device, Operand, Step, by_name, coarsely, divide_up, widest_in


class GatedProblem(NamedTuple):
    """`value * activation(gate)`. Both lie in so many `runs` of `length`, `pitch` apart.

    Both start at a multiple of `alignment` bytes, which is at most 16. If they are the `halves` of
    one tensor, that is given as the value, and gets one gradient: 1 says that the gate is the
    second half, and -1 that it is the first.
    """

    direction: Literal["forward", "backward"]
    runs: int
    length: int
    pitch: int
    alignment: int
    halves: int
    dtype: torch.dtype
    activation: str | None

    @property
    def vector(self) -> int:
        return widest_in(self.pitch, widest_in(self.length, self.alignment // self.dtype.itemsize))

    def bucket(self) -> dict[str, Any]:
        return coarsely(runs=self.runs * self.length, length=1, pitch=1) | {"vector": self.vector}

    def operands(self) -> dict[str, Operand | None]:
        dense = Operand(self.dtype, self.runs * self.length, wide=True)
        span = (self.runs - 1) * self.pitch + self.length * (1 + abs(self.halves))
        value = Operand(self.dtype, span, wide=self.alignment == 16)
        found = {"value": value, "gate": None if self.halves else value}
        written = dense._replace(role="output")
        if self.direction == "forward":
            return found | {"y": written}
        return found | {
            "grad_y": dense,
            "grad_value": written._replace(elements=span) if self.halves else written,
            "grad_gate": None if self.halves else written,
        }


class GatedConfig(NamedTuple):
    """A thread takes `unroll` vectors of the result."""

    threads: int
    unroll: int

    def __str__(self) -> str:
        return f"{self.threads}x{self.unroll}"


def configs(problem: GatedProblem, device: Device) -> list[GatedConfig]:
    unroll = 1 if problem.vector * problem.dtype.itemsize == 16 else 4
    return [GatedConfig(256, unroll), GatedConfig(128, 2 * unroll), GatedConfig(128, unroll)]


def step(problem: GatedProblem, config: GatedConfig) -> Step:
    vector, activation = problem.vector, problem.activation or "none"
    constants = {"vector": vector, "unroll": config.unroll, "halves": problem.halves}
    sizes = {"length": problem.length // vector, "pitch": problem.pitch // vector}
    sizes["vectors"] = problem.runs * sizes["length"]
    launch = divide_up(sizes["vectors"], config.threads * config.unroll), config.threads
    name, arguments = f"gated_{problem.direction}", by_name(*problem.operands()) | sizes
    return Step("gated", name, *launch, {**constants, "activation": activation}, arguments)
