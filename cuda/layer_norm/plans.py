"""The CUDA backend's configurations and plans for LayerNorm and RMSNorm.

Registers hold the rows, and so decide how much memory is on its way at once. Tiles are ranked by
an estimate of that.
"""

import itertools
import math
from collections.abc import Iterator

import torch

from hybridops._base.plan import Device, Plan, assemble, divide_up, power_of_two_above, round_up
from hybridops._ops.layer_norm import schedule
from hybridops._ops.layer_norm.problem import SMALL, LayerNormProblem
from hybridops._ops.layer_norm.schedule import LayerNormConfig
from hybridops._ops.layer_norm.schedule import resized as resized

_REGISTERS, _MAX_THREAD_REGISTERS = 65536, 168
_MIN_THREADS, _MAX_THREADS, _MAX_RESIDENT_THREADS = 128, 512, 1536
_MAX_HELD, _MAX_UNROLL, _TURNS = 8, 4, 2
# For each multiprocessor. With as much again being prefetched, more gains nothing.
_ENOUGH_BYTES = {"forward": 32 << 10, "backward": 48 << 10}


def _bytes_read(problem: LayerNormProblem) -> int:
    """For each element."""
    if problem.direction == "forward":
        return problem.dtype.itemsize + (problem.residual.itemsize if problem.residual else 0)
    return problem.result.itemsize + problem.total.itemsize * (1 + problem.flows)


def _gated(problem: LayerNormProblem) -> torch.dtype:
    """The dtype in which backward holds the gradient, once that has passed the activation."""
    widens = problem.activation and problem.total.itemsize > problem.result.itemsize
    return problem.total if widens else problem.result


def _registers(problem: LayerNormProblem, held: int, unroll: int) -> int:
    depth = problem.vector if problem.strided else 1
    columns, elements = held * problem.vector // depth, held * unroll * problem.vector
    forward, shifts = problem.direction == "forward", problem.bias or problem.shift
    kept = problem.weight or problem.scale, shifts and (forward or problem.activation)
    per_column = sum(map(bool, (*kept, problem.input_bias))) + len(problem.sums)
    per_row = (2 if forward else 3) + (problem.kind == "layer")
    held_bytes = _bytes_read(problem) + _gated(problem).itemsize - problem.result.itemsize
    data = elements if forward else divide_up(elements * held_bytes, 4)
    spare = 24 if forward or problem.strided else 24 + elements // 2
    return round_up(spare + columns * per_column + unroll * depth * per_row + data, 8)


