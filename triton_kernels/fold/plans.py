"""The launch of the Triton kernel that folds a BatchNorm. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.fold.problem import FoldConfig, FoldProblem, step
from hybridops.triton_kernels.host import compiler


def configs(problem: FoldProblem, device: Device) -> list[FoldConfig]:
    return [FoldConfig()]


def plan(problem: FoldProblem, config: FoldConfig, device: Device) -> Plan:
    return assemble("triton", problem, [compiler.in_order(step(problem, config))], {})
