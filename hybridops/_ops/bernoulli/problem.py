"""The Problem of the binary cross-entropy."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely


class BernoulliProblem(NamedTuple):
    """`outputs` tells whether there is the loss, and whether the ELBO, which is minus the loss and
    a given `kl`; in backward, whether each has a gradient.

    `gradients` tells whether backward gives that of the logits, and that of the target.
    """

    direction: Literal["forward", "backward"]
    rows: int
    length: int
    dtype: torch.dtype
    target: torch.dtype
    outputs: tuple[bool, bool] = (True, False)
    gradients: tuple[bool, bool] = (False, False)

    @property
    def total(self) -> str:
        return "loss"

    @property
    def vector(self) -> int:
        widest = 16 // max(self.dtype.itemsize, self.target.itemsize)
        return widest if self.length >= 8 * widest else math.gcd(widest, self.length)

    def bucket(self) -> dict[str, Any]:
        return coarsely(rows=self.rows, length=self.length) | {"vector": self.vector}

    def operands(self) -> dict[str, Operand | None]:
        logits, target = (
            Operand(dtype, self.rows * self.length, wide=True)
            for dtype in (self.dtype, self.target)
        )
        shared: dict[str, Operand | None] = {"logits": logits, "target": target}
        loss, elbo = self.outputs

        def per_row(role: Role, present: bool) -> Operand | None:
            return Operand(torch.float32, self.rows, role) if present else None

        if self.direction == "forward":
            sums = {"loss": per_row("output", loss), "elbo": per_row("output", elbo)}
            return shared | {"kl": per_row("input", elbo)} | sums
        return shared | {
            "grad_loss": per_row("input", loss),
            "grad_elbo": per_row("input", elbo),
            "grad_logits": logits._replace(role="output") if self.gradients[0] else None,
            "grad_target": target._replace(role="output") if self.gradients[1] else None,
            "grad_kl": per_row("output", elbo),
        }
