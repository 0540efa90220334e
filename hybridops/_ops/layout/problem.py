"""The Problem of a change of layout, and how both backends cut it into tiles."""

import math
from typing import Any, NamedTuple

import torch

from hybridops._base.plan import (
    Device,
    Operand,
    Step,
    by_name,
    coarsely,
    divide_up,
    power_of_two_above,
)

_THREADS = 256
_TILE_ELEMENTS = 4096


class LayoutProblem(NamedTuple):
    """`batch` matrices of `rows` by `columns`, each to be transposed."""

    batch: int
    rows: int
    columns: int
    dtype: torch.dtype

    def bucket(self) -> dict[str, Any]:
        return coarsely(batch=self.batch, rows=self.rows, columns=self.columns)

    def operands(self) -> dict[str, Operand | None]:
        x = Operand(self.dtype, self.batch * self.rows * self.columns, wide=True)
        return {"x": x, "y": x._replace(role="output")}


class LayoutConfig(NamedTuple):
    tile_rows: int
    tile_columns: int

    def __str__(self) -> str:
        return f"{self.tile_rows}x{self.tile_columns} transpose"


def configs(problem: LayoutProblem, device: Device) -> list[LayoutConfig]:
    """A narrow matrix gets a narrow tile, down to the eight values of the widest vector."""
    tallest, widest = (max(power_of_two_above(n), 8) for n in (problem.rows, problem.columns))
    heights = (min(max(rows, _TILE_ELEMENTS // widest), tallest) for rows in (64, 32, 128))
    return [LayoutConfig(rows, _TILE_ELEMENTS // rows) for rows in dict.fromkeys(heights)]


def step(problem: LayoutProblem, config: LayoutConfig) -> Step:
    rows, columns, widest = problem.rows, problem.columns, 16 // problem.dtype.itemsize
    vectors = {"read_vector": math.gcd(widest, columns), "write_vector": math.gcd(widest, rows)}
    per_sample = divide_up(rows, config.tile_rows) * divide_up(columns, config.tile_columns)
    arguments = by_name("x", "y") | {"rows": rows, "columns": columns}
    shape = problem.batch * per_sample, _THREADS
    return Step("layout", "layout_transpose", *shape, config._asdict() | vectors, arguments)
