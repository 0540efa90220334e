"""The CUDA backend's configurations and plans for BatchNorm and GroupNorm."""

from collections.abc import Iterator

import torch

from hybridops import _norm_schedule as schedule
from hybridops._norm_problem import NormProblem, View, view_of
from hybridops._norm_schedule import NormConfig, Shape, Tile
from hybridops._plan import Device, Plan, Step, assemble, divide_up, round_up

_RESERVED_SHARED_BYTES = 1024  # the driver's, for each block
_MAX_STATIC_SHARED_BYTES = 48 << 10
_MAX_FUSED = 8

# Each with the bytes of a row that it reads in one piece. A thread with a whole vector of channels
# needs about 128 registers, so only 512 such threads fit a multiprocessor.
_PLANAR_SHAPES = (Shape(256, 3, 4), 256), (Shape(512, 2, 2), 256), (Shape(256, 4, 2), 256)
_INTERLEAVED_SHAPES = (Shape(512, 1, 4), 128), (Shape(256, 2, 4), 128), (Shape(512, 1, 4), 256)


def _bytes_per_step(problem: NormProblem, view: View, tile: Tile) -> int:
    streams = 1 if problem.direction == "forward" else 2
    return round_up(tile.columns * tile.lanes, 32) * view.vector_bytes * streams


def _table_bytes(problem: NormProblem, view: View, tile: Tile) -> int:
    """An upper bound on the shared memory that sweep.cuh declares."""
    width = tile.columns * view.channels_per_column
    rows = divide_up(tile.columns * tile.lanes, 32) if 32 % tile.columns == 0 else tile.lanes
    tables = 32 * width + 1024 + (0 if view.planar else rows * (8 * width + 12))
    return 2 * tables if problem.prologue else tables


def _fused(
    problem: NormProblem, view: View, device: Device, shape: Shape, row_bytes: int
) -> Iterator[NormConfig]:
    """Teams that are large enough to keep a whole slab on chip, then as many teams as slabs."""
    threads, resident, unroll = shape
    tile = schedule.tile_of(view, threads, row_bytes, whole_groups=True)
    if tile is None or (tables := _table_bytes(problem, view, tile)) > _MAX_STATIC_SHARED_BYTES:
        return
    free = device.shared_bytes // resident - _RESERVED_SHARED_BYTES - tables
    capacity = max(free // _bytes_per_step(problem, view, tile), 0)
    blocks, slabs = device.multiprocessors * resident, tile.slabs(view)
    fitting = divide_up(tile.steps(view), max(capacity, 1))
    # Large clusters of blocks that each fill a multiprocessor leave many others empty.
    largest_cluster = 0 if device.architecture < 90 else 8 if resident > 1 else 2

    def config(team: int, teams: int, meeting: schedule.Meeting) -> NormConfig:
        steps = tile.steps(view, team)
        kept, at_once = min(capacity, steps), min(teams, blocks // team) / slabs
        reread = problem.reduced_bytes * at_once * (1 - kept / steps)
        streaming = schedule.is_streaming(device, reread)
        return NormConfig(*tile, unroll, resident, team, teams, meeting, kept, 0, streaming)

    if fitting == 1:
        yield config(1, slabs, "none")
    for least in (fitting,) if view.planar else (fitting, 1):
        team, teams = schedule.teams_for(view, tile, blocks, min(least, blocks))
        if team == 1:
            yield config(1, slabs, "none")
            continue
        if team <= largest_cluster:
            yield config(team, slabs, "cluster")
        yield config(team, teams, "counter")


def _share_kept(view: View, config: NormConfig) -> float:
    return config.kept / Tile(config.columns, config.lanes).steps(view, config.team)


def _all_fused(problem: NormProblem, device: Device) -> list[NormConfig]:
    view = view_of(problem)

    def rank(config: NormConfig) -> tuple[bool, float, bool]:
        starved = config.team * config.teams < device.multiprocessors * 3 // 4
        return starved, -round(_share_kept(view, config), 1), config.team > 1

    shapes = _PLANAR_SHAPES if view.planar else _INTERLEAVED_SHAPES
    found = (each for shape in shapes for each in _fused(problem, view, device, *shape))
    return sorted(dict.fromkeys(found), key=rank)


def configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    if problem.frozen:
        return schedule.frozen_configs(problem, device)
    fused, split = _all_fused(problem, device)[:_MAX_FUSED], schedule.split(problem, device)
    promising = fused and _share_kept(view_of(problem), fused[0]) > 0.2
    return [*fused, split] if promising else [split, *fused]


def extra_configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    others = [schedule.split(problem, device, *each) for each in ((512, 2), (512, 4), (256, 1))]
    others += [] if problem.frozen else _all_fused(problem, device)[_MAX_FUSED:]
    flipped = [each._replace(streaming=not each.streaming) for each in configs(problem, device)]
    return others + flipped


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
        if "stage" in step.constants:
            # What a plan does not need is left out of its kernel, which then starts sooner.
            needs = {
                "keeps": config.kept > 0,
                "rereads": config.kept < tile.steps(view, config.team),
                "takes_turns": 0 < config.teams < tile.slabs(view),
            }
            step = step._replace(
                constants=step.constants | needs,
                arguments=step.arguments | {"kept": config.kept},
                shared_bytes=config.kept * step_bytes,
            )
        yield typed(step, problem)


def plan(problem: NormProblem, config: NormConfig, device: Device) -> Plan:
    return assemble("cuda", problem, steps(problem, config), schedule.workspaces(problem, config))
