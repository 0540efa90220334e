"""The launch of the CUDA kernel that turns weights."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.weights.problem import WeightsConfig, WeightsProblem, step
from hybridops._ops.weights.problem import configs as configs


def plan(problem: WeightsProblem, config: WeightsConfig, device: Device) -> Plan:
    made = step(problem, config)
    made.constants.update(Source=problem.dtype, Result=problem.result)
    return assemble("cuda", problem, [made], {})
