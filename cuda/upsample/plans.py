"""The CUDA backend's configurations and plans for nearest upsampling."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.upsample.problem import UpsampleConfig, UpsampleProblem, step
from hybridops._ops.upsample.problem import configs as configs


def plan(problem: UpsampleProblem, config: UpsampleConfig, device: Device) -> Plan:
    made = step(problem, config)
    made.constants["Element"] = problem.dtype
    return assemble("cuda", problem, [made], {})
