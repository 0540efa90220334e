"""The Triton backend's configurations and plans for SyncBatchNorm."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.norm.schedule import NormConfig
from hybridops._ops.sync_norm.problem import SyncNormProblem, own_steps, workspaces
from hybridops.triton_kernels.host import compiler
from hybridops.triton_kernels.norm import plans as norm


def configs(problem: SyncNormProblem, device: Device) -> list[NormConfig]:
    return norm.split_configs(problem.whole(), device)


def plan(problem: SyncNormProblem, config: NormConfig, device: Device) -> Plan:
    steps = own_steps(problem, norm.steps(problem.whole(), config))
    return assemble("triton", problem, map(compiler.in_order, steps), workspaces(problem, config))
