"""How both backends cut a 2-D depthwise convolution, in the words of its walk.cuh."""

import math
from typing import Any, NamedTuple

from hybridops._base.plan import Device, Step, by_name, divide_up, round_up
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem

_MAX_STRIDE, _MAX_STEPS, _MAX_WAVES = 4, 1 << 20, 128


class Depthwise2dConfig(NamedTuple):
    """A multiprocessor holds `resident` blocks, and the grid has up to so many `waves` of them.

    A band has about `depth` steps; with 0, each seat has one band, of an equal share. L2 fetches
    the rows that lie so many steps `ahead`. Without a `strip`, the kernels for any window run.
    """

    lanes: int
    vector: int
    seats: int
    strip: int
    threads: int
    resident: int
    depth: int = 0
    waves: int = 1
    ahead: int = 0

    def __str__(self) -> str:
        tile = f"{self.lanes}x{self.vector} channels by {self.seats}"
        if not self.strip:
            return f"{tile}, any window"
        grid = f"{self.waves} waves of {self.resident}"
        bands = f"{self.depth} deep" if self.depth else "equal shares"
        return f"{tile}x{self.strip}, {bands}, {grid}, {self.ahead} ahead"


def can_walk(problem: Depthwise2dProblem) -> bool:
    """Whether every window lies on some of x, and no stride is long."""
    windows = problem.down, problem.across
    return all(max(w.before, w.after) <= w.reach and w.stride <= _MAX_STRIDE for w in windows)


def extent(problem: Depthwise2dProblem) -> tuple[int, int]:
    """The steps down a plane, and the columns that its strips must cover."""
    if problem.direction == "forward":
        return problem.plane
    down = problem.down
    return divide_up(problem.height + down.before % down.stride, down.stride), problem.width


def in_bands(problem: Depthwise2dProblem, tile: Depthwise2dConfig, depth: int) -> Depthwise2dConfig:
    """With a block for each turn, unless there are very many."""
    return tile._replace(depth=min(depth, extent(problem)[0]), waves=_MAX_WAVES)


def columns_read(problem: Depthwise2dProblem, strip: int) -> tuple[int, int]:
    """Those of x in forward, and those of the gradient in backward, that a strip needs.

    The first is counted from the strip's own place in that tensor. The second is their number.
    """
    across = problem.across
    if problem.direction == "forward":
        return -across.before, (strip - 1) * across.stride + across.reach + 1
    first = -((across.reach - across.before) // across.stride)
    return first, (strip - 1 + across.before) // across.stride - first + 1


def _shared(problem: Depthwise2dProblem) -> tuple[dict[str, Any], dict[str, str | int]]:
    """The constants and the arguments that all of the kernels take."""
    constants = {
        f"{field}_{axis}": getattr(getattr(problem, axis), field)
        for axis in ("down", "across")
        for field in ("taps", "stride", "dilation")
    }
    constants |= {"left": problem.across.before, "channels_last": problem.channels_last}
    constants |= {"channels": problem.channels, "activation": problem.activation or "none"}
    sizes = {name: getattr(problem, name) for name in ("batch", "height", "width")}
    sizes |= dict(zip(("output_height", "output_width"), problem.plane, strict=True))
    return constants, by_name(*problem.operands(), *problem.scalars, "partials") | sizes | {
        "top": problem.down.before
    }


def _bands(problem: Depthwise2dProblem, config: Depthwise2dConfig, seats: int) -> dict[str, int]:
    """For a team with so many seats."""
    height, width = extent(problem)
    strips = divide_up(width, config.strip)
    if config.depth:
        steps = divide_up(height, divide_up(height, config.depth))
        height = round_up(height, steps)
    else:
        steps = min(divide_up(problem.batch * height, max(seats // strips, 1)), _MAX_STEPS)
    bands = divide_up(problem.batch * height, steps)
    return {"strips": strips, "bands": bands, "steps": steps, "steps_of_sample": height}


def step(problem: Depthwise2dProblem, config: Depthwise2dConfig, device: Device) -> Step:
    """Its argument `team` is the number of members that leave sums in backward."""
    sets = divide_up(problem.channels, config.lanes * config.vector)
    most = max(device.multiprocessors * config.resident * config.waves // sets, 1)
    constants, arguments = _shared(problem)
    constants |= {name: getattr(config, name) for name in ("lanes", "vector", "seats")}
    name, places = (
        f"depthwise2d_any_{problem.direction}",
        problem.batch * math.prod(extent(problem)),
    )
    if config.strip:
        arguments |= (sizes := _bands(problem, config, most * config.seats))
        name, places = f"depthwise2d_{problem.direction}", sizes["bands"] * sizes["strips"]
        first, span = columns_read(problem, config.strip)
        constants |= {"strip": config.strip, "first": first, "span": span, "ahead": config.ahead}
    turns = divide_up(places, config.seats)
    arguments["team"] = team = divide_up(turns, divide_up(turns, most))
    launch = name, sets * team, config.threads
    return Step("depthwise2d", *launch, constants, arguments, config.resident)
