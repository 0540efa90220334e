"""The CUDA backend's configurations and plans for a change of layout."""

from hybridops import _layout_problem
from hybridops._layout_problem import LayoutConfig, LayoutProblem
from hybridops._plan import Device, Plan, assemble


def configs(problem: LayoutProblem, device: Device) -> list[LayoutConfig]:
    return _layout_problem.tiles(problem)


def plan(problem: LayoutProblem, config: LayoutConfig, device: Device) -> Plan:
    step = _layout_problem.step(problem, config)
    typed = step._replace(constants=step.constants | {"Element": problem.dtype})
    return assemble("cuda", problem, [typed], {})
