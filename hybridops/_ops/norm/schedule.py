"""How a normalisation is cut into tiles, teams and launches. Both backends cut it the same way.

cuda/common/sweep.cuh defines the words: slab, team, part, column, lane.
"""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import (
    Device,
    Step,
    Workspace,
    by_name,
    divide_up,
    power_of_two_above,
    power_of_two_below,
    round_up,
)
from hybridops._ops.norm.problem import NormProblem, View, view_of

Meeting = Literal["none", "cluster", "counter", "mail"]

# Per-channel tables live in shared memory or registers.
_MAX_SLAB_WIDTH = 1024
_SMALL_THREADS = 256
# In vectors. A shorter run would leave too many lanes idle if it were a channel of its own.
_LONG_RUN = 512
# What a generic merge is laid out for. It takes any number.
USUAL_PARTIALS = 128

# What norm_finish_forward reads and writes.
FINISH_ARGUMENTS = (
    "partials",
    "statistics",
    "running_mean",
    "running_var",
    "next_mean",
    "next_var",
    "input_bias",
    "eps",
    "momentum",
)


class NormConfig(NamedTuple):
    """`teams` is 0 for the split form: reduce, finish and apply, each with a launch of its own.

    Otherwise that many teams take the slabs in turn, and a team's members wait for each other at a
    `meeting`. So many steps of a part are `kept` on chip meanwhile; under CUDA that is in shared
    memory, more are `held` in registers, and so many of the next slab are sent for `ahead`.
    `streaming` tells L2 what will not be read again. Loads start `stages` batches early.
    The kernels of a `generic` one have no size compiled in.
    """

    columns: int
    lanes: int
    unroll: int
    blocks_per_multiprocessor: int
    team: int
    teams: int = 0
    meeting: Meeting = "none"
    kept: int = 0
    apply_steps: int = 0
    streaming: bool = False
    stages: int = 1
    held: int = 0
    ahead: int = 0
    relays: bool = False
    ragged: bool = False
    generic: bool = False

    def __str__(self) -> str:
        tile = f"{self.columns}x{self.lanes}x{self.unroll}" + " ragged" * self.ragged
        if not self.teams:
            return f"{tile} split" + ", generic" * self.generic
        team = f"team of {self.team} ({self.meeting})" if self.team > 1 else "one block"
        kept = f", keeps {self.kept}" * (self.kept > 0) + f" + {self.held}" * (self.held > 0)
        return f"{tile} {team}{kept}"


class Shape(NamedTuple):
    """A block's threads, how many blocks share a multiprocessor, and the steps in one batch."""

    threads: int
    resident: int
    unroll: int


class Tile(NamedTuple):
    columns: int
    lanes: int

    def slabs(self, view: View) -> int:
        return view.domains * divide_up(view.channels, self.columns * view.channels_per_column)

    def steps(self, view: View, team: int = 1) -> int:
        return divide_up(part_of(view, team), self.lanes)


def part_of(view: View, team: int) -> int:
    """Planar parts start on a 128-byte line, and so on a whole byte of the mask."""
    return round_up(divide_up(view.positions, team), 8 if view.planar or view.crossed else 1)


def team_of(view: View, wanted: int) -> int:
    """The team nearest to `wanted` in which every member has work."""
    return divide_up(view.positions, part_of(view, max(wanted, 1)))


