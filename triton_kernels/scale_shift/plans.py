"""The Triton backend's configurations and plans for `scale_shift`."""

import math

from hybridops._base.plan import Device, Plan, Step, assemble
from hybridops._ops.norm.problem import view_of
from hybridops._ops.norm.schedule import NormConfig, Tile
from hybridops._ops.scale_shift import schedule
from hybridops._ops.scale_shift.problem import ScaleShiftProblem
from hybridops.triton_kernels.host import compiler
from hybridops.triton_kernels.norm import plans as norm


def configs(problem: ScaleShiftProblem, device: Device) -> list[NormConfig]:
    if problem.crossed:
        return norm.crossed_configs(problem.as_norm(), device)
    found = schedule.configs(problem, device)[:3]
    # A tile is padded to a power of two, so narrower ones that need no padding do better.
    columns = math.gcd(found[0].columns, 32)
    if view_of(problem.as_norm()).planar or not 8 <= columns < found[0].columns:
        return found
    return schedule.configs(problem, device, tile=Tile(columns, 256 // columns))[:3]


def plan(problem: ScaleShiftProblem, config: NormConfig, device: Device) -> Plan:
    def finished(step: Step) -> Step:
        if "stage" in step.constants:
            step = norm.as_sweep(step, view_of(problem.as_norm()), config)
        return compiler.as_merge(step) if "helpers" in step.constants else compiler.in_order(step)

    steps = map(finished, schedule.steps(problem, config))
    return assemble("triton", problem, steps, schedule.workspaces(problem, config))
