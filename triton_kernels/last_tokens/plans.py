"""The launch of the Triton kernel that gathers last tokens. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.last_tokens.problem import LastTokensConfig, LastTokensProblem, step
from hybridops.triton_kernels.host import compiler


def configs(problem: LastTokensProblem, device: Device) -> list[LastTokensConfig]:
    return [LastTokensConfig()]


def plan(problem: LastTokensProblem, config: LastTokensConfig, device: Device) -> Plan:
    return assemble("triton", problem, [compiler.in_order(step(problem, config))], {})
