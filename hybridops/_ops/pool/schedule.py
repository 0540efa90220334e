"""How pooling is cut into tiles and launches. Both backends cut it the same way.

cuda/pool/cells.cuh defines the words.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from hybridops._base.activations import is_monotonic
from hybridops._base.plan import Device, Step, Workspace, by_name, divide_up, round_up
from hybridops._ops.norm import schedule
from hybridops._ops.norm.problem import NormProblem, View
from hybridops._ops.norm.schedule import NormConfig, Shape, Tile
from hybridops._ops.pool.problem import PoolProblem

# The height and the width of a cell.
Cell = tuple[int, int]


class PoolConfig(NamedTuple):
    columns: int
    lanes: int
    unroll: int
    blocks_per_multiprocessor: int
    team: int
    stack: int = 1

    def __str__(self) -> str:
        stacks = f", stacks of {self.stack}" * (self.stack > 1)
        return f"{self.columns}x{self.lanes}x{self.unroll} pool, team of {self.team}{stacks}"


def _grid(problem: PoolProblem, cell: Cell) -> tuple[int, int]:
    """Forward, each window needs a cell, even one that lies in the padding."""
    rows, columns = divide_up(problem.height, cell[0]), divide_up(problem.width, cell[1])
    if problem.direction == "backward":
        return rows, columns
    return max(rows, problem.pooled[0]), max(columns, problem.pooled[1])


def view_of_cells(problem: PoolProblem, cell: Cell, stack: int = 1) -> View:
    size = problem.dtype.itemsize
    vector = math.gcd(16 // size, problem.channels) if problem.channels_last else 1
    cells = divide_up(problem.batch, stack) * math.prod(_grid(problem, cell))
    return View(
        not problem.channels_last, 1, problem.channels, cells, 1, 1, vector, vector * size, False
    )


def configs(
    view: View, device: Device, shapes: Iterable[Shape], waves: Iterable[int]
) -> list[PoolConfig]:
    """For each shape of block, grids that fill the GPU so many times."""
    found = []
    for threads, resident, unroll in shapes:
        tile = schedule.tile_of(view, threads, 512, whole_groups=False)
        assert tile is not None
        for wave in waves:
            team = wave * resident * device.multiprocessors // tile.slabs(view)
            team = schedule.team_of(view, min(team, divide_up(tile.steps(view), 2 * unroll)))
            found.append(PoolConfig(*tile, unroll, resident, team))
    return list(dict.fromkeys(found))


def as_norm(problem: PoolProblem) -> NormProblem:
    """BatchNorm and the activation on the winners."""
    sizes = problem.batch, problem.channels, math.prod(problem.pooled), 0, problem.channels_last
    dtypes = problem.dtype, torch.float32, torch.float32, problem.running
    return NormProblem("forward", *sizes, False, *dtypes, problem.activation, False, "input")


def steps(
    problem: PoolProblem,
    config: PoolConfig,
    cell: Cell,
    device: Device,
    norm_steps: Callable[[NormProblem, NormConfig], Iterable[Step]],
) -> Iterator[Step]:
    """`norm_steps` is the backend's own; only its steps come out fitted to the backend."""
    view = view_of_cells(problem, cell, config.stack)
    window, grid = problem.window, _grid(problem, cell)
    part = schedule.part_of(view, config.team)
    monotonic = is_monotonic(problem.activation)
    sizes: dict[str, str | int] = {
        "channels": problem.channels,
        "height": problem.height,
        "width": problem.width,
        "pooled_height": problem.pooled[0],
        "pooled_width": problem.pooled[1],
        "cell_rows": grid[0],
        "cell_columns": grid[1],
        "cells": view.positions,
        "part": part,
        "team": config.team,
    }
    constants = {
        "window_y": window.height,
        "window_x": window.width,
        "stride_y": window.stride_y,
        "stride_x": window.stride_x,
        "padding_y": window.padding_y,
        "padding_x": window.padding_x,
        "planar": view.planar,
        "vector": view.vector,
        "columns": config.columns,
        "lanes": config.lanes,
        "unroll": config.unroll,
        "frozen": problem.frozen,
    }

    def launch(arguments: dict[str, str | int], **more: object) -> Step:
        blocks = Tile(config.columns, config.lanes).slabs(view) * config.team
        shape = blocks, round_up(config.columns * config.lanes, 32)
        name, resident = f"pool_{problem.direction}", config.blocks_per_multiprocessor
        return Step("pool", name, *shape, constants | more, arguments | sizes, resident)

    if problem.direction == "backward":
        yield launch(by_name(*problem.operands()))
        return
    if not problem.frozen:
        # Winners that nobody keeps wait in y for their activation.
        winners = "winners" if problem.operands()["winners"] else "y"
        outputs = by_name("taps") | {"winners": winners} if monotonic else {}
        arguments = by_name("x", "weight", "partials", "counts") | outputs
        yield launch(arguments, measures=True, selects=monotonic, monotonic=True, activation="none")
        arguments = by_name(*schedule.FINISH_ARGUMENTS, "counts") | {
            "input_bias": "shift",
            "positions": view.positions,
            "part": part,
            "team": config.team,
            "groups": problem.channels,
            "group_size": 1,
            "values": problem.elements // problem.channels,
        }
        merged = {"group": 1, "per_sample": False, "values_per_position": 1}
        yield schedule.merge_step(
            "norm_finish_forward", problem.channels, config.team, merged, arguments
        )
        if monotonic and problem.activates:
            pooled = as_norm(problem)
            *_, apply = norm_steps(pooled, schedule.split(pooled, device))
            yield apply._replace(arguments=apply.arguments | {"x": winners})
    if problem.frozen or not monotonic:
        arguments = by_name(*(name for name in problem.operands() if "next" not in name), "eps")
        activation = problem.activation or "none"
        yield launch(
            arguments, measures=False, selects=True, monotonic=monotonic, activation=activation
        )


def workspaces(problem: PoolProblem, config: PoolConfig) -> dict[str, Workspace]:
    if problem.direction == "backward" or problem.frozen:
        return {}
    return {
        "partials": Workspace(torch.float32, 2 * problem.channels * config.team),
        "counts": Workspace(torch.float32, config.team),
    }
