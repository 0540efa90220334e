"""The CUDA backend's configurations and plans for the 2-D depthwise convolution.

Registers hold a thread's weights and sums, and so decide how wide its vector and its strip can be.
"""

import itertools
import math
from collections.abc import Iterator

from hybridops._base.plan import Device, Plan, assemble, divide_up, round_up
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops._ops.depthwise2d import schedule
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.depthwise2d.schedule import Depthwise2dConfig

_THREADS, _REGISTERS, _MAX_THREAD_REGISTERS, _SPARE_REGISTERS = 128, 65536, 248, 28
_MAX_RESIDENT, _MAX_SHARED_WEIGHTS, _MAX_SPAN = 8, 8192, 31
# A band's first steps only fill its window, so it should have several times as many.
_MIN_WINDOWS_IN_A_BAND = 4
_ANY_WINDOW = Depthwise2dConfig(1, 1, _THREADS, 0, _THREADS, _MAX_RESIDENT)


def _runs(problem: Depthwise2dProblem, strip: int) -> tuple[int, int]:
    """The columns of x, and of y, that one access moves."""
    stride, widest = (
        problem.across.stride,
        1 if problem.channels_last else 16 // problem.dtype.itemsize,
    )
    of_x, of_y = (
        (strip * stride, strip) if problem.direction == "forward" else (strip, strip // stride)
    )
    return math.gcd(widest, of_x, problem.width), math.gcd(widest, of_y, problem.plane[1])


def _registers(problem: Depthwise2dProblem, vector: int, strip: int) -> int:
    down, span = problem.down, schedule.columns_read(problem, strip)[1]
    if problem.direction == "forward":
        loaded = min(down.stride, down.reach + 1) * span
        floats = problem.flat.width + (down.reach // down.stride + 1) * strip + loaded
    else:
        loaded = span + down.stride * strip
        floats = 2 * (problem.flat.width + max(down.stride, down.reach + 1) * strip) + span
    words = loaded * max(vector * min(_runs(problem, strip)) * problem.dtype.itemsize // 4, 1)
    return round_up(_SPARE_REGISTERS + floats * vector + words // min(_runs(problem, strip)), 8)


def _lanes(problem: Depthwise2dProblem, vector: int) -> int:
    """As many as leave the fewest threads idle, if that is at least half a warp."""
    vectors = problem.channels // vector if problem.channels_last else 1
    most = min(vectors, 64, _MAX_SHARED_WEIGHTS // (vector * problem.flat.width))

    def busy(lanes: int) -> tuple[float, int]:
        return vectors / round_up(vectors, lanes) * (_THREADS // lanes * lanes), lanes

    return max(range(min(most, 16), most + 1), key=busy)


def _tile(
    problem: Depthwise2dProblem, vector: int, strip: int, device: Device
) -> Depthwise2dConfig:
    resident = min(_REGISTERS // (_registers(problem, vector, strip) * _THREADS), _MAX_RESIDENT)
    lanes, (height, width) = _lanes(problem, vector), schedule.extent(problem)
    # A few turns for each thread even out the last.
    walks = problem.batch * divide_up(width, strip) * problem.channels // vector
    bands = divide_up(4 * device.multiprocessors * resident * _THREADS, walks)
    shortest = _MIN_WINDOWS_IN_A_BAND * (problem.down.reach // problem.down.stride + 1)
    depth = divide_up(height, min(bands, max(height // shortest, 1)))
    return Depthwise2dConfig(lanes, vector, _THREADS // lanes, strip, _THREADS, resident, depth)


def _tiles(problem: Depthwise2dProblem, device: Device) -> Iterator[Depthwise2dConfig]:
    widest = 16 // problem.dtype.itemsize if problem.channels_last else 1
    vectors = [n for n in (1, 2, 4, 8) if n <= widest and problem.channels % n == 0]
    multiple = problem.across.stride if problem.direction == "backward" else 1
    strips = dict.fromkeys(round_up(each, multiple) for each in (1, 2, 4, 5, 7, 8, 14))
    for vector, strip in itertools.product(vectors, strips):
        is_narrow = schedule.columns_read(problem, strip)[1] <= _MAX_SPAN
        if is_narrow and _registers(problem, vector, strip) <= _MAX_THREAD_REGISTERS:
            yield _tile(problem, vector, strip, device)


def _cost(problem: Depthwise2dProblem, config: Depthwise2dConfig) -> float:
    """A guess of the instructions for each element, and more where few warps hide their waits."""
    across, columns = problem.across, schedule.extent(problem)[1]
    accesses = 2 + across.reach / config.strip + (problem.direction == "backward")
    run = min(_runs(problem, config.strip))
    # The threads of a planar warp lie a strip apart.
    each = 6 / config.vector if problem.channels_last else (6 + config.strip / run) / run
    products = problem.flat.width * (1 + (problem.direction == "backward"))
    waste = round_up(columns, config.strip) / columns
    return (products + accesses * (1 + each)) * waste * (1 + 1 / config.resident)


def configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    tiles = _tiles(problem, device) if schedule.can_walk(problem) else ()
    return sorted(tiles, key=lambda each: _cost(problem, each))[:6] or [_ANY_WINDOW]


def plan(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Plan:
    first, workspaces = schedule.step(problem, config, device), {}
    runs = dict(zip(("input_run", "output_run"), _runs(problem, config.strip), strict=True))
    own = runs | {"admits_late": True} if config.strip else {}
    steps = [first._replace(constants=first.constants | own)]
    if problem.direction == "backward":
        team = int(first.arguments["team"])
        steps.append(finish_step(problem.flat, team))
        workspaces["partials"] = partials(problem.flat, team)
    types = {"Element": problem.dtype, "Weight": problem.weight}
    optional = {"Bias": problem.bias, "InputBias": problem.input_bias, "Norm": problem.norm}
    types |= {name: dtype or problem.dtype for name, dtype in optional.items()}
    typed = (each._replace(constants=types | each.constants) for each in steps)
    return assemble("cuda", problem, typed, workspaces)
