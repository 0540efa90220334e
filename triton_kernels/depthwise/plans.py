"""The Triton backend's configurations and plans for the depthwise convolution."""

from typing import NamedTuple

import torch

from hybridops._base.plan import (
    Device,
    Plan,
    Step,
    Workspace,
    assemble,
    by_name,
    distinct,
    divide_up,
    power_of_two_above,
    round_up,
)
from hybridops._ops.depthwise.problem import DepthwiseProblem, finish_step, partials
from hybridops.triton_kernels.host import compiler

# The taps that one turn of a loop unrolls.
_ROUND = 8
_THREADS = 128
# Backward holds a register for each.
_MAX_HELD_TAPS = 64


class DepthwiseConfig(NamedTuple):
    """A thread has one strip of one channel. Backward's programs fill the GPU in `waves`."""

    columns: int
    strip: int
    waves: int = 1

    def __str__(self) -> str:
        return f"strips of {self.strip}, {self.columns} channels a program"


def _vector(problem: DepthwiseProblem, strip: int) -> int:
    """How many positions a thread reads at once."""
    size = 16 // problem.dtype.itemsize
    has_runs = not problem.channels_last and problem.dilation == 1 and strip >= 4
    is_even = has_runs and problem.length % size == problem.output_length % size == 0
    return min(size, strip) if is_even else 1


def configs(problem: DepthwiseProblem, device: Device) -> list[DepthwiseConfig]:
    found = []
    for longest in (16, 8) if problem.width > _ROUND + 1 and _vector(problem, 8) > 1 else (8, 4):
        strip = min(longest, power_of_two_above(divide_up(problem.length, problem.dilation)))
        lanes = min(max(power_of_two_above(divide_up(problem.output_length, strip)), 4), _THREADS)
        across = min(power_of_two_above(problem.channels), 32)
        columns = across if problem.channels_last else _THREADS // lanes
        waves = (1,) if problem.direction == "forward" else (2, 8)
        found += [DepthwiseConfig(columns, strip, each) for each in waves]
    return distinct(found)


def plan(problem: DepthwiseProblem, config: DepthwiseConfig, device: Device) -> Plan:
    lanes, slabs = _THREADS // config.columns, divide_up(problem.channels, config.columns)
    # The rest is never empty, and takes in a ninth tap.
    rounds = max(problem.width - 2, 0) // _ROUND
    rest = problem.width - rounds * _ROUND
    # As many strips as the dilation interleave, and make one braid of positions.
    braid = config.strip * problem.dilation
    vector = _vector(problem, config.strip)
    constants = {
        "vector": vector,
        "skew": -problem.left % vector,
        "skew_back": (problem.left - problem.reach) % vector,
        "planar": not problem.channels_last,
        "taps": problem.width,
        "dilation": problem.dilation,
        "round": _ROUND,
        "rounds": rounds,
        "rest": rest,
        "held": problem.width if problem.width <= _MAX_HELD_TAPS else rest,
        "columns": config.columns,
        "lanes": lanes,
        "strip": config.strip,
        "tile": lanes * config.strip,
        "activation": problem.activation or "none",
    }
    names = "batch", "channels", "length", "output_length", "left"
    arguments = by_name(*problem.operands()) | {name: getattr(problem, name) for name in names}

    def launch(programs: int) -> Step:
        name = f"depthwise_{problem.direction}"
        return compiler.in_order(Step("depthwise", name, programs, _THREADS, constants, arguments))

    if problem.direction == "forward":
        braids, rest = divmod(problem.output_length, braid)
        tiles = divide_up(braids * problem.dilation + min(rest, problem.dilation), lanes)
        arguments["tiles"] = tiles
        return assemble("triton", problem, [launch(problem.batch * slabs * tiles)], {})

    # A stretch is long beside the taps' reach, but short enough for the caches to hold.
    extent = max(problem.length, problem.output_length)
    stretch = round_up(min(extent, max(4096 // config.columns, 4 * problem.reach)), braid)
    stretches = divide_up(extent, stretch)
    wanted = divide_up(config.waves * 8 * device.multiprocessors, slabs)
    part = divide_up(problem.batch * stretches, wanted)
    team = divide_up(problem.batch * stretches, part)
    workspaces = {"partials": partials(problem, team)}
    before, room = 0, min(stretch, extent)
    if problem.activation:
        before = round_up(max(problem.reach - problem.left, 0), braid) if stretches > 1 else 0
        room = round_up(before + min(stretch + problem.left, extent), vector)
        workspaces["gated"] = Workspace(torch.float32, team * slabs * config.columns * room)
    arguments |= by_name(*workspaces) | {"stretch": stretch, "stretches": stretches, "part": part}
    arguments |= {"before": before, "room": room}
    steps = launch(team * slabs), compiler.as_merge(finish_step(problem, team))
    return assemble("triton", problem, steps, workspaces)
