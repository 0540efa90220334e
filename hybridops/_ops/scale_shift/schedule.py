"""How both backends cut a `scale_shift`: as one half of a normalisation's split form.

A backward that sums for a factor is a reduction. All else only applies, in many short blocks.
"""

import torch

from hybridops._base.plan import Device, Step, Workspace, by_name, distinct, divide_up, round_up
from hybridops._ops.norm import schedule as norm
from hybridops._ops.norm.problem import Factor, View, view_of
from hybridops._ops.norm.schedule import NormConfig, Tile
from hybridops._ops.scale_shift.problem import ScaleShiftProblem

_MAX_BATCHES_ALONE = 8


def configs(
    problem: ScaleShiftProblem, device: Device, ragged: bool = False, tile: Tile | None = None
) -> list[NormConfig]:
    whole = problem.as_norm()
    view, usual = view_of(whole, ragged), norm.split(whole, device, ragged=ragged, tile=tile)
    if not problem.summed:
        usual = usual._replace(team=1)
        sizes = {(min(4, usual.apply_steps), usual.apply_steps): 0, (2, 2): 0, (4, 8): 0, (1, 1): 0}
        return [usual._replace(unroll=unroll, apply_steps=steps) for unroll, steps in sizes]

    def in_parts_of(steps: int) -> NormConfig:
        team = divide_up(Tile(usual.columns, usual.lanes).steps(view), steps)
        return usual._replace(team=max(norm.team_of(view, team), usual.team))

    found = [in_parts_of(32), usual, in_parts_of(16), in_parts_of(64)._replace(unroll=2)]
    # Where blocks can take whole channels in a few batches, one launch will do.
    alone = norm.split(whole, device, row_bytes=64, ragged=ragged)._replace(team=1)
    batches = divide_up(Tile(alone.columns, alone.lanes).steps(view), alone.unroll)
    if batches <= _MAX_BATCHES_ALONE and _records(problem, view, alone):
        found.insert(0 if batches <= 2 else 1, alone)
    return distinct(found)


def _records(problem: ScaleShiftProblem, view: View, config: NormConfig) -> bool:
    """Whether each of a block's sums is a whole gradient."""
    per_sample = bool(problem.as_norm().groups)
    whole = all(each[1:] == (per_sample, True) for each in problem.summed.values())
    return whole and config.team == 1 and view.group == 1 and not config.generic


def _strides(problem: ScaleShiftProblem, name: str, factor: Factor) -> dict[str, int]:
    length = problem.channels if factor.per_channel else 1
    return {
        f"{name}_sample": length * factor.per_sample,
        f"{name}_channel": int(factor.per_channel),
    }


def steps(problem: ScaleShiftProblem, config: NormConfig) -> list[Step]:
    whole, forward = problem.as_norm(), problem.direction == "forward"
    view, tile = view_of(whole, config.ragged), Tile(config.columns, config.lanes)
    team, activation = config.team, problem.activation or "none"
    if not problem.summed:
        team = norm.team_of(view, divide_up(tile.steps(view), config.apply_steps))
    masks, records = forward and problem.slope == "mask", _records(problem, view, config)
    constants = norm.tiling(view, tile, config) | {
        "stage": "reduce" if problem.summed else "apply",
        "group": int(view.group == 1),
        "per_sample": bool(whole.groups),
        "frozen": True,
        "records": records,
        "activation": activation,
        "slope": problem.slope,
        "recomputes": problem.recomputes,
        "writes_mask": masks and view.whole_bytes,
    }
    arguments = by_name(*problem.operands(), *problem.scalars, "partials")
    arguments |= norm.extents(whole, view, tile, team)
    for name, factor in problem.factors.items():
        arguments |= _strides(problem, name, factor)
    shape = team * tile.slabs(view), round_up(tile.columns * tile.lanes, 32)
    name, resident = f"scale_shift_{problem.direction}", config.blocks_per_multiprocessor
    found = [Step("scale_shift", name, *shape, constants, arguments, resident)]
    if masks and not view.whole_bytes:
        found.append(norm.mask_step(whole.elements, activation))
    if not records:
        found += _sums(problem, view.group * team, config.generic)
    return found


def _sums(problem: ScaleShiftProblem, per_channel: int, generic: bool) -> list[Step]:
    """One launch for the factors of each shape. Each channel has left so many partials."""
    samples, found = problem.batch if problem.as_norm().groups else 1, []
    for axes in dict.fromkeys(each[1:] for each in problem.summed.values()):
        names = [name for name, each in problem.summed.items() if each[1:] == axes]
        items = problem.summed[names[0]].operand(problem.batch, problem.channels).elements
        run = per_channel * (1 if axes[1] else problem.channels)
        count = run * (1 if axes[0] else samples)
        arguments = by_name("partials", *(f"grad_{name}" for name in names))
        arguments |= {"items": items, "run": run, "count": count}
        sizes = items, norm.USUAL_PARTIALS if generic else count
        found.append(norm.merge_step("scale_shift_sums", *sizes, {}, arguments, "scale_shift"))
    return found


def workspaces(problem: ScaleShiftProblem, config: NormConfig) -> dict[str, Workspace]:
    view = view_of(problem.as_norm(), config.ragged)
    if not problem.summed or _records(problem, view, config):
        return {}
    return {"partials": Workspace(torch.float32, 2 * view.domains * view.channels * config.team)}
