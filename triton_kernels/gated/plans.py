"""The Triton backend's configurations and plans for gated activations."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.gated.problem import GatedConfig, GatedProblem, step
from hybridops._ops.gated.problem import configs as configs
from hybridops.triton_kernels.host import compiler


def plan(problem: GatedProblem, config: GatedConfig, device: Device) -> Plan:
    return assemble("triton", problem, [compiler.in_order(step(problem, config))], {})
