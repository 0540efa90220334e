"""The Triton backend's configurations and plans for a change of layout."""

from hybridops import _layout_problem
from hybridops._layout_problem import LayoutConfig, LayoutProblem
from hybridops._plan import Device, Plan, assemble
from hybridops.triton_kernels import compiler


def configs(problem: LayoutProblem, device: Device) -> list[LayoutConfig]:
    return _layout_problem.tiles(problem)


def plan(problem: LayoutProblem, config: LayoutConfig, device: Device) -> Plan:
    step = compiler.in_order(_layout_problem.step(problem, config))
    return assemble("triton", problem, [step], {})
