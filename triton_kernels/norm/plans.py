"""The Triton backend's configurations and plans for BatchNorm and GroupNorm."""

from collections.abc import Iterator

from hybridops._base.plan import (
    Device,
    Plan,
    Step,
    assemble,
    divide_up,
    power_of_two_above,
    power_of_two_below,
)
from hybridops._ops.norm import schedule
from hybridops._ops.norm.problem import NormProblem, View, view_of
from hybridops._ops.norm.schedule import NormConfig, Shape, Tile
from hybridops.triton_kernels.host import compiler

# Each with its stages, and the bytes of a row that it reads in one piece.
_PLANAR_SHAPES = (Shape(256, 2, 4), 1, 256), (Shape(256, 2, 2), 4, 256)
_INTERLEAVED_SHAPES = (
    (Shape(256, 1, 4), 4, 128),
    (Shape(256, 2, 2), 4, 128),
    (Shape(256, 1, 4), 4, 256),
)
# Half of a thread's 128 registers.
_HELD_VALUES = 64


def _tile(view: View, threads: int, row_bytes: int) -> Tile | None:
    tile = schedule.tile_of(view, threads, row_bytes, whole_groups=True)
    return tile and tile._replace(lanes=power_of_two_below(tile.lanes))


def _in_teams(view: View, device: Device, tile: Tile, shape: Shape, least_team: int) -> NormConfig:
    programs = device.multiprocessors * shape.resident
    team, teams = schedule.teams_for(view, tile, programs, min(least_team, programs))
    if team == 1 or not device.concurrent:
        return NormConfig(*tile, shape.unroll, shape.resident, 1, tile.slabs(view))
    return NormConfig(*tile, shape.unroll, shape.resident, team, teams, "counter")


def _held(view: View, device: Device) -> Iterator[NormConfig]:
    """Parts that are one tile long, and stay in registers."""
    if tile := _tile(view, 256, 256):
        unroll = min(_HELD_VALUES // max(view.vector, 4), power_of_two_above(tile.steps(view)))
        fitting = divide_up(tile.steps(view), unroll)
        config = _in_teams(view, device, tile, Shape(256, 2, unroll), fitting)
        if tile.steps(view, config.team) <= unroll:
            yield config._replace(kept=unroll, streaming=True)


def _read_twice(problem: NormProblem, view: View, device: Device) -> Iterator[NormConfig]:
    for shape, stages, row_bytes in _PLANAR_SHAPES if view.planar else _INTERLEAVED_SHAPES:
        if not (tile := _tile(view, shape.threads, row_bytes)):
            continue
        # Planar slabs are narrow enough to go in rounds that L2 can hold.
        cached = max(int(0.55 * device.l2_bytes / problem.reduced_bytes * tile.slabs(view)), 1)
        in_rounds = divide_up(device.multiprocessors * shape.resident, cached)
        for least in (in_rounds, 1) if view.planar else (1,):
            config = _in_teams(view, device, tile, shape, least)
            reread = problem.reduced_bytes * config.teams / tile.slabs(view)
            yield config._replace(streaming=schedule.is_streaming(device, reread), stages=stages)


def split_configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    found = [schedule.split(problem, device)._replace(stages=3)]
    if not view_of(problem).planar:
        found.append(schedule.split(problem, device, row_bytes=128, batches=2))
    return found


def crossed_configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    """Tiles that are long enough both ways."""
    tiles = Tile(8, 32), Tile(4, 64)
    found = (schedule.split(problem, device, tile=each) for each in tiles)
    return [each._replace(unroll=2) for each in found]


def configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    view = view_of(problem)
    if problem.crossed:
        return crossed_configs(problem, device)
    if problem.frozen:
        return schedule.frozen_configs(problem, device)
    splits = split_configs(problem, device)
    fused = list(_read_twice(problem, view, device))
    if view.planar and problem.direction == "forward":
        held = list(_held(view, device))
        # Holding a group of several channels splits it among many programs, and seldom pays.
        fused = held + fused if view.group == 1 else fused + held
    promising = fused and fused[0].streaming
    return list(dict.fromkeys(fused + splits if promising else splits + fused))


def resized(problem: NormProblem, config: NormConfig, device: Device) -> NormConfig | None:
    steps = Tile(config.columns, config.lanes).steps(view_of(problem), config.team)
    return None if config.kept and steps > config.kept else schedule.resized(problem, config)


def as_sweep(step: Step, view: View, config: NormConfig) -> Step:
    """Triton's tiles are powers of two, and count values where a CUDA block counts threads."""
    constants, fused = step.constants, bool(config.teams)
    columns = power_of_two_above(constants["columns"])
    lanes = power_of_two_below(constants["lanes"])
    threads = min(max(columns * lanes, 32), 1024)
    values = view.vector if view.planar else 1
    width = constants["columns"] * view.channels_per_column
    constants = constants | {
        "width": width,
        "tile_channels": columns * view.channels_per_column,
        "tile_positions": lanes * values,
        "long_tile": lanes * values * config.unroll,
        "position_axis": int(view.planar),
        "values_per_position": values,
        "holds": config.kept > 0,
        "stages": 1 if constants["stage"] == "apply" else config.stages,
    }
    if fused:
        groups = power_of_two_above(width // view.group)
        chunk = min(power_of_two_above(view.group * config.team), 8 * threads // groups)
        constants |= {"tile_groups": groups, "chunk": max(chunk, 1)}
    return step._replace(threads=threads, constants=constants)


def steps(problem: NormProblem, config: NormConfig) -> Iterator[Step]:
    for step in schedule.steps(problem, config):
        if "stage" in step.constants:
            step = as_sweep(step, view_of(problem), config)
        yield compiler.as_merge(step) if "helpers" in step.constants else compiler.in_order(step)


def plan(problem: NormProblem, config: NormConfig, device: Device) -> Plan:
    return assemble("triton", problem, steps(problem, config), schedule.workspaces(problem, config))
