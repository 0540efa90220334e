"""The Triton backend's configurations and plans for a Gaussian's sample and divergence."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.reparameterize.problem import ReparameterizeProblem
from hybridops._ops.rows import schedule
from hybridops._ops.rows.schedule import RowsConfig
from hybridops.triton_kernels.host import compiler


def configs(problem: ReparameterizeProblem, device: Device) -> list[RowsConfig]:
    return schedule.configs(problem, device, [(128, 2), (128, 1)])


def plan(problem: ReparameterizeProblem, config: RowsConfig, device: Device) -> Plan:
    layout = {"strided": problem.run > 0, "joined": problem.joined}
    sizes = {"run": problem.run, "pitch": problem.pitch}
    steps = map(compiler.in_order, schedule.steps(problem, config, layout, sizes))
    return assemble("triton", problem, steps, schedule.workspaces(problem, config))
