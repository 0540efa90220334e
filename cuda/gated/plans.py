"""The CUDA backend's configurations and plans for gated activations."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.gated.problem import GatedConfig, GatedProblem, step
from hybridops._ops.gated.problem import configs as configs


def plan(problem: GatedProblem, config: GatedConfig, device: Device) -> Plan:
    made = step(problem, config)
    made.constants["Element"] = problem.dtype
    return assemble("cuda", problem, [made], {})
