"""The configurations of the causal convolution's CUDA kernels, and their launches."""

from hybridops._base.plan import Device, Plan, assemble, distinct, divide_up, power_of_two_above
from hybridops._ops.causal import schedule
from hybridops._ops.causal.problem import CausalProblem
from hybridops._ops.causal.schedule import CausalConfig
from hybridops._ops.depthwise.problem import finish_step, partials

_THREADS, _REGISTERS = 128, 65536
# Lanes, bytes in a vector, positions in a strip, and positions in a band. The best come first.
_ACROSS = {
    "forward": ((128, 8, 8, 16), (128, 4, 16, 16), (32, 8, 8, 32), (32, 8, 8, 8)),
    "backward": ((32, 8, 4, 0), (32, 8, 4, 128), (32, 16, 4, 0), (32, 4, 8, 0)),
}


def _resident(problem: CausalProblem, vector: int, strip: int) -> int:
    """As many blocks as leave a thread the registers for its arrays."""
    is_backward = problem.direction == "backward"
    words = vector * problem.dtype.itemsize / 4
    if is_backward:
        needed = 4 * vector * problem.width + 4 * strip * words + 32
    else:
        needed = 2 * vector * problem.width + strip * (2 * words + vector / 2) + 32
    return max(min(int(_REGISTERS / _THREADS / needed), 8), 2)


def _across_channels(problem: CausalProblem) -> list[CausalConfig]:
    found = []
    for most, size, strip, depth in _ACROSS[problem.direction]:
        vector = min(max(size // problem.dtype.itemsize, 1), problem.unit)
        while vector > 1 and vector * problem.width > 32:
            vector //= 2
        lanes = min(power_of_two_above(problem.channels // vector), most)
        resident = _resident(problem, vector, strip)
        found.append(CausalConfig(lanes, vector, _THREADS // lanes, strip, resident, depth))
    return found


def _along_rows(problem: CausalProblem) -> list[CausalConfig]:
    """Neighbouring threads take neighbouring bands of one channel, where there are so many."""
    strip, found = 8, []
    for depth in (32, 16) if problem.direction == "backward" else (8, 16):
        seats = min(power_of_two_above(divide_up(problem.batch * problem.length, depth)), _THREADS)
        resident = _resident(problem, 1, strip)
        found.append(CausalConfig(_THREADS // seats, 1, seats, strip, resident, depth))
    return found


def configs(problem: CausalProblem, _: Device) -> list[CausalConfig]:
    found = _across_channels(problem) if problem.channels_last else _along_rows(problem)
    return distinct(found)


def plan(problem: CausalProblem, config: CausalConfig, device: Device) -> Plan:
    first, workspaces = schedule.step(problem, config, device, config.lanes * config.seats), {}
    steps = [first]
    if problem.direction == "backward":
        team = int(first.arguments["team"])
        first = first._replace(constants=first.constants | {"admits_late": True})
        steps = [first, finish_step(problem.plain, team)]
        workspaces["partials"] = partials(problem.plain, team)
    types = {"Element": problem.dtype, "Weight": problem.weight, "InputBias": problem.dtype}
    types["Bias"] = problem.bias or problem.dtype
    typed = (each._replace(constants=types | each.constants) for each in steps)
    return assemble("cuda", problem, typed, workspaces)
