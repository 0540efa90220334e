"""The Triton backend's configurations and plans for merging the moments of ranks."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.merge.problem import MergeConfig, MergeProblem, step
from hybridops._ops.merge.problem import configs as configs
from hybridops.triton_kernels.host import compiler


def plan(problem: MergeProblem, config: MergeConfig, device: Device) -> Plan:
    made = compiler.in_order(step(problem, config))
    return assemble("triton", problem, [made], {})
