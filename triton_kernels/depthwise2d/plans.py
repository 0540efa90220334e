"""The Triton backend's configurations and plans for the 2-D depthwise convolution."""

import itertools
from collections.abc import Sequence

from hybridops._base.plan import Device, Plan, assemble, power_of_two_above, round_up
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops._ops.depthwise2d import schedule
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.depthwise2d.schedule import Depthwise2dConfig
from hybridops.triton_kernels.host import compiler

_THREADS, _RESIDENT, _LANES = 128, 4, 32
# Of the kernels for any window: the elements of a tile, and the most sums for the parameters.
_ELEMENTS, _MAX_SUMS = 2048, 4096
# Beyond these, a walk would spill its registers, and take long to compile.
_MAX_TAPS, _MAX_REACH = 49, 12
# Shapes and depths for the interpreter, which takes a step for each tap of each column.
_INTERPRETED = ((8, 1), 56), ((8, 3), 2)


def _sums(problem: Depthwise2dProblem) -> int:
    return power_of_two_above(problem.flat.width + 2)


def _shapes(problem: Depthwise2dProblem) -> Sequence[tuple[int, int]]:
    """The elements of a tile that a thread has, and the strip."""
    is_backward = problem.direction == "backward"
    if not problem.channels_last:
        return (1, 2), (1, 4)
    if problem.flat.width <= 9:
        return (2, 4), (2, 7)
    if problem.flat.width <= 25:
        return (1, 7), (2, 4)
    return ((1, 5), (1, 4)) if is_backward else ((1, 7), (2, 4))


def configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    # The interpreter takes as long over a narrow tile as over a wide one.
    is_wide = problem.channels_last or not device.concurrent
    lanes = min(power_of_two_above(problem.channels), _LANES) if is_wide else 1
    reach, is_backward = (
        max(problem.down.reach, problem.across.reach),
        problem.direction == "backward",
    )
    if not schedule.can_walk(problem) or problem.flat.width > _MAX_TAPS or reach > _MAX_REACH:
        lanes = min(lanes, max(_MAX_SUMS // _sums(problem), 1))
        return [Depthwise2dConfig(lanes, 1, _ELEMENTS // lanes, 0, _THREADS, 2 * _RESIDENT)]
    found, options = [], itertools.product(_shapes(problem), (56, 14))
    for (elements, strip), depth in options if device.concurrent else _INTERPRETED:
        strip = round_up(strip, problem.across.stride if is_backward else 1)
        tile = Depthwise2dConfig(lanes, 1, elements * _THREADS // lanes, strip, _THREADS, _RESIDENT)
        banded = schedule.in_bands(problem, tile, depth)
        # Each program of backward ends with a sum over its seats for each tap.
        found += [banded._replace(waves=1)] * (is_backward and device.concurrent) + [banded]
    return list(dict.fromkeys(found))


def plan(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Plan:
    first, workspaces = schedule.step(problem, config, device), {}
    own = {"biases_input": bool(problem.input_bias)} if config.strip else {"sums": _sums(problem)}
    first = first._replace(constants=first.constants | own, blocks_per_multiprocessor=1)
    steps = [compiler.in_order(first)]
    if problem.direction == "backward":
        team = int(first.arguments["team"])
        steps.append(compiler.as_merge(finish_step(problem.flat, team)))
        workspaces["partials"] = partials(problem.flat, team)
    return assemble("triton", problem, steps, workspaces)
