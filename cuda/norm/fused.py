"""Fits the one-launch form of a normalisation to a GPU. cuda/norm/fused.cuh defines the words."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hybridops._base.plan import Device, Step, divide_up, power_of_two_below, round_up
from hybridops._ops.norm import schedule
from hybridops._ops.norm.problem import NormProblem, View, view_of
from hybridops._ops.norm.schedule import NormConfig, Tile

_RESERVED_SHARED_BYTES = 1024  # the driver's, for each block
_MAX_STATIC_SHARED_BYTES = 48 << 10
# The most that a kernel may ask for without opting in. Whether this GPU has room for a cluster,
# the driver tells when the plan is loaded.
_MAX_CLUSTER = 8
# Of a multiprocessor. More bytes in flight than these only delay the meetings.
_REGISTERS = 1 << 16
_BYTES_IN_FLIGHT = 40 << 10
_BYTES_AHEAD = 48 << 10


class Form(NamedTuple):
    """A block's threads, how many blocks share a multiprocessor, the vectors in one batch, and the
    bytes of a row that it reads in one piece. Fewer threads leave more registers to hold data.
    """

    threads: int
    resident: int
    vectors: int
    row_bytes: int = 256


_PLANAR_FORMS = Form(256, 2, 4), Form(512, 2, 2), Form(256, 1, 2), Form(256, 3, 4), Form(128, 4, 2)
_INTERLEAVED_FORMS = (
    Form(256, 1, 4),
    Form(256, 1, 4, 128),
    Form(384, 1, 4, 128),
    Form(256, 2, 2, 128),
    Form(384, 1, 4),
    Form(384, 1, 2),
    Form(512, 1, 2, 128),
    Form(256, 1, 2, 512),
)


def _streams(problem: NormProblem) -> int:
    return 1 if problem.direction == "forward" else 2


def _threads(tile: Tile) -> int:
    return round_up(tile.columns * tile.lanes, 32)


def _bytes_per_step(problem: NormProblem, view: View, tile: Tile) -> int:
    return _threads(tile) * view.vector_bytes * _streams(problem)


def _table_bytes(problem: NormProblem, view: View, tile: Tile, steps_in_flight: int) -> int:
    """An upper bound on the shared memory that the kernel declares."""
    forward, width = problem.direction == "forward", tile.columns * view.channels_per_column
    bundles = width // (math.gcd(view.group, view.channels_per_column) if forward else 1)
    rows = _threads(tile) // 32 if tile.columns <= 32 else tile.lanes
    merging = 512 if view.planar else rows * (8 * bundles + 4 * tile.columns + 8)
    merging *= 1 + (problem.is_biased and not forward)
    tables = (40 * width + 640 + merging) * (2 if problem.prologue else 1)
    reads_mask = problem.slope == "mask" and not forward
    return tables + 4 * steps_in_flight * _threads(tile) * reads_mask


def _holdable(problem: NormProblem, view: View, threads: int, unroll: int) -> int:
    """The batches that fit a thread's registers, if a multiprocessor has so many threads."""
    if view.vector_bytes < 16 or problem.prologue:
        return 0
    limit = min(_REGISTERS // round_up(threads, 128) // 8 * 8, 255)
    batch = 4 * unroll * _streams(problem)
    state = (
        (3 if problem.direction == "forward" else 5) + problem.is_biased
    ) * view.channels_per_column
    residuals = 8 * unroll if problem.operands()["residual"] else 0
    addressing = 44 if view.plane else 32
    return max(limit - addressing - state - view.vector - residuals - batch, 0) // batch


def _in_form(
    problem: NormProblem, view: View, device: Device, form: Form, depth: int
) -> Iterator[NormConfig]:
    """Teams that are large enough to keep a whole slab on chip, then as many teams as slabs."""
    resident, unroll = form.resident, max(form.vectors // _streams(problem), 1)
    if not (tile := schedule.tile_of(view, form.threads, form.row_bytes, whole_groups=True)):
        return
    batch_bytes = unroll * _bytes_per_step(problem, view, tile)
    stages = min(
        depth * power_of_two_below(max(_BYTES_IN_FLIGHT // resident // batch_bytes, 2)), 16
    )
    tables = _table_bytes(problem, view, tile, stages * unroll)
    slots = (device.shared_bytes // resident - _RESERVED_SHARED_BYTES - tables) // batch_bytes
    if slots < stages or tables > _MAX_STATIC_SHARED_BYTES:
        return
    holdable = _holdable(problem, view, _threads(tile) * resident, unroll)
    blocks, slabs = device.multiprocessors * resident, tile.slabs(view)
    fitting = divide_up(tile.steps(view), (slots + holdable) * unroll)
    # Large clusters of blocks that each fill a multiprocessor leave many others empty.
    largest_cluster = 0 if device.architecture < 90 else _MAX_CLUSTER if resident > 1 else 2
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
            ahead=_BYTES_AHEAD * unroll // resident // batch_bytes if teams < slabs else 0,
            relays=meeting == "mail" and groups * team > 4 * _threads(tile),
            ragged=bool(view.plane),
        )

    if fitting == 1:
        yield config(1, slabs, "none")
    for least in (fitting,) if view.planar else (fitting, 1):
        team, teams = schedule.teams_for(view, tile, blocks, min(least, blocks))
        if 1 < team <= largest_cluster:
            yield config(team, slabs, "cluster")
        yield config(team, teams, "mail" if team > 1 else "none")


def estimate(problem: NormProblem, config: NormConfig, device: Device) -> float:
    """The time, as the bytes that memory could move in it. The constants are fits on an H100."""
    view, tile = view_of(problem, config.ragged), Tile(config.columns, config.lanes)
    size = problem.elements * problem.dtype.itemsize
    needed = problem.reduced_bytes + size * (1 + problem.residual)
    microsecond = device.multiprocessors * 23e3
    if not config.teams:
        reread = max(problem.reduced_bytes - 0.4 * device.l2_bytes, 0.4 * problem.reduced_bytes)
        return needed + reread + 9 * microsecond
    resident, slabs = config.blocks_per_multiprocessor, tile.slabs(view)
    rounds = divide_up(slabs, min(config.teams, device.multiprocessors * resident // config.team))
    lost = 1 - min((config.kept + config.held) / tile.steps(view, config.team), 1)
    moved = needed + problem.reduced_bytes * lost
    # Memory is kept busy by most of the multiprocessors, and by rows that are not too narrow.
    moved /= min(1.25 * slabs * config.team / (rounds * device.multiprocessors), 1)
    row = view.channels if view.planar else tile.columns * view.vector
    if row < view.channels:
        moved *= 1 + (12 if problem.slope == "mask" else 4) / (tile.columns * view.vector_bytes)
    # Few warps cannot hide the work of narrow or ragged vectors.
    warps = _threads(tile) * resident / 32
    moved *= math.pow(
        max((8 if view.vector_bytes == 16 and not view.plane else 16) / warps, 1), 0.4
    )
    pause = {"none": 1.5 if config.teams == slabs else 2.5, "cluster": 2.5}.get(config.meeting, 3.5)
    return (1 + 0.03 * resident) * moved + (1 + (rounds - 1) / resident**2) * pause * microsecond


@functools.lru_cache(maxsize=256)
def configs(problem: NormProblem, device: Device, ragged: bool, depth: int = 1) -> list[NormConfig]:
    """The best estimate first. `depth` multiplies the bytes in flight."""
    view = view_of(problem, ragged)
    forms = _PLANAR_FORMS if view.planar else _INTERLEAVED_FORMS
    found = (each for form in forms for each in _in_form(problem, view, device, form, depth))
    return sorted(dict.fromkeys(found), key=lambda each: estimate(problem, each, device))


def completed(step: Step, problem: NormProblem, config: NormConfig) -> Step:
    """The fused step, with what only the CUDA kernel needs."""
    view, tile = view_of(problem, config.ragged), Tile(config.columns, config.lanes)
    groups = 1 if config.relays else tile.columns * view.channels_per_column // view.group
    spare = power_of_two_below(step.threads // groups)
    cyclic, arguments = config.team > 1 and not config.ragged, dict(step.arguments)
    arguments |= {"kept": config.kept // config.unroll, "ahead": config.ahead}
    if cyclic:
        arguments["part"] = view.positions // (config.team * config.lanes) * config.lanes
    crowded = config.team > 128 if view.planar else config.relays
    constants = {
        "stages": config.stages,
        "held": config.held // config.unroll,
        "relays": config.relays,
        "cyclic": cyclic,
        # The threads that read one group's mail.
        "readers": min(spare, math.gcd(step.threads, 128 if crowded else 32)),
        # What a small plan does not need is left out of its kernel, which then starts sooner.
        "rereads": config.kept < tile.steps(view, config.team),
        "takes_turns": config.held > 0 or config.teams < tile.slabs(view),
    }
    return step._replace(
        constants=step.constants | constants,
        arguments=arguments,
        shared_bytes=config.kept * _bytes_per_step(problem, view, tile),
    )
