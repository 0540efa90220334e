"""The Triton backend's configurations and plans for a change of layout."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.layout.problem import LayoutConfig, LayoutProblem, step, tiles
from hybridops.triton_kernels.host import compiler


def configs(problem: LayoutProblem, device: Device) -> list[LayoutConfig]:
    return tiles(problem)


def plan(problem: LayoutProblem, config: LayoutConfig, device: Device) -> Plan:
    made = compiler.in_order(step(problem, config))
    return assemble("triton", problem, [made], {})
