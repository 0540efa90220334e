"""The CUDA backend's configurations and plans for merging the moments of ranks."""

import torch

from hybridops import _merge_problem
from hybridops._merge_problem import MergeConfig, MergeProblem
from hybridops._plan import Device, Plan, assemble


def configs(problem: MergeProblem, device: Device) -> list[MergeConfig]:
    return [MergeConfig()]


def plan(problem: MergeProblem, config: MergeConfig, device: Device) -> Plan:
    step = _merge_problem.step(problem, config)
    typed = step._replace(constants={"Running": problem.dtype or torch.float32})
    return assemble("cuda", problem, [typed], {})
