"""The CUDA backend's configurations and plans for BatchNorm and GroupNorm."""

from collections.abc import Iterator

import torch

from hybridops._base.plan import Device, Plan, Step, assemble
from hybridops._ops.norm import schedule
from hybridops._ops.norm.problem import Factor, NormProblem, view_of
from hybridops._ops.norm.schedule import NormConfig
from hybridops.cuda.norm import fused

# Of the fused configurations, in the order of their estimates: how many the quick level tries, and
# how many the thorough level does.
_LIKELY, _POSSIBLE = 8, 13


def is_ragged(problem: NormProblem) -> bool:
    """Short planes would be mostly edge, and vectors of 8 bytes do well enough."""
    view = view_of(problem)
    long = problem.spatial * problem.dtype.itemsize >= 512
    return view.planar and view.vector_bytes <= 4 and long


def configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    if problem.crossed:
        return schedule.crossed_configs(problem, device)
    split = schedule.split(problem, device, ragged=is_ragged(problem))
    if problem.frozen:
        return [split] * split.ragged + schedule.frozen_configs(problem, device)
    found = [*fused.configs(problem, device, split.ragged)[:_LIKELY], split]
    return sorted(found, key=lambda each: fused.estimate(problem, each, device))


def _splits(problem: NormProblem, device: Device, *shapes: tuple[int, int]) -> list[NormConfig]:
    return [schedule.split(problem, device, *each, is_ragged(problem)) for each in shapes]


def split_configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    return list(dict.fromkeys(_splits(problem, device, (512, 1), (512, 2), (256, 1))))


def generic_config(problem: NormProblem, device: Device) -> NormConfig:
    """One tile for every size, so that a model's layers share a few quickly compiled kernels."""
    if problem.crossed:
        return configs(problem, device)[0]._replace(generic=True)
    split = schedule.split(problem, device, ragged=is_ragged(problem), tile=schedule.Tile(8, 32))
    return split._replace(apply_steps=split.unroll, streaming=False, generic=True)


def extra_configs(problem: NormProblem, device: Device) -> list[NormConfig]:
    if problem.crossed:
        return []
    ragged = is_ragged(problem)
    usual, *found = _splits(problem, device, (512, 1), (128, 1), (512, 2), (512, 4), (256, 1))
    # Where no fused form may run, these two come next: narrow rows, and two waves of blocks.
    two_waves = schedule.team_of(view_of(problem, ragged), 2 * usual.team)
    found.insert(1, usual._replace(team=two_waves))
    if not problem.frozen:
        found += fused.configs(problem, device, ragged)[_LIKELY:_POSSIBLE]
        found += fused.configs(problem, device, ragged, depth=2)[:8]
        # A block that waits for no other may as well ask for all of its data at once.
        deep = fused.configs(problem, device, ragged, depth=4)[:_POSSIBLE]
        found += [each for each in deep if each.team == 1 and not each.held]
    best = configs(problem, device)[:3]
    return found + [each._replace(streaming=not each.streaming) for each in best]


def resized(problem: NormProblem, config: NormConfig, device: Device) -> NormConfig | None:
    return None if config.ragged and not is_ragged(problem) else schedule.resized(problem, config)


def element_of(factor: Factor | None) -> torch.dtype:
    return factor.dtype if factor else torch.float32


def typed(step: Step, problem: NormProblem) -> Step:
    types = {
        "Element": problem.dtype,
        "Weight": problem.weight or torch.float32,
        "Bias": problem.bias or torch.float32,
        "Running": problem.running or torch.float32,
        "InputBias": element_of(problem.input_bias),
        "Scale": element_of(problem.scale),
        "Shift": element_of(problem.shift),
    }
    return step._replace(constants=types | step.constants)


def steps(problem: NormProblem, config: NormConfig) -> Iterator[Step]:
    for step in schedule.steps(problem, config):
        if step.constants.get("stage") == "fused":
            step = fused.completed(step, problem, config)
        elif "stage" in step.constants:
            step = step._replace(constants=step.constants | {"cyclic": False})
        yield typed(step, problem)


def plan(problem: NormProblem, config: NormConfig, device: Device) -> Plan:
    workspaces = schedule.workspaces(problem, config)
    # A team shares its partials by other means; only GroupNorm's parameter gradients need these.
    if config.teams and not (problem.groups and problem.direction == "backward"):
        del workspaces["partials"]
    return assemble("cuda", problem, steps(problem, config), workspaces)
