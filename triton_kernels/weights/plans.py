"""The launch of the Triton kernel that turns weights."""

from hybridops._base.plan import Device, Plan, assemble, power_of_two_above
from hybridops._ops.weights.problem import WeightsConfig, WeightsProblem, step
from hybridops._ops.weights.problem import configs as configs


def plan(problem: WeightsProblem, config: WeightsConfig, device: Device) -> Plan:
    made = step(problem, config)
    made.constants["reach"] = power_of_two_above(problem.taps)
    return assemble("triton", problem, [made], {})
