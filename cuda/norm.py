"""The CUDA backend's configurations and plans for BatchNorm and GroupNorm."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hybridops import _norm_schedule as schedule
from hybridops._norm_problem import NormProblem, View, view_of
from hybridops._norm_schedule import NormConfig, Tile
from hybridops._plan import (
    Device,
    Plan,
    Step,
    assemble,
    divide_up,
    power_of_two_below,
    round_up,
)

_RESERVED_SHARED_BYTES = 1024  # the driver's, for each block
_MAX_STATIC_SHARED_BYTES = 48 << 10
_REGISTERS = 1 << 16  # of a multiprocessor
_MAX_FUSED = 8


class Form(NamedTuple):
    """A block's threads, how many blocks share a multiprocessor, the vectors in one batch, the
    bytes of a row that it reads in one piece, and whether it holds data in registers.
    """

    threads: int
    resident: int
    vectors: int
    row_bytes: int
    holds: bool = False
    flight: int = 64 << 10
    ahead: int = 48 << 10


_PLANAR_FORMS = Form(256, 3, 4, 256), Form(512, 2, 2, 256), Form(256, 1, 4, 256, True)
_INTERLEAVED_FORMS = Form(512, 1, 2, 128), Form(256, 2, 2, 128), Form(256, 1, 2, 128, True)


def _streams(problem: NormProblem) -> int:
    return 1 if problem.direction == "forward" else 2


def _threads(tile: Tile) -> int:
    return round_up(tile.columns * tile.lanes, 32)


def _bytes_per_step(problem: NormProblem, view: View, tile: Tile) -> int:
    return _threads(tile) * view.vector_bytes * _streams(problem)


def _bundle(problem: NormProblem, view: View) -> int:
    """How many of a thread's channels share their statistics."""
    return math.gcd(view.group, view.channels_per_column) if problem.direction == "forward" else 1


