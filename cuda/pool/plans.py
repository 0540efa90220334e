"""The CUDA backend's configurations and plans for BatchNorm with max pooling."""

from hybridops._base.plan import Device, Plan, Step, assemble, divide_up
from hybridops._ops.norm.schedule import Shape, team_of
from hybridops._ops.pool import schedule
from hybridops._ops.pool.problem import PoolProblem
from hybridops._ops.pool.schedule import Cell, PoolConfig
from hybridops.cuda.norm import plans as norm


def _is_paired(problem: PoolProblem) -> bool:
    """Whether the two values of a cell's row can travel together."""
    whole_pairs = problem.width % 2 == 0 and 2 * problem.pooled[1] <= problem.width
    return not problem.channels_last and problem.window.stride_x == 2 and whole_pairs


def _cell(problem: PoolProblem, stack: int = 1) -> Cell:
    """In stacks, backward has the time to let neighbouring threads write neighbouring values."""
    down, across = problem.window.stride_y, problem.window.stride_x
    if problem.direction == "forward":
        return down, across
    is_wide = across <= 2 and (stack == 1 or _is_paired(problem))
    return down if down <= 2 else 1, across if is_wide else 1


def _stacked(problem: PoolProblem, device: Device, waves: tuple[int, ...]) -> list[PoolConfig]:
    """For planar cells that move few bytes with each access. Every thread has as many steps."""
    size, found = problem.window.height * problem.window.width, []
    gains_on_pairs = problem.dtype.itemsize == 2 and problem.direction == "forward"
    if problem.channels_last or size > 16 or (_is_paired(problem) and not gains_on_pairs):
        return []
    for stack, resident in ((4, 8), (8, 6)) if size <= 4 else ((2, 8),):
        # The samples of an incomplete stack go one at a time.
        if 4 * (problem.batch % stack) > problem.batch:
            continue
        view = schedule.view_of_cells(problem, _cell(problem, stack), stack)
        for each in schedule.configs(view, device, [Shape(128, resident, 1)], waves):
            steps = divide_up(view.positions, each.team * each.lanes)
            team = team_of(view, divide_up(view.positions, steps * each.lanes))
            found.append(each._replace(team=team, stack=stack))
    return list(dict.fromkeys(found))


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
    stacked = _stacked(problem, device, waves[1:3])
    return stacked + schedule.configs(view, device, shapes, waves)


def extra_configs(problem: PoolProblem, device: Device) -> list[PoolConfig]:
    return configs(problem, device, waves=(64, 8, 2))


def plan(problem: PoolProblem, config: PoolConfig, device: Device) -> Plan:
    cell = _cell(problem, config.stack)
    own = {"paired": _is_paired(problem), "Tap": problem.window.tap_dtype, "stack": config.stack}
    own |= {"cell_y": cell[0], "cell_x": cell[1]}

    def adapt(step: Step) -> Step:
        if step.source == "pool":
            arguments = step.arguments | {"batch": problem.batch}
            step = step._replace(constants=step.constants | own, arguments=arguments)
        return norm.typed(step, schedule.as_norm(problem))

    steps = schedule.steps(problem, config, cell, device, norm.steps)
    return assemble("cuda", problem, map(adapt, steps), schedule.workspaces(problem, config))