def _tile(
    problem: LayerNormProblem, lanes: int, held: int, unroll: int, run_bytes: int
) -> LayerNormConfig | None:
    """Strided rows are read in runs of so many bytes."""
    wanted = min(run_bytes // (problem.vector * problem.dtype.itemsize), 32)
    seats = max(wanted if problem.strided else 1, _MIN_THREADS // lanes)
    threads, registers = lanes * seats, _registers(problem, held, unroll)
    resident = min(_REGISTERS // registers, _MAX_RESIDENT_THREADS) // threads
    if threads > _MAX_THREADS or registers > _MAX_THREAD_REGISTERS or not resident:
        return None
    # A block that sums leaves its sums at its end, and any other reads its weights at its start.
    turns = 0 if problem.sums or problem.strided else _TURNS
    return LayerNormConfig(lanes, held, seats, unroll, threads, resident, turns, prefetches=True)


def _tiles(problem: LayerNormProblem) -> Iterator[LayerNormConfig]:
    """Those that take whole rows; or if there is none, those that take long chunks."""
    length = schedule.in_vectors(problem)["length"]
    every_lanes = [1 << i for i in range(_MAX_THREADS.bit_length())]
    whole = [(n, divide_up(length, n)) for n in every_lanes if n <= power_of_two_above(length)]
    if not problem.strided:  # so many warps may leave fewer lanes idle
        fitted = ((round_up(divide_up(length, held), 32), held) for held in (1, 2, 3))
        whole += [each for each in fitted if each[0] > 64]
    if problem.crossed:  # a thread's columns should make wide runs
        whole = [(lanes, power_of_two_above(held)) for lanes, held in whole]
    chunked = [(32, 8), (32, 4), (16, 8)] if problem.strided else [(256, 1), (256, 2), (256, 4)]
    for shapes in ([each for each in whole if each[1] <= _MAX_HELD], chunked):
        options = itertools.product(shapes, range(1, _MAX_UNROLL + 1), (128, 256))
        tiles = [_tile(problem, *shape, unroll, run) for shape, unroll, run in options]
        if any(tiles):
            yield from dict.fromkeys(filter(None, tiles))
            return


def _merit(problem: LayerNormProblem, config: LayerNormConfig) -> tuple[float, ...]:
    length, chunk = schedule.in_vectors(problem)["length"], config.lanes * config.held
    filled = length / round_up(length, chunk)
    vectors = config.resident * config.threads * config.held * config.unroll * filled
    on_its_way = vectors * problem.vector * _bytes_read(problem)
    run = (
        problem.vector
        * problem.dtype.itemsize
        * (config.seats if problem.strided else config.lanes)
    )
    is_narrow = problem.crossed and config.held * problem.result.itemsize < 16
    # Idle lanes, short runs, barriers, and a block with no other beside it all lose time.
    losses = (
        1 - filled,
        2 * is_narrow,
        run < 64,
        2 * (run < 128),
        problem.strided and run < 256,
        config.lanes > 32,
        config.resident < 3,
        config.resident < 2,
    )
    merit = (
        min(on_its_way / _ENOUGH_BYTES[problem.direction], 1) - sum(losses) / 16 - (1 - filled) / 2
    )
    return merit, -config.held * config.unroll, config.resident


def _ranked(problem: LayerNormProblem) -> list[LayerNormConfig]:
    return sorted(_tiles(problem), key=lambda each: _merit(problem, each), reverse=True)


def _otherwise(config: LayerNormConfig) -> LayerNormConfig:
    """The same tile without prefetching, and then in short blocks unless it sums."""
    return config._replace(turns=min(config.turns, 1), prefetches=False)


def configs(problem: LayerNormProblem, device: Device) -> list[LayerNormConfig]:
    """The best few, and the best of each way to share out a row."""
    ranked = _ranked(problem)
    ways = {(each.lanes, each.held): each for each in reversed(ranked)}.values()
    best = [*ranked[:3], *sorted(ways, key=ranked.index)[:4]]
    if problem.strided and not problem.sums:
        best += [each._replace(turns=_TURNS) for each in best]
    return list(dict.fromkeys([*best, *map(_otherwise, ranked[:2])]))


def extra_configs(problem: LayerNormProblem, device: Device) -> list[LayerNormConfig]:
    best = _ranked(problem)[:16]
    return [*best, *map(_otherwise, best)]


def plan(problem: LayerNormProblem, config: LayerNormConfig, device: Device) -> Plan:
    types = {name.title().replace("_", ""): getattr(problem, name) for name in (*SMALL, "residual")}
    types = {name: dtype or problem.dtype for name, dtype in types.items()}
    types |= {"Element": problem.dtype, "Result": problem.result, "Total": problem.total}
    types["Gated"] = _gated(problem)
    types["Input"] = problem.dtype if problem.direction == "forward" else problem.total
    run = math.gcd(config.held, problem.length, 16 // problem.result.itemsize)
    own = types | {"run": run if problem.crossed else 1}
    own |= dict.fromkeys(["is_backward", "admits_late"], problem.direction == "backward")
    steps = schedule.steps(problem, config, device)
    typed = (each._replace(constants=own | each.constants) for each in steps)
    return assemble("cuda", problem, typed, schedule.workspaces(problem, config, device))
