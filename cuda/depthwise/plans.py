"""The CUDA backend's configurations and plans for the depthwise convolution.

cuda/depthwise/depthwise.cu defines the words.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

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
    power_of_two_below,
)
from hybridops._ops.depthwise.problem import DepthwiseProblem, finish_step, partials

# Weights and windows are unrolled into registers.
_MAX_TAPS = 64
_MAX_REACH = 256
# A window's far end must not wrap round in 32 bits.
_MAX_STEP = 2**20
_THREADS = 128


class DepthwiseConfig(NamedTuple):
    """A `strip` of 0 stands for the kernels that take any width. A `part` counts turns."""

    strip: int = 0
    vector: int = 1
    part: int = 1
    blocks_per_multiprocessor: int = 1

    def __str__(self) -> str:
        if not self.strip:
            return "tap by tap"
        return f"strips of {self.strip} by {self.vector}, {self.part} a thread"


class _Frame(NamedTuple):
    """The convolution as a strip sees it: taps lie `spacing` apart, and start `lead` before it."""

    spacing: int
    lead: int
    step: int
    skew: int


def _frame(problem: DepthwiseProblem) -> _Frame:
    if problem.channels_last:
        lead, skew = divmod(problem.left, problem.dilation)
        return _Frame(1, lead, problem.dilation, skew)
    return _Frame(problem.dilation, problem.left, 1, 0)


def _strips(problem: DepthwiseProblem, config: DepthwiseConfig) -> tuple[int, int]:
    """The sequences of a sample, and the strips of a sequence."""
    frame, extent = _frame(problem), problem.output_length
    if problem.direction == "backward":
        extent = max(extent, problem.length + frame.skew)
    if _is_ragged(problem, config):
        extent += config.vector - 1
    return min(frame.step, extent), divide_up(extent, config.strip * frame.step)


def _is_ragged(problem: DepthwiseProblem, config: DepthwiseConfig) -> bool:
    """Whether a row may start or end inside a vector."""
    return not problem.channels_last and problem.length % config.vector > 0


def _owned(problem: DepthwiseProblem, config: DepthwiseConfig) -> int:
    return config.vector if problem.channels_last else 1


def _columns(problem: DepthwiseProblem, config: DepthwiseConfig) -> int:
    """Of a backward block: rows of 128 bytes, but no more than a warp's."""
    if not problem.channels_last:
        return 1
    wanted = min(128 // (config.vector * problem.dtype.itemsize), 32)
    return min(wanted, power_of_two_above(problem.channels // config.vector))


def _resident(problem: DepthwiseProblem, strip: int, vector: int) -> int:
    """As many blocks on a multiprocessor as a generous count of their registers allows."""
    held = problem.width + 2 * strip + min(problem.width, 8)
    if problem.direction == "backward":
        held += problem.width + strip
    registers = 24 + held * (vector if problem.channels_last else 1)
    return min(max(512 // registers, 2), 8)


def _shapes(problem: DepthwiseProblem) -> list[tuple[int, int]]:
    """Strips and vectors, best guess first."""
    widest, forward = 16 // problem.dtype.itemsize, problem.direction == "forward"
    if problem.channels_last:
        most = math.gcd(problem.channels, widest, power_of_two_below(36 // problem.width))
        vectors = sorted({max(most // 2, 1), min(most, 4)})
        sizes = range(8, 33 if forward else 17)
        return [(s, v) for v in vectors for s in (16, 8, 4) if s * v in sizes][:3]
    strips = (16, 8) if problem.width > 16 else (widest, 2 * widest)[:: 1 if forward else -1]
    return [(strip, widest) for strip in strips]


def _configs(
    problem: DepthwiseProblem, device: Device, parts: tuple[int, ...]
) -> list[DepthwiseConfig]:
    frame = _frame(problem)
    reach = frame.spacing * (problem.width - 1)
    if problem.width > _MAX_TAPS or max(reach, frame.lead) > _MAX_REACH or frame.step > _MAX_STEP:
        return [DepthwiseConfig()]
    blocks = [(*shape, _resident(problem, *shape)) for shape in _shapes(problem)]
    # Where arithmetic sets the pace, a few more blocks are worth their spills.
    strip, vector, resident = blocks[0]
    blocks.append((strip, vector, resident + 1 + resident // 4))

    found = []
    for strip, vector, resident in blocks:
        config = DepthwiseConfig(strip, vector, 1, resident)
        threads = problem.batch * math.prod(_strips(problem, config)) * problem.channels
        # Longer parts pay for loading the weights, as long as they leave enough threads.
        longest = max(threads // (_owned(problem, config) * 512 * device.multiprocessors), 1)
        found += [config._replace(part=min(part, longest)) for part in parts]
    return distinct(found)


def configs(problem: DepthwiseProblem, device: Device) -> list[DepthwiseConfig]:
    return _configs(problem, device, (4, 2, 8) if problem.direction == "forward" else (16, 4, 64))


def extra_configs(problem: DepthwiseProblem, device: Device) -> list[DepthwiseConfig]:
    return _configs(problem, device, (1, 3, 16) if problem.direction == "forward" else (2, 8, 32))


def _sizes(problem: DepthwiseProblem) -> dict[str, str | int]:
    names = "batch", "channels", "length", "output_length"
    return by_name(*problem.operands()) | {name: getattr(problem, name) for name in names}


def _wide_plan(problem: DepthwiseProblem) -> tuple[list[Step], dict[str, Workspace]]:
    rows = problem.batch * problem.channels
    inputs, outputs = rows * problem.length, rows * problem.output_length
    arguments = _sizes(problem) | by_name("gated", "partials") | {"part": outputs}
    arguments |= {"width": problem.width, "dilation": problem.dilation, "left": problem.left}
    constants = {"planar": not problem.channels_last, "activation": problem.activation or "none"}

    def step(job: str, threads: int) -> Step:
        shape = divide_up(threads, 256), 256
        return Step("depthwise", "depthwise_wide", *shape, constants | {"job": job}, arguments)

    if problem.direction == "forward":
        return [step("output", outputs)], {}
    sums = step("sums", 256 * problem.channels * (problem.width + 2))
    steps = [step("gated", outputs), step("input_gradient", inputs), sums, finish_step(problem, 1)]
    gated = Workspace(torch.float32, outputs + (inputs if problem.input_bias else 0))
    return steps, {"gated": gated, "partials": partials(problem, 1)}


def _strip_plan(
    problem: DepthwiseProblem, config: DepthwiseConfig
) -> tuple[list[Step], dict[str, Workspace]]:
    frame, owned = _frame(problem), _owned(problem, config)
    residues, strips = _strips(problem, config)
    growth = 0 if problem.channels_last else problem.output_length - problem.length
    constants: dict[str, Any] = {
        "planar": not problem.channels_last,
        "taps": problem.width,
        "spacing": frame.spacing,
        "lead": frame.lead,
        "dilated": frame.step > 1,
        "strip": config.strip,
        "vector": config.vector,
        "output_vector": math.gcd(config.vector, growth),
        "ragged": _is_ragged(problem, config),
        "shifts": problem.input_bias is not None,
        "activation": problem.activation or "none",
    }
    arguments = _sizes(problem) | {"step": frame.step, "skew": frame.skew}
    arguments |= {"residues": residues, "strips": strips}

    def launch(blocks: int, shared_bytes: int = 0) -> Step:
        name, resident = f"depthwise_{problem.direction}", config.blocks_per_multiprocessor
        shape = blocks, _THREADS
        return Step("depthwise", name, *shape, constants, arguments, resident, shared_bytes)

    if problem.direction == "forward":
        arguments["part"] = config.part
        parts = divide_up(problem.batch * residues, config.part)
        return [launch(divide_up(parts * strips * problem.channels // owned, _THREADS))], {}

    columns = _columns(problem, config)
    lanes, reach = _THREADS // columns, frame.spacing * (problem.width - 1)
    behind, ahead = (divide_up(max(n, 0), config.strip) for n in (reach - frame.lead, frame.lead))
    constants |= {"columns": columns, "lanes": lanes, "behind": behind, "ahead": ahead}
    # A part and the strips on either side of it should just fill their turns.
    turns = max(config.part, divide_up(4 * (behind + ahead), lanes))
    in_all = problem.batch * residues * strips
    team = divide_up(in_all, turns * lanes - behind - ahead)
    arguments |= by_name("partials") | {"part": divide_up(in_all, team)}
    ring_bytes = (2 * lanes + behind + ahead) * columns * config.strip * owned * 4
    walk = launch(team * divide_up(problem.channels, columns * owned), ring_bytes)
    return [walk, finish_step(problem, team)], {"partials": partials(problem, team)}


def _typed(problem: DepthwiseProblem, steps: list[Step]) -> Iterator[Step]:
    types = {
        "Element": problem.dtype,
        "Weight": problem.weight,
        "Bias": problem.bias or torch.float32,
        "InputBias": problem.input_bias or torch.float32,
    }
    return (step._replace(constants=types | step.constants) for step in steps)


def plan(problem: DepthwiseProblem, config: DepthwiseConfig, device: Device) -> Plan:
    steps, workspaces = _strip_plan(problem, config) if config.strip else _wide_plan(problem)
    return assemble("cuda", problem, _typed(problem, steps), workspaces)
