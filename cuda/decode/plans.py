"""The launch of the CUDA kernel for a step of decoding. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.decode.problem import DecodeConfig, DecodeProblem, step


def configs(problem: DecodeProblem, device: Device) -> list[DecodeConfig]:
    return [DecodeConfig()]


def plan(problem: DecodeProblem, config: DecodeConfig, device: Device) -> Plan:
    types = {"Element": problem.dtype, "State": problem.state, "Weight": problem.weight}
    types["Bias"] = problem.bias or problem.dtype
    only = step(problem, config)
    return assemble("cuda", problem, [only._replace(constants=types | only.constants)], {})
