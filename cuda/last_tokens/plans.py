"""The launch of the CUDA kernel that gathers last tokens. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.last_tokens.problem import LastTokensProblem, step


def configs(problem: LastTokensProblem, device: Device) -> list[str]:
    return ["tiles of the result"]


def plan(problem: LastTokensProblem, config: str, device: Device) -> Plan:
    only = step(problem)
    typed = only._replace(constants={"Element": problem.dtype} | only.constants)
    return assemble("cuda", problem, [typed], {})
