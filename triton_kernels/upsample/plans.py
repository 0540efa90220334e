"""The Triton backend's configurations and plans for nearest upsampling."""

from hybridops._base.plan import Device, Plan, assemble, power_of_two_above
from hybridops._ops.upsample.problem import UpsampleConfig, UpsampleProblem, step
from hybridops._ops.upsample.problem import configs as configs
from hybridops.triton_kernels.host import compiler


def plan(problem: UpsampleProblem, config: UpsampleConfig, device: Device) -> Plan:
    made = step(problem, config)
    made.constants["spread"] = power_of_two_above(problem.factors[2])
    return assemble("triton", problem, [compiler.in_order(made)], {})
