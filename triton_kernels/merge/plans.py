"""The Triton backend's configurations and plans for merging the moments of ranks."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.merge.problem import MergeConfig, MergeProblem, step
from hybridops.triton_kernels.host import compiler


def configs(problem: MergeProblem, device: Device) -> list[MergeConfig]:
    return [MergeConfig()]


def plan(problem: MergeProblem, config: MergeConfig, device: Device) -> Plan:
    made = compiler.in_order(step(problem, config))
    return assemble("triton", problem, [made], {})
