"""The CUDA backend's configurations and plans for `scale_shift`."""

from hybridops._base.plan import Device, Plan, Step, assemble
from hybridops._ops.norm.schedule import NormConfig, crossed_configs
from hybridops._ops.scale_shift import schedule
from hybridops._ops.scale_shift.problem import ScaleShiftProblem
from hybridops.cuda.norm import plans as norm


def configs(problem: ScaleShiftProblem, device: Device) -> list[NormConfig]:
    if problem.crossed:
        return crossed_configs(problem.as_norm(), device, waves=3)
    return schedule.configs(problem, device, norm.is_ragged(problem.as_norm()))


def generic_config(problem: ScaleShiftProblem, device: Device) -> NormConfig:
    return norm.generic_config(problem.as_norm(), device)


def plan(problem: ScaleShiftProblem, config: NormConfig, device: Device) -> Plan:
    def typed(step: Step) -> Step:
        own = {"Scale": norm.element_of(problem.scale), "Shift": norm.element_of(problem.shift)}
        types = {"Element": problem.result}
        if "stage" in step.constants:
            types |= {"Input": problem.dtype, "Residual": problem.residual or problem.dtype}
        return step._replace(constants=own | types | step.constants | {"cyclic": False})

    steps = map(typed, schedule.steps(problem, config))
    return assemble("cuda", problem, steps, schedule.workspaces(problem, config))
