"""The Triton backend's configurations and plans for the 2-D depthwise convolution."""

from hybridops._base.plan import Device, Plan, assemble, divide_up, power_of_two_above, round_up
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops._ops.depthwise2d import schedule
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.depthwise2d.schedule import Depthwise2dConfig
from hybridops.triton_kernels.host import compiler

_THREADS, _RESIDENT = 128, 8
# The most channels of a program, and the most of its sums for the parameters.
_MAX_LANES, _MAX_SUMS = 64, 4096
_MAX_TAPS, _MAX_REACH = 49, 12


def _sums(problem: Depthwise2dProblem) -> int:
    return power_of_two_above(problem.flat.width + 2)


def _lanes(problem: Depthwise2dProblem, device: Device) -> int:
    # The interpreter takes as long over a narrow tile as over a wide one.
    is_wide = problem.channels_last or not device.concurrent
    return min(power_of_two_above(problem.channels), _MAX_LANES) if is_wide else 1


def configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    lanes, reach = _lanes(problem, device), max(problem.down.reach, problem.across.reach)
    if not schedule.can_walk(problem) or problem.flat.width > _MAX_TAPS or reach > _MAX_REACH:
        lanes = min(lanes, max(_MAX_SUMS // _sums(problem), 1))
        return [Depthwise2dConfig(lanes, 1, 2048 // lanes, 0, _THREADS, _RESIDENT)]
    strip = problem.across.stride if problem.direction == "backward" else 1
    depth = schedule.extent(problem)[0]
    return [Depthwise2dConfig(lanes, 1, 256 // lanes, strip, _THREADS, 2, depth)]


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
