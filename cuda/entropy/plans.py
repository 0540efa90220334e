"""The launches of the CUDA kernels of the cross-entropy."""

from hybridops._base.plan import Device, Plan, assemble
from hybridops._ops.entropy.problem import EntropyConfig, EntropyProblem, step
from hybridops._ops.entropy.problem import configs as configs


def plan(problem: EntropyProblem, config: EntropyConfig, device: Device) -> Plan:
    made = step(problem, config)
    made.constants["Element"] = problem.dtype
    if problem.direction == "both" and config.lanes == 1024:  # this keeps other blocks away
        made = made._replace(shared_bytes=device.shared_bytes // 2)
    return assemble("cuda", problem, [made], {})
