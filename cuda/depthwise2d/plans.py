"""The CUDA backend's configurations and plans for the 2-D depthwise convolution.

Registers hold a thread's weights and sums, and so decide how wide its vector and its strip can be.
"""

import itertools
from typing import NamedTuple

from hybridops._base.plan import Device, Plan, Step, assemble, divide_up, round_up
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem, arguments, constants

_THREADS, _REGISTERS, _MAX_THREAD_REGISTERS, _SPARE_REGISTERS = 128, 65536, 248, 40
_MAX_RESIDENT, _MAX_STRIDE = 8, 4
# A band's first steps only fill its window, so it should have several times as many.
_MIN_WINDOWS_IN_A_BAND = 4


class Depthwise2dConfig(NamedTuple):
    """Without a `strip`, the kernels for any window run."""

    vector: int
    strip: int

    def __str__(self) -> str:
        return f"{self.vector} channels by {self.strip}" if self.strip else "any window"


def _registers(problem: Depthwise2dProblem, config: Depthwise2dConfig) -> int:
    down, across, strip = problem.down, problem.across, config.strip
    taps, packed = down.taps * across.taps, max(config.vector * problem.dtype.itemsize // 4, 1)
    if problem.direction == "forward":
        loaded = min(down.stride, down.reach + 1) * ((strip - 1) * across.stride + across.reach + 1)
        floats = taps + (down.reach // down.stride + 1) * strip + loaded
    else:
        span = (across.reach + strip) // across.stride
        loaded = span + down.stride * strip
        floats = 2 * (taps + max(down.stride, down.reach + 1) * strip) + span
    return round_up(_SPARE_REGISTERS + floats * config.vector + loaded * packed, 8)


def _resident(problem: Depthwise2dProblem, config: Depthwise2dConfig) -> int:
    return min(_REGISTERS // (_registers(problem, config) * _THREADS), _MAX_RESIDENT)


def _extent(problem: Depthwise2dProblem) -> tuple[int, int]:
    """The steps down a plane, and the columns that its strips must cover."""
    if problem.direction == "forward":
        return problem.plane
    down, across = problem.down, problem.across
    steps = divide_up(problem.height + down.before % down.stride, down.stride)
    return steps, problem.width + across.before % across.stride


def _cost(problem: Depthwise2dProblem, config: Depthwise2dConfig) -> float:
    """A guess of the instructions for each element, and more where few warps hide their waits."""
    across, columns = problem.across, _extent(problem)[1]
    accesses = 2 + across.reach / config.strip + (problem.direction == "backward")
    # The threads of a planar warp lie a strip apart.
    each = 6 / config.vector if problem.channels_last else 6 + config.strip
    products = problem.down.taps * across.taps * (1 + (problem.direction == "backward"))
    waste = round_up(columns, config.strip) / columns
    return (products + accesses * (1 + each)) * waste * (1 + 1 / _resident(problem, config))


def configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    windows, widest = (problem.down, problem.across), 16 // problem.dtype.itemsize
    vectors = [n for n in (1, 2, 4, 8) if n <= widest and problem.channels % n == 0]
    multiple = problem.across.stride if problem.direction == "backward" else 1
    options = itertools.product(vectors if problem.channels_last else [1], (1, 2, 4, 7, 8))
    every = dict.fromkeys(Depthwise2dConfig(v, round_up(strip, multiple)) for v, strip in options)
    fitting = [each for each in every if _registers(problem, each) <= _MAX_THREAD_REGISTERS]
    is_usual = all(max(w.before, w.after) <= w.reach and w.stride <= _MAX_STRIDE for w in windows)
    if not (fitting and is_usual):
        return [Depthwise2dConfig(1, 0)]
    return sorted(fitting, key=lambda each: _cost(problem, each))[:6]


def _lanes(problem: Depthwise2dProblem, vector: int) -> int:
    """As many as leave the fewest threads idle, if that is at least a warp's worth."""
    vectors = problem.channels // vector if problem.channels_last else 1

    def busy(lanes: int) -> float:
        return vectors / round_up(vectors, lanes) * (_THREADS // lanes * lanes)

    return max(range(min(vectors, 16), min(vectors, 64) + 1), key=busy)


def _walk(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Step:
    lanes, resident = _lanes(problem, config.vector), _resident(problem, config)
    sets, seats = divide_up(problem.channels // config.vector, lanes), _THREADS // lanes
    (height, columns), wave = _extent(problem), max(device.multiprocessors * resident // sets, 1)
    strips = divide_up(columns, config.strip)
    # A few turns for each thread even out the last.
    wanted = divide_up(4 * wave * seats, problem.batch * strips)
    shortest = _MIN_WINDOWS_IN_A_BAND * (problem.down.reach // problem.down.stride + 1)
    steps = divide_up(height, min(wanted, max(height // shortest, 1)))
    bands = divide_up(height, steps)
    turns = divide_up(problem.batch * bands * strips, seats)
    team = divide_up(turns, divide_up(turns, wave))
    own = constants(problem) | config._asdict() | {"lanes": lanes}
    sizes = arguments(problem) | {"strips": strips, "bands": bands, "steps": steps, "team": team}
    name = f"depthwise2d_{problem.direction}"
    return Step("depthwise2d", name, sets * team, _THREADS, own, sizes, resident)


def _any_window(problem: Depthwise2dProblem, device: Device) -> Step:
    turns = divide_up(problem.batch * problem.height * problem.width, _THREADS)
    team = min(turns, divide_up(device.multiprocessors * _MAX_RESIDENT, problem.channels))
    launch = f"depthwise2d_any_{problem.direction}", problem.channels * team, _THREADS
    sizes = arguments(problem) | {"team": team}
    return Step("depthwise2d", *launch, constants(problem) | {"vector": 1}, sizes)


def plan(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Plan:
    steps = [_walk(problem, config, device) if config.strip else _any_window(problem, device)]
    team, workspaces = int(steps[0].arguments["team"]), {}
    if problem.direction == "backward":
        steps.append(finish_step(problem.flat, team))
        workspaces["partials"] = partials(problem.flat, team)
    types = {"Element": problem.dtype, "Weight": problem.weight}
    types |= {
        "Bias": problem.bias or problem.dtype,
        "InputBias": problem.input_bias or problem.dtype,
    }
    typed = (each._replace(constants=types | each.constants) for each in steps)
    return assemble("cuda", problem, typed, workspaces)
