"""The launches of the Triton kernels of the cross-entropy."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.entropy.problem import EntropyConfig, EntropyProblem, step
from hybridops._ops.entropy.problem import configs as configs
from hybridops.triton_kernels.host import compiler


def plan(problem: EntropyProblem, config: EntropyConfig, device: Device) -> Plan:
    return assemble("triton", problem, [compiler.in_order(step(problem, config))], {})
