"""The CUDA backend's configurations and plans for BatchNorm with max pooling."""

from hybridops._base.plan import Device, Plan, Step, assemble
from hybridops._ops.norm.schedule import Shape
from hybridops._ops.pool import schedule
from hybridops._ops.pool.problem import PoolProblem
from hybridops._ops.pool.schedule import Cell, PoolConfig
from hybridops.cuda.norm import plans as norm


def _cell(problem: PoolProblem) -> Cell:
    down, across = problem.window.stride_y, problem.window.stride_x
    if problem.direction == "forward":
        return down, across
    return down if down <= 2 else 1, across if across <= 2 else 1


def configs(
    problem: PoolProblem, device: Device, waves: tuple[int, ...] = (32, 16, 4, 1)
) -> list[PoolConfig]:
    view = schedule.view_of_cells(problem, _cell(problem))
    overlapping = problem.window.height * problem.window.width > 4
    if view.planar:
        shapes = (
            [Shape(128, 8, 2), Shape(256, 3, 4)]
            if overlapping
            else [Shape(128, 6, 4), Shape(256, 3, 4)]
        )
    else:
        shapes = (
            [Shape(128, 4, 1), Shape(128, 3, 2)]
            if overlapping
            else [Shape(256, 2, 2), Shape(256, 3, 1)]
        )
    return schedule.configs(view, device, shapes, waves)


def extra_configs(problem: PoolProblem, device: Device) -> list[PoolConfig]:
    return configs(problem, device, waves=(64, 8, 2))


def plan(problem: PoolProblem, config: PoolConfig, device: Device) -> Plan:
    window = problem.window
    whole_pairs = problem.width % 2 == 0 and 2 * problem.pooled[1] <= problem.width
    paired = not problem.channels_last and window.stride_x == 2 and whole_pairs

    def adapt(step: Step) -> Step:
        own = {"paired": paired, "Tap": window.tap_dtype} if step.source == "pool" else {}
        return norm.typed(step._replace(constants=step.constants | own), schedule.as_norm(problem))

    steps = schedule.steps(problem, config, _cell(problem), device, norm.steps)
    return assemble("cuda", problem, map(adapt, steps), schedule.workspaces(problem, config))
