"""The Triton backend's configurations and plans for the 2-D depthwise convolution."""

from typing import NamedTuple

from hybridops._base.plan import Device, Plan, Step, assemble, divide_up, power_of_two_above
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem, arguments, constants
from hybridops.triton_kernels.host import compiler

_THREADS, _RESIDENT = 128, 8
# The most channels of a program, and the most of its sums for the parameters.
_MAX_LANES, _MAX_SUMS = 64, 4096


class Depthwise2dConfig(NamedTuple):
    """A tile has so many channels by so many positions."""

    lanes: int
    seats: int

    def __str__(self) -> str:
        return f"{self.lanes} channels by {self.seats}"


def _sums(problem: Depthwise2dProblem) -> int:
    return power_of_two_above(problem.flat.width + 2)


def configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    # The interpreter takes as long over a narrow tile as over a wide one.
    is_wide = problem.channels_last or not device.concurrent
    lanes = min(power_of_two_above(problem.channels), _MAX_LANES) if is_wide else 1
    if problem.direction == "backward":
        lanes = min(lanes, max(_MAX_SUMS // _sums(problem), 1))
    return [Depthwise2dConfig(lanes, each // lanes) for each in (2048, 1024, 4096)]


def plan(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Plan:
    sets, (height, width) = divide_up(problem.channels, config.lanes), problem.plane
    team = divide_up(problem.batch * height * width, config.seats)
    workspaces, ending = {}, []
    if problem.direction == "backward":
        team = min(team, divide_up(device.multiprocessors * _RESIDENT, sets))
        workspaces["partials"] = partials(problem.flat, team)
        ending.append(compiler.as_merge(finish_step(problem.flat, team)))
    own = constants(problem) | config._asdict() | {"sums": _sums(problem)}
    launch = f"depthwise2d_{problem.direction}", sets * team, _THREADS
    step = Step("depthwise2d", *launch, own, arguments(problem) | {"team": team})
    return assemble("triton", problem, [compiler.in_order(step), *ending], workspaces)
