"""The Triton backend's configurations and plans for merging the moments of ranks."""

from hybridops import _merge_problem
from hybridops._merge_problem import MergeConfig, MergeProblem
from hybridops._plan import Device, Plan, assemble
from hybridops.triton_kernels import compiler


def configs(problem: MergeProblem, device: Device) -> list[MergeConfig]:
    return [MergeConfig()]


def plan(problem: MergeProblem, config: MergeConfig, device: Device) -> Plan:
    step = compiler.in_order(_merge_problem.step(problem, config))
    return assemble("triton", problem, [step], {})
