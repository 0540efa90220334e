"""The launch of the Triton kernel for a step of decoding. There is nothing to tune."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.decode.problem import DecodeConfig, DecodeProblem, step
from hybridops.triton_kernels.host import compiler


def configs(problem: DecodeProblem, device: Device) -> list[DecodeConfig]:
    return [DecodeConfig()]


def plan(problem: DecodeProblem, config: DecodeConfig, device: Device) -> Plan:
    only = step(problem, config)
    only = only._replace(constants=only.constants | {"tile": only.threads})
    return assemble("triton", problem, [compiler.in_order(only)], {})
