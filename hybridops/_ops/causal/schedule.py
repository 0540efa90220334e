"""How both backends cut a causal convolution. cuda/causal/walk.cuh defines the words."""

from typing import NamedTuple

from hybridops._base.plan import Device, Step, by_name, divide_up, round_up
from hybridops._ops.causal.problem import CausalProblem

_MAX_WAVES = 16


class CausalConfig(NamedTuple):
    """A multiprocessor holds `resident` blocks.

    A band has `depth` positions; with 0, each seat of the resident blocks has an equal share.
    """

    lanes: int
    vector: int
    seats: int
    strip: int
    resident: int
    depth: int

    def __str__(self) -> str:
        bands = f"{self.depth} deep" if self.depth else "equal shares"
        tile = f"{self.lanes}x{self.vector} channels by {self.seats}x{self.strip}"
        return f"{tile}, {bands}, {self.resident} resident"


def step(problem: CausalProblem, config: CausalConfig, device: Device, threads: int) -> Step:
    """Its argument `team` is the number of members that leave sums in backward."""
    sets = divide_up(problem.channels, config.lanes * config.vector)
    most = max(device.multiprocessors * config.resident // sets, 1)
    shares = max(most * config.seats // problem.batch, 1)
    depth = min(config.depth or divide_up(problem.length, shares), problem.length)
    depth = round_up(depth, config.strip)
    bands = divide_up(problem.length, depth)
    team = turns = divide_up(problem.batch * bands, config.seats)
    if problem.direction == "backward":
        team = divide_up(turns, divide_up(turns, most * _MAX_WAVES))

    fixed = "channels", "channels_last", "unit", "width", "packed", "continued"
    constants = {name: getattr(problem, name) for name in fixed}
    constants |= {name: getattr(config, name) for name in ("lanes", "vector", "seats", "strip")}
    constants["activation"] = problem.activation or "none"
    summed = "grad_weight", "grad_bias"
    arguments = by_name(*(name for name in problem.operands() if name not in summed), "partials")
    arguments |= {
        "batch": problem.batch,
        "length": problem.length,
        # In units, which tells a compiler how far addresses are aligned.
        "batch_units": problem.batch_stride // problem.unit,
        "row_units": problem.row_stride // problem.unit,
        "bands": bands,
        "depth": depth,
        "team": team,
    }
    name = f"causal_{problem.direction}"
    return Step("causal", name, sets * team, threads, constants, arguments, config.resident)
