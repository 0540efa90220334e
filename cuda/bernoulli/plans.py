"""The CUDA backend's configurations and plans for the binary cross-entropy."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.bernoulli.problem import BernoulliProblem
from hybridops._ops.rows import schedule
from hybridops._ops.rows.schedule import RowsConfig


def configs(problem: BernoulliProblem, device: Device) -> list[RowsConfig]:
    return schedule.configs(
        problem, device, [(256, 4), (128, 4), (256, 2), (128, 8), (128, 1), (256, 1)]
    )


def plan(problem: BernoulliProblem, config: RowsConfig, device: Device) -> Plan:
    types = {"Element": problem.dtype, "Target": problem.target}
    steps = schedule.steps(problem, config, types, {})
    return assemble("cuda", problem, steps, schedule.workspaces(problem, config))
