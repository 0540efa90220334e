"""The Triton backend's configurations and plans for SyncBatchNorm."""

from hybridops._norm_schedule import NormConfig
from hybridops._plan import Device, Plan, assemble
from hybridops._sync_norm_problem import SyncNormProblem, own_steps, workspaces
from hybridops.triton_kernels import compiler, norm


def configs(problem: SyncNormProblem, device: Device) -> list[NormConfig]:
    return norm.split_configs(problem.whole(), device)


def plan(problem: SyncNormProblem, config: NormConfig, device: Device) -> Plan:
    steps = own_steps(problem, norm.steps(problem.whole(), config))
    return assemble("triton", problem, map(compiler.in_order, steps), workspaces(problem, config))
