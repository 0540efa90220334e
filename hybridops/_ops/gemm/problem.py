"""The Problem of a matrix product."""

import math
from typing import Any, NamedTuple

import torch

from hybridops._base.plan import Operand, coarsely


class GemmProblem(NamedTuple):
    """`batch` times activation(left @ right + addend + bias), of `rows` by `columns`.

    The factors are dense and row-major, or `transposed`. A `shared` one serves the whole batch.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    left_transposed: bool
    right_transposed: bool
    left_shared: bool
    dtype: torch.dtype
    output: torch.dtype
    addend: bool
    bias: bool
    activation: str | None
    tf32: bool

    def bucket(self) -> dict[str, Any]:
        """cuBLASLt has other kernels for each alignment of the rows in memory."""
        left = self.rows if self.left_transposed else self.depth
        right = self.depth if self.right_transposed else self.columns
        alignments = [math.gcd(16, n * self.dtype.itemsize) for n in (left, right, self.columns)]
        sizes = coarsely(batch=self.batch, rows=self.rows, columns=self.columns, depth=self.depth)
        return sizes | {"alignments": alignments}

    def operands(self) -> dict[str, Operand | None]:
        lefts = 1 if self.left_shared else self.batch
        result = Operand(self.output, self.batch * self.rows * self.columns, wide=True)
        return {
            "left": Operand(self.dtype, lefts * self.rows * self.depth, wide=True),
            "right": Operand(self.dtype, self.batch * self.depth * self.columns, wide=True),
            "addend": result if self.addend else None,
            "bias": Operand(self.output, self.columns, wide=True) if self.bias else None,
            "result": result._replace(role="output"),
        }
