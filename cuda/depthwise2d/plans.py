"""The CUDA backend's configurations and plans for the 2-D depthwise convolution.

Registers hold a thread's weights and sums, and so decide how wide its vector and its strip can be.
"""

import itertools
import math
from collections.abc import Iterator

from hybridops._base.plan import Device, Plan, assemble, round_up
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops._ops.depthwise2d import schedule
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.depthwise2d.schedule import Depthwise2dConfig

_REGISTERS, _MAX_THREAD_REGISTERS, _SPARE_REGISTERS = 65536, 248, 28
# With one channel, the compiler can squeeze so many into a thread, but their banks then conflict.
_SQUEEZED_REGISTERS = 264
_MAX_RESIDENT_THREADS, _MAX_SHARED_WEIGHTS, _MAX_SPAN = 1024, 8192, 31
_AHEAD = 2
_ANY_WINDOW = Depthwise2dConfig(1, 1, 128, 0, 128, 8)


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


def _filled(problem: Depthwise2dProblem, config: Depthwise2dConfig) -> float:
    """The share of a block's work that lies inside the tensor."""
    channels, columns = problem.channels, schedule.extent(problem)[1]
    inside = channels * columns * config.lanes * config.seats / config.threads
    return (
        inside / round_up(channels, config.lanes * config.vector) / round_up(columns, config.strip)
    )


def _tiles(problem: Depthwise2dProblem) -> Iterator[Depthwise2dConfig]:
    widest = 16 // problem.dtype.itemsize if problem.channels_last else 1
    vectors = [n for n in (1, 2, 4, 8) if n <= widest and problem.channels % n == 0]
    multiple = problem.across.stride if problem.direction == "backward" else 1
    strips = dict.fromkeys(round_up(each, multiple) for each in (1, 2, 4, 5, 7, 8, 14))
    for vector, strip, threads in itertools.product(vectors, strips, (128, 256)):
        registers = _registers(problem, vector, strip)
        may_squeeze = vector == 1 and problem.channels_last
        fits = registers <= (_SQUEEZED_REGISTERS if may_squeeze else _MAX_THREAD_REGISTERS)
        if not fits or schedule.columns_read(problem, strip)[1] > _MAX_SPAN:
            continue
        # Forward makes do with fewer, if that lets in another block.
        registers = min(registers, _MAX_THREAD_REGISTERS) - 16 * (problem.direction == "forward")
        resident = min(_REGISTERS // registers, _MAX_RESIDENT_THREADS) // threads
        every = problem.channels // vector if problem.channels_last else 1
        most = min(threads, _MAX_SHARED_WEIGHTS // (vector * problem.flat.width))
        for lanes in dict.fromkeys(n for n in (every, 32, 16) if n <= min(every, most)):
            tile = lanes, vector, threads // lanes, strip
            yield Depthwise2dConfig(*tile, threads, resident, ahead=_AHEAD)


def _cost(problem: Depthwise2dProblem, config: Depthwise2dConfig) -> tuple[float, ...]:
    """A guess of the time for each element. Its numbers are fitted to usual models' layers."""
    is_backward, run = problem.direction == "backward", min(_runs(problem, config.strip))
    strides = problem.down.stride * problem.across.stride
    products = problem.flat.width * (1 + is_backward) / strides
    accesses = 2 + problem.across.reach / config.strip + is_backward
    elements = config.vector * config.strip
    instructions = products + accesses * (2 + 3 / (config.vector * run)) + 40 / elements
    block = config.lanes * config.vector
    is_short = block < problem.channels and block * problem.dtype.itemsize < 128
    # Short runs of channels slow down what memory bounds, and few warps hide few waits.
    losses = 3.4 * is_short / products + 128 / (config.resident * config.threads)
    losses += 0.12 * (_registers(problem, config.vector, config.strip) > _MAX_THREAD_REGISTERS)
    time = instructions * (1 + losses + 0.04 * (config.threads > 128)) / _filled(problem, config)
    # The threads of a planar warp should read neighbouring runs.
    return 0 if problem.channels_last else config.strip / run, time


def _ranked(problem: Depthwise2dProblem) -> list[Depthwise2dConfig]:
    tiles = _tiles(problem) if schedule.can_walk(problem) else ()
    return sorted(tiles, key=lambda each: _cost(problem, each))


def _grids(problem: Depthwise2dProblem, tile: Depthwise2dConfig) -> list[Depthwise2dConfig]:
    """The seats of a planar warp need bands that end together. Short ones suit a short window."""
    is_forward, tall = problem.direction == "forward", schedule.in_bands(problem, tile, 56)
    if problem.channels_last:
        return [tile, tall if is_forward else tall._replace(waves=1)]
    if problem.down.taps > 3:
        return [tall, tall._replace(waves=1), schedule.in_bands(problem, tile, 14)]
    return [
        schedule.in_bands(problem, tile, each) for each in ((4, 7, 14), (7, 14, 28))[not is_forward]
    ]


def configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    """The best few ways to hold a window."""
    ranked = _ranked(problem)
    ways = {(each.vector, each.strip): each for each in reversed(ranked)}.values()
    best = sorted(ways, key=ranked.index)[: 4 if problem.channels_last else 2]
    return list(dict.fromkeys(e for tile in best for e in _grids(problem, tile))) or [_ANY_WINDOW]


def extra_configs(problem: Depthwise2dProblem, device: Device) -> list[Depthwise2dConfig]:
    tiles = [tile._replace(ahead=n) for tile in _ranked(problem)[:12] for n in (_AHEAD, 2 * _AHEAD)]
    return [each for tile in tiles for each in _grids(problem, tile)]


def plan(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Plan:
    first, workspaces = schedule.step(problem, config, device), {}
    runs = dict(zip(("input_run", "output_run"), _runs(problem, config.strip), strict=True))
    own = runs | {"admits_late": True} if config.strip else {}
    if first.arguments.get("strips") == 1:
        # The only strip need not multiply the zeros beside the image.
        width = problem.width if problem.direction == "forward" else problem.plane[1]
        end = sum(schedule.columns_read(problem, config.strip))
        own |= {"first": 0, "span": min(width, end)}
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
