"""The CUDA backend's configurations and plans for pools, resizes and pads."""

from hybridops._base.plan import Device, Plan
from hybridops._ops.resample import schedule
from hybridops._ops.resample.problem import ResampleProblem
from hybridops._ops.resample.schedule import ResampleConfig
from hybridops._ops.resample.schedule import configs as configs


def plan(problem: ResampleProblem, config: ResampleConfig, device: Device) -> Plan:
    return schedule.plan("cuda", problem, config, Source=problem.dtype, Result=problem.result)
