"""The Triton backend's configurations and plans for BatchNorm with max pooling."""

from hybridops._base.plan import (
    Device,
    Plan,
    Step,
    assemble,
    divide_up,
    power_of_two_above,
    power_of_two_below,
)
from hybridops._ops.norm.schedule import Shape
from hybridops._ops.pool import schedule
from hybridops._ops.pool.problem import PoolProblem
from hybridops._ops.pool.schedule import Cell, PoolConfig
from hybridops.triton_kernels.host import compiler
from hybridops.triton_kernels.norm import plans as norm

# Backward's threads take a planar cell in so many channels, and work out its place only once.
_SHARE = 4


def _cell(problem: PoolProblem) -> Cell:
    window = problem.window
    return (window.stride_y, window.stride_x) if problem.direction == "forward" else (1, 1)


def configs(problem: PoolProblem, device: Device) -> list[PoolConfig]:
    view = schedule.view_of_cells(problem, _cell(problem))
    if not view.planar:
        shapes = [Shape(128, 4, 1), Shape(128, 8, 1) if view.vector <= 4 else Shape(128, 4, 2)]
        return schedule.configs(view, device, shapes, waves=(4, 16, 1))
    found = schedule.configs(view, device, [Shape(128, 8, 2), Shape(128, 6, 4)], waves=(4, 16, 1))
    if problem.direction == "forward" or view.channels < _SHARE:
        return found
    fewer = view._replace(channels=divide_up(view.channels, _SHARE))
    sharing = schedule.configs(fewer, device, [Shape(128, 6, 1)], waves=(4, 1))
    return [*(each._replace(columns=_SHARE * each.columns) for each in sharing), *found[:2]]


def plan(problem: PoolProblem, config: PoolConfig, device: Device) -> Plan:
    vector = schedule.view_of_cells(problem, _cell(problem)).vector
    columns, lanes = power_of_two_above(config.columns), power_of_two_below(config.lanes)
    window = problem.window
    rows = max(window.height, window.padding_y + window.stride_y)
    across = max(window.width, window.padding_x + window.stride_x)
    if problem.direction == "backward":
        rows = (window.height - 1) // window.stride_y + 1
        across = (window.width - 1) // window.stride_x + 1
    tiles = {
        "width": config.columns * vector,
        "tile_channels": columns * vector,
        "tile_cells": lanes * config.unroll,
        "taps_across": across,
        # A loop that is unrolled whole costs compile time for each of its turns.
        "rounds": 1 if rows * across <= 16 else rows * across,
        "taps_per_round": rows * across if rows * across <= 16 else 1,
    }

    def adapt(step: Step) -> Step:
        if step.source == "norm":
            return compiler.as_merge(step) if "helpers" in step.constants else step
        threads = min(max(columns * lanes, 32), 1024 if problem.channels_last else 128)
        return compiler.in_order(step._replace(threads=threads, constants=step.constants | tiles))

    steps = schedule.steps(problem, config, _cell(problem), device, norm.steps)
    return assemble("triton", problem, map(adapt, steps), schedule.workspaces(problem, config))
