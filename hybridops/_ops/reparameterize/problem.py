"""The Problem of a Gaussian's sample and its divergence from the standard normal."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely


class ReparameterizeProblem(NamedTuple):
    """mu and logvar are dense if `run` is 0, and else lie in runs that start `pitch` apart.

    Both start at a multiple of `alignment` bytes, which is at most 16. `gradients` tells whether
    backward is given that of z and that of the divergence, and whether it gives that of the noise.
    If they are `joined`, each row of grad_mu is twice as long, and ends in the gradient of logvar.
    """

    direction: Literal["forward", "backward"]
    rows: int
    length: int
    run: int
    pitch: int
    alignment: int
    dtype: torch.dtype
    logvar: torch.dtype
    noise: torch.dtype
    gradients: tuple[bool, bool, bool] = (False, False, False)
    joined: bool = False

    @property
    def total(self) -> str:
        return "kl"

    @property
    def vector(self) -> int:
        size = max(self.dtype.itemsize, self.logvar.itemsize, self.noise.itemsize)
        widest = math.gcd(max(self.alignment // size, 1), self.run, self.pitch)
        return widest if self.length >= 8 * widest else math.gcd(widest, self.length)

    def bucket(self) -> dict[str, Any]:
        sizes = coarsely(rows=self.rows, length=self.length, run=self.run, pitch=self.pitch)
        return sizes | {"vector": self.vector}

    def operands(self) -> dict[str, Operand | None]:
        elements = self.rows * self.length
        span = (elements // self.run - 1) * self.pitch + self.run if self.run else elements

        def full(dtype: torch.dtype, role: Role, present: bool = True) -> Operand | None:
            return Operand(dtype, elements, role, wide=True) if present else None

        from_z, from_kl, for_noise = self.gradients
        shared = {
            "mu": Operand(self.dtype, span, wide=self.alignment == 16),
            "logvar": Operand(self.logvar, span, wide=self.alignment == 16),
            "noise": full(self.noise, "input", self.direction == "forward" or from_z),
        }
        if self.direction == "forward":
            kl = Operand(torch.float32, self.rows, "output")
            return shared | {"z": full(self.dtype, "output"), "kl": kl}
        return shared | {
            "grad_z": full(self.dtype, "input", from_z),
            "grad_kl": Operand(torch.float32, self.rows) if from_kl else None,
            "grad_mu": Operand(self.dtype, elements * (1 + self.joined), "output", wide=True),
            "grad_logvar": full(self.logvar, "output", not self.joined),
            "grad_noise": full(self.noise, "output", for_noise),
        }