def tile_of(view: View, threads: int, row_bytes: int, whole_groups: bool) -> Tile | None:
    """A tile of up to `threads` threads that reads at least `row_bytes` in one piece, if any."""
    group = view.group if whole_groups else 1
    if whole_groups and view.folded == "any":
        return None
    if view.planar:
        fewest = min(max(row_bytes // view.vector_bytes, 2), 32)
        lanes = max(power_of_two_below(view.positions // 4), fewest)
        lanes = min(lanes, power_of_two_below(threads // group))
        lanes = min(lanes, max(power_of_two_above(view.positions), 2))
        if lanes < 2:
            return None
        groups = min(threads // (lanes * group), power_of_two_above(view.channels // group))
        return Tile(groups * group, lanes)

    # A slab starts on a 32-byte sector if it can, and on a byte of the mask in any case.
    wanted = row_bytes // view.vector_bytes * view.vector
    limit = min(threads * view.vector, _MAX_SLAB_WIDTH)
    unit = math.lcm(group, 32 // view.vector_bytes * view.vector)
    if unit > min(limit, max(wanted, 256)):
        unit = math.lcm(group, 8 if view.whole_bytes else view.vector)
    widths = range(round_up(wanted, unit), min(2 * wanted, limit + 1), unit)
    # A width that follows a length would need a kernel for each.
    even = (w for w in widths if view.channels % w == 0 and view.folded != "any")
    width = next(even, round_up(wanted, unit))
    if view.channels <= min(width * 3 // 2, limit):
        width = view.channels
    if width > limit:
        return None
    columns = width // view.vector
    return Tile(columns, min(power_of_two_above(view.positions), threads // columns))


def is_streaming(device: Device, reread_bytes: float) -> bool:
    """Hints help where L2 can hold a good share of what is read again, and cost 1-2% elsewhere."""
    return reread_bytes < 4 * device.l2_bytes


def split(
    problem: NormProblem,
    device: Device,
    row_bytes: int = 512,
    batches: int = 1,
    ragged: bool = False,
    tile: Tile | None = None,
) -> NormConfig:
    """The form that suits every problem. Its first launch fills the GPU with one wave of blocks."""
    view, (threads, resident, unroll) = view_of(problem, ragged), Shape(256, 2, 4)
    tile = tile or tile_of(view, threads, row_bytes, whole_groups=False)
    assert tile is not None
    wave = device.multiprocessors * (2 * resident if view.planar else resident)
    team = team_of(view, min(wave // tile.slabs(view), divide_up(tile.steps(view), unroll)))
    steps = min(batches * unroll, power_of_two_above(tile.steps(view)))
    streaming = not problem.frozen and is_streaming(device, problem.reduced_bytes)
    return NormConfig(
        *tile, unroll, resident, team, apply_steps=steps, streaming=streaming, ragged=ragged
    )


def crossed_configs(problem: NormProblem, device: Device, waves: int = 1) -> list[NormConfig]:
    """A thread's batch is a square, which fills most of its registers."""
    view, found = view_of(problem), []
    for columns, lanes, resident in ((8, 8, 6), (8, 8, 4), (16, 4, 6), (8, 16, 3), (4, 32, 3)):
        tile, blocks = Tile(columns, lanes), waves * device.multiprocessors * resident
        most = divide_up(tile.steps(view), view.vector)
        team = team_of(view, min(blocks // tile.slabs(view), most))
        found.append(NormConfig(*tile, view.vector, resident, team, apply_steps=view.vector))
    return found


def frozen_configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    """Where blocks can take whole channels in a few batches, backward needs only one launch."""
    found = [split(problem, device)]
    if problem.direction == "forward":
        return list(dict.fromkeys([*found, split(problem, device, batches=2)]))
    view, whole = view_of(problem), split(problem, device, row_bytes=64)._replace(team=1)
    batches = divide_up(Tile(whole.columns, whole.lanes).steps(view), whole.unroll)
    if view.group == 1 and batches <= 8:
        found.insert(0 if batches <= 2 else 1, whole)
    return list(dict.fromkeys([*found, split(problem, device, row_bytes=256)]))


def teams_for(view: View, tile: Tile, blocks: int, least_team: int) -> tuple[int, int]:
    """Shares `blocks` out as (team, teams), so that every round of slabs is about as full."""
    slabs = tile.slabs(view)
    rounds = divide_up(slabs, max(blocks // least_team, 1))
    teams = divide_up(slabs, rounds)
    return team_of(view, min(blocks // teams, tile.steps(view))), teams


def resized(problem: NormProblem, config: NormConfig) -> NormConfig | None:
    """The same tile for another size, if each member of a team still has work."""
    view, tile = view_of(problem, config.ragged), Tile(config.columns, config.lanes)
    if config.generic:
        return None
    if not config.teams:
        return config._replace(team=team_of(view, config.team))
    if team_of(view, config.team) != config.team or tile.steps(view) < config.team:
        return None
    takes_turns = config.meeting in ("counter", "mail") or config.ahead
    return config._replace(
        teams=min(config.teams, tile.slabs(view)) if takes_turns else tile.slabs(view)
    )


def merge_step(
    name: str,
    items: int,
    partials: int,
    constants: dict[str, Any],
    arguments: dict[str, str | int],
    source: str = "norm",
) -> Step:
    """Merges so many partials for each item, with enough threads that each loads one batch."""
    helpers = min(power_of_two_above(divide_up(partials, 4)), _SMALL_THREADS)
    blocks = divide_up(items, _SMALL_THREADS // helpers)
    return Step(source, name, blocks, _SMALL_THREADS, constants | {"helpers": helpers}, arguments)


def extents(problem: NormProblem, view: View, tile: Tile, team: int) -> dict[str, str | int]:
    """The arguments that tell a sweep's sizes."""
    found: dict[str, str | int] = {"plane": view.plane} if view.plane else {}
    if view.crossed:
        found["spatial"] = problem.spatial
    found |= {f"{name}_gap": gap // view.vector for name, gap in problem.gaps.items()}
    return found | {
        "channels": view.channels,
        "positions": view.positions,
        "run": view.run,
        "inverse_run": (2**32 - 1) // view.run,
        "elements": problem.elements,
        "slabs": tile.slabs(view),
        "part": part_of(view, team),
        "team": team,
        "group_size": view.group,
        "parameters": problem.channels,
    }


def tiling(view: View, tile: Tile, config: NormConfig) -> dict[str, Any]:
    """The constants that tell how a sweep is cut."""
    return {
        "planar": view.planar,
        "one_run": view.run == view.positions,
        "ragged": config.ragged,
        "crossed": view.crossed,
        "vector": view.vector,
        "columns": tile.columns,
        "lanes": tile.lanes,
        "unroll": config.unroll,
        "streaming": config.streaming,
    }


def mask_step(elements: int, activation: str) -> Step:
    """For rows that do not fill whole bytes."""
    shape = divide_up(elements, 8 * _SMALL_THREADS), _SMALL_THREADS
    arguments = by_name("y", "mask") | {"elements": elements}
    return Step("norm", "norm_mask", *shape, {"activation": activation}, arguments)


def steps(problem: NormProblem, config: NormConfig) -> list[Step]:
    view, forward = view_of(problem, config.ragged), problem.direction == "forward"
    tile = Tile(config.columns, config.lanes)
    masks = forward and problem.slope == "mask"
    activation = problem.activation or "none"
    group = 0 if view.folded == "any" or config.generic else view.group
    records = problem.frozen and not forward and config.team == 1 and group == 1
    usual = USUAL_PARTIALS * config.generic
    shared = {"group": group, "per_sample": problem.groups > 0, "unfolded": False}
    shared |= {f"{name}_per_sample": False for name in ("input_bias", "scale", "shift")}
    shared |= {f"{name}_per_sample": each.per_sample for name, each in problem.factors.items()}

    def sizes(view: View, tile: Tile, team: int) -> dict[str, str | int]:
        counts = {"groups": problem.statistics, "values": problem.elements // problem.statistics}
        return extents(problem, view, tile, team) | counts

    def sweep(stage: str, view: View, tile: Tile, team: int) -> Step:
        meeting = config.meeting
        constants = shared | tiling(view, tile, config)
        constants |= {
            "stage": stage,
            "meeting": meeting,
            "unfolded": view != view_of(problem, config.ragged),
            "biased": problem.is_biased,
            "frozen": problem.frozen,
            "records": records,
            "activation": activation,
            "slope": problem.slope,
            "writes_mask": masks and view.whole_bytes,
            "has_prologue": problem.prologue is not None,
            "prologue_activation": problem.prologue or "none",
        }
        names = [*problem.operands(), *problem.scalars, *workspaces(problem, config)]
        return Step(
            "norm",
            f"norm_{problem.direction}",
            team * (config.teams or tile.slabs(view)),
            round_up(tile.columns * tile.lanes, 32),
            constants,
            by_name(*(name for name in names if not name.startswith("grad_prologue")))
            | sizes(view, tile, team),
            config.blocks_per_multiprocessor,
            cooperative=meeting in ("counter", "mail"),
            cluster=team if meeting == "cluster" else 1,
        )

    def finish() -> Step:
        names = (
            FINISH_ARGUMENTS
            if forward
            else ("weight", "scale", "grad_weight", "grad_bias", "partials", "totals")
        )
        constants = shared | {"values_per_position": view.vector if view.planar else 1}
        counts = problem.statistics, usual or view.group * config.team
        arguments = by_name(*names) | sizes(view, tile, config.team)
        return merge_step(f"norm_finish_{problem.direction}", *counts, constants, arguments)

    def sum_over_samples(prefix: str, team: int) -> Step:
        names = {f"grad_{each}": f"grad_{prefix}{each}" for each in ("weight", "bias")}
        arguments = sizes(view, tile, team) | names | {"partials": f"{prefix}partials"}
        constants = shared | ({"Weight": torch.float32, "Bias": torch.float32} if prefix else {})
        counts = problem.channels, usual or problem.batch * team
        return merge_step("norm_parameter_gradients", *counts, constants, arguments)

    def sum_for_factors() -> Step:
        """A block for each channel."""
        names = [*problem.factors, "weight", "bias"]
        arguments = by_name(*names, *(f"grad_{n}" for n in names), "partials", "bias_partials")
        teams = {"team": config.team, "applying_team": _applying(view, config)[2]}
        arguments |= teams | {"samples": problem.batch, "parameters": problem.channels}
        most = usual or (max(teams.values()) if problem.is_biased else config.team)
        constants = shared | {"helpers": min(power_of_two_above(divide_up(most, 4)), 32)}
        return Step("norm", "norm_factor_gradients", problem.channels, 64, constants, arguments)

    found = []
    has_gradients = not forward and (problem.weight or problem.bias)
    if config.teams:
        found.append(sweep("fused", view, tile, config.team))
    else:
        if not (forward and problem.frozen):
            found.append(sweep("reduce", view, tile, config.team))
        if (has_gradients and not records) or not problem.frozen:
            found.append(finish())
        if forward or not problem.frozen:
            found.append(sweep("apply", *_applying(view, config)))
    if problem.factors and not forward:
        found.append(sum_for_factors())
    elif has_gradients and problem.groups:
        found.append(sum_over_samples("", config.team))
    if problem.prologue and not forward:
        found.append(sum_over_samples("prologue_", _applying(view, config)[2]))
    if masks and not view.whole_bytes:
        found.append(mask_step(problem.elements, activation))
    return found


def _applying(view: View, config: NormConfig) -> tuple[View, Tile, int]:
    """The view, the tile and the team of the launch that writes the output."""
    tile = Tile(config.columns, config.lanes)
    if config.teams:
        return view, tile, config.team
    # Blocks that follow the order of memory run 3% faster than blocks that follow a channel.
    if _LONG_RUN <= view.run < view.positions:
        view = view.unfolded()
        tile = tile_of(view, tile.columns * tile.lanes, 512, whole_groups=False) or tile
    return view, tile, team_of(view, divide_up(tile.steps(view), config.apply_steps))


def workspaces(problem: NormProblem, config: NormConfig) -> dict[str, Workspace]:
    view, forward = view_of(problem, config.ragged), problem.direction == "forward"
    pairs = 2 * view.domains * view.channels
    found = {}
    if not (forward and problem.frozen):
        found["partials"] = Workspace(torch.float32, pairs * config.team)
    if not (forward or problem.frozen or config.teams):
        found["totals"] = Workspace(torch.float32, 2 * problem.statistics)
    if problem.prologue and not forward:
        found["prologue_partials"] = Workspace(torch.float32, pairs * _applying(view, config)[2])
    if problem.is_biased and not forward:
        found["bias_partials"] = Workspace(torch.float32, pairs * _applying(view, config)[2])
    slabs = Tile(config.columns, config.lanes).slabs(view)
    if config.meeting == "counter":
        found["counters"] = Workspace(torch.int32, slabs, zeroed=True)
    if config.meeting == "mail":
        groups = slabs * (config.columns * view.channels_per_column // view.group)
        found["mail"] = Workspace(torch.float32, 2 * groups * (config.team + config.relays))
    return found
