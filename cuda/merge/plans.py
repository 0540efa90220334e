"""The CUDA backend's configurations and plans for merging the moments of ranks."""

import torch

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.merge.problem import MergeConfig, MergeProblem, step
from hybridops._ops.merge.problem import configs as configs


def plan(problem: MergeProblem, config: MergeConfig, device: Device) -> Plan:
    made = step(problem, config)
    typed = made._replace(constants={"Running": problem.dtype or torch.float32})
    return assemble("cuda", problem, [typed], {})
