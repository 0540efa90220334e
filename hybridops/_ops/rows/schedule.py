"""How work on rows is cut into blocks and launches. Both backends cut it the same way.

cuda/rows/rows.cuh defines the words.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from hybridops._base.family import family_of
from hybridops._base.plan import (
    Device,
    Problem,
    Step,
    Workspace,
    by_name,
    divide_up,
    power_of_two_above,
    power_of_two_below,
    round_up,
)

# A thread adds its batches up one after the other, and loses a little with each.
_MAX_BATCHES = 32


class RowsProblem(Problem, Protocol):
    """Forward has one output with a value for each row: its `total`."""

    @property
    def direction(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def vector(self) -> int: ...
    @property
    def total(self) -> str: ...


class RowsConfig(NamedTuple):
    """A thread takes at most `batches` times `unroll` vectors; a longer row gets a team."""

    threads: int
    lanes: int
    unroll: int
    batches: int

    def __str__(self) -> str:
        return f"{self.threads // self.lanes}x{self.lanes}x{self.unroll} rows, {self.batches} deep"


def _vectors(problem: RowsProblem) -> int:
    """The most whole vectors that a row has, or 1."""
    return max(problem.length // problem.vector, 1)


def configs(
    problem: RowsProblem, device: Device, shapes: Iterable[tuple[int, int]]
) -> list[RowsConfig]:
    """Shapes are threads and vectors in a batch. Those that leave the GPU idle come last."""
    vectors, found = _vectors(problem), []
    for threads, unroll in shapes:
        # Neighbouring lanes should read whole sectors.
        fewest = min(power_of_two_above(vectors), 8)
        lanes = min(max(power_of_two_above(divide_up(vectors, unroll)), fewest), threads)
        unroll = min(unroll, power_of_two_above(divide_up(vectors, lanes)))
        whole_row = divide_up(vectors, lanes * unroll)
        in_all = whole_row * divide_up(problem.rows, threads // lanes)
        # Forward spares itself a second launch if it can, and backward has none to spare.
        filling = max(power_of_two_below(in_all // (8 * device.multiprocessors)), 2)
        deepest = whole_row if whole_row <= 2 * filling else filling
        batches = min(deepest, _MAX_BATCHES) if problem.direction == "forward" else 1
        found.append(RowsConfig(threads, lanes, unroll, batches))

    def idle(config: RowsConfig) -> int:
        threads = problem.rows * _team(problem, config) * config.lanes
        return config.unroll if threads < 512 * device.multiprocessors else 0

    return sorted(dict.fromkeys(found), key=idle)


def _part(problem: RowsProblem, config: RowsConfig) -> int:
    """About equal, and a whole number of 128-byte lines where there are several."""
    vectors = _vectors(problem)
    team = divide_up(vectors, config.lanes * config.unroll * config.batches)
    return vectors if team == 1 else round_up(divide_up(vectors, team), 8)


def _team(problem: RowsProblem, config: RowsConfig) -> int:
    return divide_up(_vectors(problem), _part(problem, config))


def workspaces(problem: RowsProblem, config: RowsConfig) -> dict[str, Workspace]:
    team = _team(problem, config)
    if team == 1 or problem.direction == "backward":
        return {}
    return {"partials": Workspace(torch.float32, problem.rows * team)}


def steps(
    problem: RowsProblem, config: RowsConfig, constants: dict[str, Any], sizes: dict[str, int]
) -> Iterator[Step]:
    """`constants` and `sizes` are those that the op's own kernel adds."""
    team, backward = _team(problem, config), problem.direction == "backward"
    partial = bool(workspaces(problem, config))
    names = [name for name in problem.operands() if name != problem.total]
    last = by_name(*(name for name in names if partial and name in ("kl", "elbo")))
    arguments = by_name(*(name for name in names if name not in last)) | sizes
    arguments |= {"rows": problem.rows, "length": problem.length, "team": team}
    arguments |= {"part": _part(problem, config), "sums": "partials" if partial else problem.total}
    constants = constants | {
        "lanes": config.lanes,
        "unroll": config.unroll,
        "vector": problem.vector,
        "ragged": problem.length % problem.vector > 0,
        "reversed": backward,
    }
    blocks = team * divide_up(problem.rows, config.threads // config.lanes)
    name = f"{family_of(problem)}_{problem.direction}"
    yield Step(family_of(problem), name, blocks, config.threads, constants, arguments)
    if partial:
        lanes = 4 if team <= 16 else 32 if team <= 128 else 256
        constants = {"lanes": lanes, "unroll": 4, "vector": 1, "ragged": False, "reversed": False}
        arguments = last | {"partials": "partials", "sums": problem.total, "rows": problem.rows}
        arguments |= {"length": team, "team": 1, "part": team}
        blocks = divide_up(problem.rows, 256 // lanes)
        yield Step("rows", "rows_total", blocks, 256, constants, arguments)
