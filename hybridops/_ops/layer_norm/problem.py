"""The Problem of LayerNorm and RMSNorm."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Role, coarsely, widest_in

# The tensors with one value for each column. The last two have that for each sample.
SMALL = "input_bias", "weight", "bias", "scale", "shift"


class LayerNormProblem(NamedTuple):
    """`activation((norm(total) * weight + bias) * scale + shift)`, for each row of the total
    `x * factor + input_bias + residual`. The factor is 1, unless the sum is `weighted`.

    Each of the `samples` has so many `rows`, whose `length` values lie `inner` apart. The `kind` of
    norm is "layer", "rms", or "unit", which divides by a row's Euclidean length. Where it is
    `crossed`, y or its gradient has each row in one piece, although x does not.

    With a residual, forward writes the total, and backward is given that as its x; if that `flows`
    on, it is given a gradient for it too. Backward writes the `gradients` of SMALL that are named.

    A forward that `saves` writes two statistics for each row. The second is the factor that
    normalises it. The first is its mean; or for "unit", 0 if eps took the length's place, else 1.
    """

    direction: Literal["forward", "backward"]
    kind: str
    samples: int
    rows: int
    length: int
    inner: int
    dtype: torch.dtype
    result: torch.dtype
    residual: torch.dtype | None = None
    input_bias: torch.dtype | None = None
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    scale: torch.dtype | None = None
    shift: torch.dtype | None = None
    activation: str | None = None
    saves: bool = True
    flows: bool = False
    gradients: tuple[str, ...] = ()
    crossed: bool = False
    weighted: bool = False

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("eps",) * (self.direction == "forward") + ("factor",) * self.weighted

    @property
    def total(self) -> torch.dtype:
        return torch.promote_types(self.dtype, self.residual or self.dtype)

    @property
    def grad_residual(self) -> torch.dtype | None:
        """Its dtype, unless the gradient of x serves the residual too."""
        return self.residual if self.weighted or self.residual != self.dtype else None

    @property
    def strided(self) -> bool:
        return self.inner > 1

    @property
    def vector(self) -> int:
        """It holds one value of neighbouring rows if those are strided, and else part of a row."""
        widest = max(self.total.itemsize, self.result.itemsize)
        return widest_in(self.inner if self.strided else self.length, 16 // widest)

    @property
    def sums(self) -> tuple[str, ...]:
        """What backward adds up in each column: the gradient before the activation, its product
        with the normalised value, and the gradient of the total.
        """
        wanted = set(self.gradients)
        needs = {
            "plains": wanted & {"bias", "shift"} or ("scale" in wanted and self.bias),
            "projections": wanted & {"weight", "scale"},
            "drifts": "input_bias" in wanted,
        }
        return tuple(name for name, is_needed in needs.items() if is_needed)

    def backward(self) -> "LayerNormProblem":
        """That of this forward one, if every result is used and every input wants a gradient."""
        gradients = tuple(name for name in SMALL if getattr(self, name))
        return self._replace(direction="backward", flows=bool(self.residual), gradients=gradients)

    def bucket(self) -> dict[str, Any]:
        sizes = coarsely(samples=self.samples, rows=self.rows, inner=min(self.inner, 2))
        return sizes | {"vector": self.vector}

    def operands(self) -> dict[str, Operand | None]:
        rows, forward = self.samples * self.rows, self.direction == "forward"

        def full(dtype: torch.dtype | None, role: Role = "input") -> Operand | None:
            return Operand(dtype, rows * self.length, role, wide=True) if dtype else None

        def small(name: str, role: Role = "input") -> Operand | None:
            count, dtype = self.samples if name in SMALL[3:] else 1, getattr(self, name)
            return Operand(dtype, count * self.length, role, role == "input") if dtype else None

        found = {name: small(name) for name in SMALL}
        statistics = Operand(torch.float32, 2 * rows, "output" if forward else "input", wide=True)
        if forward:
            return {
                "x": full(self.dtype),
                "residual": full(self.residual),
                **found,
                "y": full(self.result, "output"),
                "total": full(self.total if self.residual else None, "output"),
                "statistics": statistics if self.saves else None,
            }
        return {
            "grad_y": full(self.result),
            "grad_total": full(self.total if self.flows else None),
            "x": full(self.total),
            **found | ({"input_bias": None} if self.residual else {}),
            "statistics": statistics,
            "grad_x": full(self.dtype, "output"),
            "grad_residual": full(self.grad_residual, "output"),
            **{f"grad_{n}": small(n, "output") if n in self.gradients else None for n in SMALL},
        }
