"""The launch of the Triton kernel that draws dropout's mask."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.dropout.problem import DropoutConfig, DropoutProblem, step
from hybridops._ops.dropout.problem import configs as configs


def plan(problem: DropoutProblem, config: DropoutConfig, device: Device) -> Plan:
    return assemble("triton", problem, [step(problem, config)], {})
