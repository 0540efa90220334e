"""The launch of the CUDA kernel that folds a BatchNorm. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.fold.problem import FoldConfig, FoldProblem, step


def configs(problem: FoldProblem, device: Device) -> list[FoldConfig]:
    return [FoldConfig()]


def plan(problem: FoldProblem, config: FoldConfig, device: Device) -> Plan:
    only = step(problem, config)
    types = {"Element": problem.dtype, "Weight": problem.weight, "Norm": problem.norm}
    return assemble("cuda", problem, [only._replace(constants=types | only.constants)], {})
