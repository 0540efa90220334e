"""How both backends cut a LayerNorm into launches. cuda/layer_norm/share.cuh defines the words."""

from typing import Any, NamedTuple

import torch

from hybridops._base.plan import Device, Step, Workspace, by_name, divide_up, power_of_two_above
from hybridops._ops.layer_norm.problem import LayerNormProblem

# Of the launch that adds up the sums: a block, and those of its threads that share a column.
_THREADS, _MAX_HELPERS = 256, 32


class LayerNormConfig(NamedTuple):
    """A block takes so many `turns`; with 0, one wave of `resident` blocks on each multiprocessor
    takes them all. One that `prefetches` has L2 fetch its next turn meanwhile.
    """

    lanes: int
    held: int
    seats: int
    unroll: int
    threads: int
    resident: int
    turns: int
    prefetches: bool = False

    def __str__(self) -> str:
        turns = f"{self.turns} turns" if self.turns else f"a wave of {self.resident}"
        tile = f"{self.lanes}x{self.held} by {self.seats}x{self.unroll}"
        return f"{tile}, {turns}" + ", prefetching" * self.prefetches


def resized(problem: LayerNormProblem, config: LayerNormConfig, device: Device) -> LayerNormConfig:
    """A tile suits any number of rows."""
    return config


def in_vectors(problem: LayerNormProblem) -> dict[str, int]:
    """Its sizes. Either the rows or the length is counted in vectors."""
    depth = problem.vector if problem.strided else 1
    length = problem.length * depth // problem.vector
    return {"rows": problem.rows // depth, "length": length, "inner": problem.inner // depth}


def _grid(problem: LayerNormProblem, config: LayerNormConfig, device: Device) -> tuple[int, int]:
    """The parts of a sample, and the chunks of a row."""
    sizes = in_vectors(problem)
    chunks = divide_up(sizes["length"], config.lanes * config.held)
    turns = divide_up(sizes["rows"], config.seats * config.unroll)
    wave = max(device.multiprocessors * config.resident // (problem.samples * chunks), 1)
    each = min(config.turns, max(turns // wave, 1)) if config.turns else divide_up(turns, wave)
    return divide_up(turns, each), chunks


def steps(problem: LayerNormProblem, config: LayerNormConfig, device: Device) -> list[Step]:
    parts, chunks = _grid(problem, config, device)
    arguments = by_name(*problem.operands(), *problem.scalars, *problem.sums, "partials")
    arguments |= {"samples": problem.samples, "parts": parts, "values": problem.length}
    constants: dict[str, Any] = {
        "kind": problem.kind,
        "strided": problem.strided,
        "crossed": problem.crossed,
        "vector": problem.vector,
        "activation": problem.activation or "none",
    }
    constants |= {n: getattr(config, n) for n in ("lanes", "held", "seats", "unroll", "prefetches")}
    launch = f"layer_norm_{problem.direction}", problem.samples * parts * chunks, config.threads
    sizes = in_vectors(problem) | {"chunks": chunks}
    found = [
        Step(
            "layer_norm", *launch, constants | {"stage": stage}, arguments | sizes, config.resident
        )
        for stage in (["whole"] if chunks == 1 else ["measure", "apply"])
    ]
    if problem.sums:
        helpers = min(power_of_two_above(divide_up(parts, 4)), _MAX_HELPERS)
        samplers = min(power_of_two_above(problem.samples), _MAX_HELPERS // helpers)
        columns = _THREADS // (helpers * samplers)
        constants = {"columns": columns, "helpers": helpers, "samplers": samplers}
        launch = "layer_norm_gradients", divide_up(problem.length, columns), _THREADS
        found.append(Step("layer_norm", *launch, constants, arguments))
    return found


def workspaces(
    problem: LayerNormProblem, config: LayerNormConfig, device: Device
) -> dict[str, Workspace]:
    parts, chunks = _grid(problem, config, device)
    lengths = dict.fromkeys(problem.sums, parts * problem.length)
    lengths |= {"partials": 2 * problem.rows * chunks} if chunks > 1 else {}
    return {name: Workspace(torch.float32, problem.samples * n) for name, n in lengths.items()}
