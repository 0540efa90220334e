"""The Triton backend's configurations and plans for the binary cross-entropy."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.bernoulli.problem import BernoulliProblem
from hybridops._ops.rows import schedule
from hybridops._ops.rows.schedule import RowsConfig
from hybridops.triton_kernels.host import compiler


def configs(problem: BernoulliProblem, device: Device) -> list[RowsConfig]:
    return schedule.configs(problem, device, [(256, 2), (128, 4), (128, 1)])


def plan(problem: BernoulliProblem, config: RowsConfig, device: Device) -> Plan:
    steps = map(compiler.in_order, schedule.steps(problem, config, {}, {}))
    return assemble("triton", problem, steps, schedule.workspaces(problem, config))
