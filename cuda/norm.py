"""The CUDA backend's configurations and plans for BatchNorm and GroupNorm."""

from collections.abc import Iterator

import torch

from hybridops import _norm_schedule as schedule
from hybridops._norm_problem import NormProblem, View, view_of
from hybridops._norm_schedule import NormConfig, Tile
from hybridops._plan import Device, Plan, Step, assemble, divide_up, round_up

_RESERVED_SHARED_BYTES = 1024  # the driver's, for each block
_MAX_CLUSTER = 8


def _bytes_per_step(problem: NormProblem, view: View, tile: Tile) -> int:
    streams = 1 if problem.direction == "forward" else 2
    return round_up(tile.columns * tile.lanes, 32) * view.vector_bytes * streams


def _capacity(problem: NormProblem, view: View, tile: Tile, shared_bytes: int) -> int:
    """How many steps a block can keep, beside the tables that sweep.cuh declares."""
    width = tile.columns * view.channels_per_column
    rows = divide_up(tile.columns * tile.lanes, 32) if 32 % tile.columns == 0 else tile.lanes
    tables = 32 * width + 1024 + (0 if view.planar else rows * (8 * width + 12))
    tables *= 2 if problem.prologue else 1
    free = shared_bytes - _RESERVED_SHARED_BYTES - tables
    return max(free // _bytes_per_step(problem, view, tile), 0)


def _fused(
    problem: NormProblem, view: View, device: Device, threads: int, resident: int, row_bytes: int
) -> Iterator[NormConfig]:
    """Teams that are large enough to keep a whole slab on chip, then smaller ones."""
    tile = schedule.tile_of(view, threads, row_bytes, whole_groups=True)
    if tile is None:
        return
    blocks, slabs = device.multiprocessors * resident, tile.slabs(view)
    capacity = _capacity(problem, view, tile, device.shared_bytes // resident)
    fitting = divide_up(tile.steps(view), max(capacity, 1))

    def config(team: int, teams: int, meeting: schedule.Meeting) -> NormConfig:
        kept = min(capacity, tile.steps(view, team))
        return NormConfig(*tile, 4, resident, team, teams, meeting if team > 1 else "none", kept)

    if fitting == 1:
        yield config(1, slabs, "none")
    for least in (fitting, 1):
        team, teams = schedule.teams_for(view, tile, blocks, min(least, blocks))
        if device.architecture >= 90 and team <= _MAX_CLUSTER:
            yield config(team, slabs, "cluster")
        yield config(team, teams, "counter")


def configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    view = view_of(problem)
    found: list[NormConfig] = []
    if not problem.frozen:
        found += _fused(problem, view, device, 256, 2, 256)
    found.append(schedule.split(view, device, 256, 4, 2))
    return list(dict.fromkeys(found))


def typed(step: Step, problem: NormProblem) -> Step:
    types = {
        "Element": problem.dtype,
        "Weight": problem.weight or torch.float32,
        "Bias": problem.bias or torch.float32,
        "Running": problem.running or torch.float32,
    }
    return step._replace(constants=types | step.constants)


def steps(problem: NormProblem, config: NormConfig) -> Iterator[Step]:
    view, tile = view_of(problem), Tile(config.columns, config.lanes)
    step_bytes = _bytes_per_step(problem, view, tile)
    for step in schedule.steps(problem, config):
        if stage := step.constants.get("stage"):
            kept = 0 if stage == "reduce" else config.kept
            # What a plan does not need is left out of its kernel, which then starts sooner.
            needs = {
                "keeps": kept > 0,
                "rereads": kept < tile.steps(view, int(step.arguments["team"])),
                "takes_turns": 0 < config.teams < tile.slabs(view),
            }
            step = step._replace(
                constants=step.constants | needs,
                arguments=step.arguments | {"kept": kept, "ahead": config.ahead},
                shared_bytes=kept * step_bytes,
            )
        yield typed(step, problem)


def plan(problem: NormProblem, config: NormConfig, device: Device) -> Plan:
    return assemble("cuda", problem, steps(problem, config), schedule.workspaces(problem, config))
