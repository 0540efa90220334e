"""The launch of the CUDA kernel that gathers last tokens. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.last_tokens.problem import LastTokensConfig, LastTokensProblem, step


def configs(problem: LastTokensProblem, device: Device) -> list[LastTokensConfig]:
    return [LastTokensConfig()]


def plan(problem: LastTokensProblem, config: LastTokensConfig, device: Device) -> Plan:
    only = step(problem, config)
    typed = only._replace(constants={"Element": problem.dtype} | only.constants)
    return assemble("cuda", problem, [typed], {})
