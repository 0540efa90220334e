"""The CUDA backend's configurations and plans for a Gaussian's sample and divergence."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.reparameterize.problem import ReparameterizeProblem
from hybridops._ops.rows import schedule
from hybridops._ops.rows.schedule import RowsConfig


def configs(problem: ReparameterizeProblem, device: Device) -> list[RowsConfig]:
    return schedule.configs(problem, device, [(128, 2), (256, 2), (128, 1), (256, 1), (128, 4)])


def plan(problem: ReparameterizeProblem, config: RowsConfig, device: Device) -> Plan:
    types = {"Element": problem.dtype, "Logvar": problem.logvar, "Noise": problem.noise}
    layout = {"strided": problem.run > 0, "joined": problem.joined}
    sizes = {"run": problem.run, "pitch": problem.pitch}
    steps = schedule.steps(problem, config, types | layout, sizes)
    return assemble("cuda", problem, steps, schedule.workspaces(problem, config))
