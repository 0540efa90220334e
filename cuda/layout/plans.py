"""The CUDA backend's configurations and plans for a change of layout."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.layout.problem import LayoutConfig, LayoutProblem, step
from hybridops._ops.layout.problem import configs as configs


def plan(problem: LayoutProblem, config: LayoutConfig, device: Device) -> Plan:
    made = step(problem, config)
    typed = made._replace(constants=made.constants | {"Element": problem.dtype})
    return assemble("cuda", problem, [typed], {})
