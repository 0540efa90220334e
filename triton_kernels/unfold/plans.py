"""The launch of the Triton kernel that unfolds."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.unfold.problem import UnfoldConfig, UnfoldProblem, step
from hybridops._ops.unfold.problem import configs as configs


def plan(problem: UnfoldProblem, config: UnfoldConfig, device: Device) -> Plan:
    return assemble("triton", problem, [step(problem, config)], {})
