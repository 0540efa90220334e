"""The Triton backend's configurations and plans for BatchNorm and GroupNorm."""

from collections.abc import Iterator

from hybridops import _norm_schedule as schedule
from hybridops._norm_problem import NormProblem, View, view_of
from hybridops._norm_schedule import NormConfig
from hybridops._plan import Device, Plan, Step, assemble, power_of_two_above, power_of_two_below
from hybridops.triton_kernels import compiler


def _fused(
    view: View, device: Device, threads: int, resident: int, row_bytes: int
) -> Iterator[NormConfig]:
    tile = schedule.tile_of(view, threads, row_bytes, whole_groups=True)
    if tile is None:
        return
    tile = tile._replace(lanes=power_of_two_below(tile.lanes))
    programs, slabs = device.multiprocessors * resident, tile.slabs(view)
    team = schedule.team_of(view, min(programs // slabs, tile.steps(view)))
    yield NormConfig(*tile, 4, resident, team, slabs, "launch" if team > 1 else "none")
    if device.concurrent and team > 1:
        yield NormConfig(*tile, 4, resident, team, slabs, "counter")


def configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    view = view_of(problem)
    found: list[NormConfig] = []
    if not problem.frozen:
        found += _fused(view, device, 256, 2, 256)
    found.append(schedule.split(view, device, 256, 4, 2))
    return list(dict.fromkeys(found))


def as_merge(step: Step) -> Step:
    """A program takes the items of a CUDA block, with four partials for each of its threads."""
    constants = dict(step.constants)
    helpers = constants.pop("helpers")
    constants |= {"items": step.threads // helpers, "chunk": 4 * helpers}
    return compiler.in_order(step._replace(constants=constants))


def steps(problem: NormProblem, config: NormConfig) -> Iterator[Step]:
    view = view_of(problem)
    columns, lanes = power_of_two_above(config.columns), power_of_two_below(config.lanes)
    threads = min(max(columns * lanes, 32), 1024)
    values = view.vector if view.planar else 1
    width = config.columns * view.channels_per_column
    groups = power_of_two_above(width // view.group)
    tiles = {
        "width": width,
        "tile_channels": columns * view.channels_per_column,
        "tile_positions": lanes * values,
        "long_tile": lanes * values * config.unroll,
        "position_axis": int(view.planar),
        "values_per_position": values,
    }
    for step in schedule.steps(problem, config):
        if stage := step.constants.get("stage"):
            reduces = stage == "reduce" or (stage == "fused" and config.meeting != "launch")
            constants = (
                step.constants
                | tiles
                | {
                    "reduces": reduces,
                    "holds": config.holds,
                    "stages": config.stages,
                    "apply_stages": config.stages if stage == "fused" else 1,
                }
            )
            if stage == "fused":
                chunk = min(power_of_two_above(view.group * config.team), 8 * threads // groups)
                constants |= {"tile_groups": groups, "chunk": max(chunk, 1)}
            step = step._replace(threads=threads, constants=constants)
        yield as_merge(step) if "helpers" in step.constants else compiler.in_order(step)


def plan(problem: NormProblem, config: NormConfig, device: Device) -> Plan:
    return assemble("triton", problem, steps(problem, config), schedule.workspaces(problem, config))
