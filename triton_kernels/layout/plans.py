"""The Triton backend's configurations and plans for a change of layout."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.layout.problem import LayoutConfig, LayoutProblem, step
from hybridops._ops.layout.problem import configs as configs
from hybridops.triton_kernels.host import compiler


def plan(problem: LayoutProblem, config: LayoutConfig, device: Device) -> Plan:
    made = compiler.in_order(step(problem, config))
    return assemble("triton", problem, [made], {})