def _table_bytes(problem: NormProblem, view: View, tile: Tile) -> int:
    """An upper bound on the shared memory that the kernel declares."""
    width = tile.columns * view.channels_per_column
    rows = _threads(tile) // 32 if tile.columns <= 32 else tile.lanes
    merging = (
        512 if view.planar else rows * (8 * width // _bundle(problem, view) + 4 * tile.columns + 8)
    )
    tables = 40 * width + 640 + merging
    return 2 * tables if problem.prologue else tables


def _spare_registers(problem: NormProblem, view: View, threads: int, vectors: int) -> int:
    """What a thread has left to hold data in, if a multiprocessor has so many threads."""
    limit = min(_REGISTERS // round_up(threads, 128) // 8 * 8, 255)
    per_channel = 3 if problem.direction == "forward" else 5
    state = per_channel * view.channels_per_column
    others = (
        8
        * vectors
        // _streams(problem)
        * (
            (problem.residual and problem.slope != "mask")
            or (problem.residual and problem.direction == "forward")
        )
    )
    return limit - 32 - state - 4 * vectors - view.vector - others - 12 * bool(view.plane)


def _fused(problem: NormProblem, view: View, device: Device, form: Form) -> Iterator[NormConfig]:
    """Teams that are large enough to keep a whole slab on chip, then as many teams as slabs."""
    resident, unroll = form.resident, max(form.vectors // _streams(problem), 1)
    tile = schedule.tile_of(view, form.threads, form.row_bytes, whole_groups=True)
    if tile is None:
        return
    tables = _table_bytes(problem, view, tile)
    batch_bytes = unroll * _bytes_per_step(problem, view, tile)
    stages = min(power_of_two_below(max(form.flight // resident * 5 // 4 // batch_bytes, 2)), 16)
    if problem.slope == "mask" and problem.direction == "backward":
        tables += 4 * stages * unroll * _threads(tile)
    slots = (device.shared_bytes // resident - _RESERVED_SHARED_BYTES - tables) // batch_bytes
    vectors = unroll * _streams(problem)
    spare = _spare_registers(problem, view, _threads(tile) * resident, vectors) // (4 * vectors)
    holdable = spare if form.holds and view.vector_bytes == 16 and not problem.prologue else 0
    if slots < stages or tables > _MAX_STATIC_SHARED_BYTES or (form.holds and holdable < 1):
        return
    blocks, slabs = device.multiprocessors * resident, tile.slabs(view)
    fitting = divide_up(tile.steps(view), (slots + holdable) * unroll)
    # Large clusters of blocks that each fill a multiprocessor leave many others empty.
    largest_cluster = 0 if device.architecture < 90 else 8 if resident > 1 else 2
    groups = tile.columns * view.channels_per_column // view.group

    def config(team: int, teams: int, meeting: schedule.Meeting) -> NormConfig:
        batches = divide_up(tile.steps(view, team), unroll)
        kept, held = min(slots, batches), holdable if batches > slots else 0
        at_once = min(teams, blocks // team) / slabs
        reread = problem.reduced_bytes * at_once * (1 - (kept + held) / batches)
        return NormConfig(
            *(*tile, unroll, resident, team, teams, meeting, kept * unroll),
            streaming=schedule.is_streaming(device, reread),
            stages=stages,
            held=held * unroll,
            ahead=form.ahead * unroll // resident // batch_bytes if teams < slabs else 0,
            relays=meeting == "mail" and groups * team > 4 * _threads(tile),
            ragged=bool(view.plane),
        )

    if fitting == 1:
        yield config(1, slabs, "none")
    for least in (fitting,) if view.planar else (fitting, 1):
        team, teams = schedule.teams_for(view, tile, blocks, min(least, blocks))
        if team == 1:
            yield config(1, slabs, "none")
            if teams < slabs:
                yield config(1, teams, "none")
            continue
        if team <= largest_cluster:
            yield config(team, slabs, "cluster")
        yield config(team, teams, "mail")


def _share_kept(problem: NormProblem, config: NormConfig) -> float:
    steps = Tile(config.columns, config.lanes).steps(view_of(problem, config.ragged), config.team)
    return min((config.kept + config.held) / steps, 1)


def _is_ragged(problem: NormProblem) -> bool:
    view = view_of(problem)
    long = problem.spatial * problem.dtype.itemsize >= 512
    return view.planar and view.vector_bytes <= 4 and long and not problem.prologue


def _all_fused(problem: NormProblem, device: Device) -> list[NormConfig]:
    view = view_of(problem, _is_ragged(problem))

    def rank(config: NormConfig) -> tuple[bool, float, bool]:
        starved = config.team * config.teams < device.multiprocessors * 3 // 4
        return starved, -round(_share_kept(problem, config), 1), config.team > 1

    forms = _PLANAR_FORMS if view.planar else _INTERLEAVED_FORMS
    found = (each for form in forms for each in _fused(problem, view, device, form))
    return sorted(dict.fromkeys(found), key=rank)


def configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    split = schedule.split(problem, device, ragged=_is_ragged(problem))
    if problem.frozen:
        return [split] * split.ragged + schedule.frozen_configs(problem, device)
    fused = _all_fused(problem, device)[:_MAX_FUSED]
    promising = fused and _share_kept(problem, fused[0]) > 0.2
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


def _as_fused(step: Step, problem: NormProblem, config: NormConfig) -> Step:
    view, tile = view_of(problem, config.ragged), Tile(config.columns, config.lanes)
    groups = 1 if config.relays else tile.columns * view.channels_per_column // view.group
    spare = power_of_two_below(step.threads // groups)
    constants = {
        "stages": config.stages,
        "held": config.held // config.unroll,
        "relays": config.relays,
        # The threads that read one group's mail.
        "readers": min(spare, math.gcd(step.threads, 128 if config.team > 128 else 32)),
        # What a plan does not need is left out of its kernel, which then starts sooner.
        "rereads": config.kept + config.held < tile.steps(view, config.team),
        "takes_turns": config.teams < tile.slabs(view),
    }
    return step._replace(
        constants=step.constants | constants,
        arguments=step.arguments | {"kept": config.kept // config.unroll, "ahead": config.ahead},
        shared_bytes=config.kept * _bytes_per_step(problem, view, tile),
    )


def steps(problem: NormProblem, config: NormConfig) -> Iterator[Step]:
    for step in schedule.steps(problem, config):
        fused = step.constants.get("stage") == "fused"
        yield typed(_as_fused(step, problem, config) if fused else step, problem)


def plan(problem: NormProblem, config: NormConfig, device: Device) -> Plan:
    workspaces = schedule.workspaces(problem, config)
    # A team shares its partials by other means; only GroupNorm's parameter gradients need these.
    if config.teams and not (problem.groups and problem.direction == "backward"):
        del workspaces["partials"]
    return assemble("cuda", problem, steps(problem, config), workspaces)
