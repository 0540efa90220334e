"""How an expression's space is cut into patches, blocks and launches, in both backends alike.

cuda/pointwise/tile.cuh defines the words.
"""

import math
from collections.abc import Callable, Iterator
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
    round_up,
    widest_in,
)
from hybridops._ops.pointwise import pairs
from hybridops._ops.pointwise.expression import REDUCTIONS, Expression, Instruction, Result
from hybridops._ops.pointwise.problem import PointwiseProblem

# A total beside a reduction needs the whole row in registers. This many values always fit.
LONGEST_ROW_WITH_TOTALS = 8192
_THREADS, _MOST_THREADS = 256, 512
_TRIED = 5
# In large squares, so few elements would be the work of a few threads.
_FEW = 1 << 18
_SHARED_BYTES, _LEAST_STAGED = 46 << 10, 1 << 18


class PointwiseConfig(NamedTuple):
    """A patch is `width` elements along by `height` over. A block has `lanes` by `seats` threads,
    and each takes `span` by `depth` patches at once. With totals, each multiprocessor gets so many
    `blocks`, which take the tiles in turn. So it does with `stages`, which only CUDA has.
    """

    width: int
    height: int
    lanes: int
    seats: int
    span: int = 1
    depth: int = 1
    blocks: int = 0
    stages: int = 0

    def __str__(self) -> str:
        patches = f"{self.span}x{self.depth} patches of {self.width}x{self.height}"
        turns = f", {self.blocks} deep" * (self.blocks > 0) + ", staged" * (self.stages > 0)
        return f"{self.lanes}x{self.seats} threads, {patches}{turns}"


def _leads_along(problem: PointwiseProblem) -> bool:
    """Whether neighbouring threads should be neighbours in that list."""
    strides = problem.strides[problem.large[0]]
    along, over = (strides[axis] or math.inf for axis in (len(problem.along) - 1, -1))
    return math.prod(problem.over) == 1 or (math.prod(problem.along) > 1 and along <= over)


def _patches(problem: PointwiseProblem) -> list[tuple[int, int]]:
    """The widest first. Beside float32, 16-bit operands may as well move 8 bytes at a time."""
    dtypes, large = problem.expression.dtypes, problem.large
    sizes = {min(max(dtypes[place].itemsize, 2), 4) for place in large}

    def side(axis: int, most: int) -> int:
        is_run = any(problem.strides[place][axis] == 1 for place in large)
        return widest_in(problem.shape[axis], most) if is_run else 1

    return list(
        dict.fromkeys(
            (side(len(problem.along) - 1, 16 // size), 1 if problem.kept else side(-1, 16 // size))
            for size in sorted(sizes)
        )
    )


def in_rows(problem: PointwiseProblem) -> PointwiseProblem:
    """A map with only its innermost axis along. What is broadcast is then a row or a column."""
    expression, (*outer, inner) = problem.expression, problem.along
    if expression.phases or expression.has_totals or problem.over != (1,) or not outer:
        return problem
    strides = tuple((each[-2], *each[:-2]) for each in problem.strides)
    return problem._replace(along=(inner,), over=tuple(outer), strides=strides)


def _counts(problem: PointwiseProblem, width: int, height: int) -> tuple[int, int]:
    return math.prod(problem.along) // width, math.prod(problem.over) // height


def _filling(count: int, most: int) -> int:
    """The threads, up to `most`, that leave few idle on so many patches."""
    options = (each for each in (256, 128, 64, 32, 16, 8) if each <= most)
    fitting = (each for each in options if round_up(count, each) <= 1.15 * count)
    return next(fitting, min(power_of_two_above(count), 8, most))


def _for_map(
    problem: PointwiseProblem, width: int, height: int, sides: int
) -> Iterator[PointwiseConfig]:
    along, over = _counts(problem, width, height)
    reads = max(sum(place < problem.expression.inputs for place in problem.large), 1)
    # Enough loads in flight to keep memory busy.
    batch = min(max(16 // (width * height * power_of_two_below(reads)), 1), 4)
    if not problem.expression.has_totals and over == 1:
        for threads, span in (
            (256 // sides**2, batch),
            (128, 2 * batch),
            (256, max(batch // 2, 1)),
        ):
            yield PointwiseConfig(width, 1, threads, 1, span if along > 1 << 16 else 1)
        return
    is_square, leads = min(width, height) > 1, _leads_along(problem)
    forms = (16, 1, 8), (32, 4, 2), (32, 2, 4)
    for most, turns, blocks in forms if problem.expression.has_totals else forms[::-1]:
        threads = _THREADS // max(1 + is_square, sides)
        limit = most // 2 if is_square else most if leads else threads
        fast = _filling(along if leads else over, limit)
        lanes, seats = (fast, threads // fast) if leads else (threads // fast, fast)
        if (spare := lanes // power_of_two_above(along)) > 1:
            lanes, seats = lanes // spare, seats * spare
        depth = (
            1 if is_square else min(turns * batch, 8, power_of_two_above(divide_up(over, seats)))
        )
        yield PointwiseConfig(
            width, height, lanes, seats, 1, depth, blocks * problem.expression.has_totals
        )


def _for_rows(
    problem: PointwiseProblem, width: int, height: int, fitted: Callable[[int], int], sides: int
) -> Iterator[PointwiseConfig]:
    """`fitted` rounds a span up to one that the backend can have."""
    (along, over), has_totals = _counts(problem, width, height), problem.expression.has_totals
    side_by_side = 1 if _leads_along(problem) else min(power_of_two_above(over), 8)
    most_lanes = _MOST_THREADS // (1 if has_totals else side_by_side)
    # The values of an operand that a thread holds. Totals need registers too.
    values = (16 if has_totals else 24 // sides) * (2 if height > 1 else 1)
    wanted = values / max(8 // (width * height), 1) ** 0.5

    def cost(lanes: int) -> float:
        span = fitted(divide_up(along, lanes))
        is_scattered = side_by_side == 1 and lanes < min(along, 4 if width > 2 else 8)
        distance = abs(math.log2(span * width * height / wanted))
        return 4 * (span * lanes / along - 1) + distance + 4 * is_scattered

    options = [1 << i for i in range(10) if 1 << i <= min(most_lanes, power_of_two_above(along))]
    held = [n for n in options if divide_up(along, n) <= min(64 // (width * height), 16)]
    for lanes in sorted(held or options[-1:] * has_totals, key=cost)[:3]:
        threads = max(lanes * side_by_side, _THREADS if has_totals else _THREADS // 2)
        seats, span = min(threads, _MOST_THREADS) // lanes, fitted(divide_up(along, lanes))
        for blocks in (2, 4) if has_totals else (0,):
            yield PointwiseConfig(width, height, lanes, seats, span, 1, blocks)
    if not (held or has_totals):
        for span in (4, 2):
            yield PointwiseConfig(width, height, most_lanes, side_by_side, span)


def configs(problem: PointwiseProblem, fitted: Callable[[int], int] = int) -> list[PointwiseConfig]:
    """The best guess for each size of patch comes first."""
    sides, problem = 1 + bool(problem.gaps), pairs.unrolled(problem)[0]
    patches = _patches(problem)
    if min(patches[0]) > 4:
        patches.append((8, 4) if _leads_along(problem) else (4, 8))
    if min(patches[0]) > 2 and math.prod(problem.shape) <= _FEW and not problem.expression.phases:
        patches.insert(0, (2, 2))
    if problem.expression.phases:
        if problem.expression.has_totals and math.prod(problem.along) > _MOST_THREADS * 4:
            patches = [(width, 1) for width, _ in patches]
        kinds = [list(_for_rows(problem, *each, fitted, sides)) for each in patches]
    else:
        kinds = [list(_for_map(problem, *each, sides)) for each in patches]
    ranked = sorted((rank, i) for i, each in enumerate(kinds) for rank in range(len(each)))
    return list(dict.fromkeys(kinds[i][rank] for rank, i in ranked))[:_TRIED]


def resized(problem: PointwiseProblem, config: PointwiseConfig, device: Device) -> PointwiseConfig:
    """The bucket settles the patch, and a kernel's constants tell whether it holds whole rows."""
    return config


def _tiles(problem: PointwiseProblem, config: PointwiseConfig) -> tuple[int, int]:
    along, over = _counts(problem, config.width, config.height)
    across = 1 if problem.expression.phases else divide_up(along, config.lanes * config.span)
    return across, divide_up(over, config.seats * config.depth)


def _kept(problem: PointwiseProblem) -> tuple[int, ...]:
    return problem.over[len(problem.over) - problem.kept :]


def _staged(problem: PointwiseProblem) -> list[bool]:
    """Which operands have rows that lie end to end. cuda/pointwise/staging.cuh moves those."""
    length = problem.along[-1]
    packed = 1, *(length * each for each in _dense_strides(problem.over))
    return [a and own == packed for own, a in zip(problem.strides, problem.aligned, strict=True)]


def _staying(problem: PointwiseProblem, config: PointwiseConfig) -> list[bool]:
    """Which operands are inputs that repeat along the outermost axis over."""
    inputs = problem.expression.inputs * (config.stages > 0)
    return [i < inputs and not each[1] for i, each in enumerate(problem.strides)]


def staged_configs(problem: PointwiseProblem) -> Iterator[PointwiseConfig]:
    """For many short rows that allow only narrow accesses."""
    expression, staged, (width, _) = problem.expression, _staged(problem), _patches(problem)[0]
    is_narrow = width * problem.dtype.itemsize <= 4 and staged[problem.large[0]]
    is_large = math.prod(problem.shape) >= _LEAST_STAGED
    if problem.gaps or not (expression.phases and is_narrow and is_large):
        return
    copies = (3 if i < expression.inputs else 2 for i in range(len(staged)))
    sizes = zip(staged, expression.dtypes, copies, strict=True)
    per_element = sum(is_staged * dtype.itemsize * count for is_staged, dtype, count in sizes)
    forms = (16, 4), (16, 8), (8, 8)
    for most, blocks in forms[::-1] if expression.has_totals else forms:
        lanes = power_of_two_above(divide_up(problem.along[0], most))
        seats, span = max(128 // lanes, 16), divide_up(problem.along[0] // width, lanes)
        needed = lanes * seats * span * width * per_element
        if lanes <= 32 and needed <= _SHARED_BYTES:
            blocks = min(blocks, 4 * _SHARED_BYTES // needed, 1024 // (lanes * seats))
            yield PointwiseConfig(width, 1, lanes, seats, span, 1, blocks, 3)


def _team(problem: PointwiseProblem, config: PointwiseConfig, device: Device) -> int:
    across, down = _tiles(problem, config)
    if not config.blocks:
        return down
    team = min(max(config.blocks * device.multiprocessors // across, 1), down)
    if problem.kept:  # each seat leaves partial totals, so it should take several rows
        team = min(team, divide_up(down, 4))
    # A seat must stay with one place on the kept axes, and with one row of an operand that stays.
    period = math.prod(problem.over[1:] if any(_staying(problem, config)) else _kept(problem))
    return round_up(team, period // widest_in(period, config.seats))


def _layouts(problem: PointwiseProblem, config: PointwiseConfig) -> Iterator[tuple[int, ...]]:
    """Each operand's strides, and then how a patch of it lies in runs: not, along or over."""
    inner, sides = (len(problem.along) - 1, len(problem.shape) - 1), (config.width, config.height)
    described = zip(problem.strides, problem.aligned, problem.expression.dtypes, strict=True)
    for strides, is_aligned, dtype in described:
        way = length = 0
        for number, (axis, side) in enumerate(zip(inner, sides, strict=True), 1):
            run = min(side, 16 // dtype.itemsize)
            others = (each % run for each in (*strides[:axis], *strides[axis + 1 :]))
            if is_aligned and strides[axis] == 1 and run > 1 and not any(others):
                way, length = number, run
        yield *strides, way, length


def _is_even(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(strides[i - 1] == sizes[i] * strides[i] for i in range(1, len(sizes)))


def _step(problem: PointwiseProblem, config: PointwiseConfig, team: int, pitch: int = 0) -> Step:
    """A member's totals lie `pitch` elements after those of the member before."""
    expression, rank = problem.expression, len(problem.shape)
    each_layout = list(_layouts(problem, config))
    layouts = distinct(each[:rank] for each in each_layout)
    strides = [stride for each in layouts for stride in each]
    along, over = _counts(problem, config.width, config.height)
    sizes = list(problem.shape)
    sizes[len(problem.along) - 1] //= config.width
    sizes[-1] //= config.height

    def kind(reduction: str | None) -> int:
        return 1 + REDUCTIONS.index(reduction) if reduction else 0

    constants: dict[str, Any] = config._asdict()
    del constants["blocks"]
    is_resident = config.lanes * config.span >= along or not expression.phases
    constants |= {
        "inputs": expression.inputs,
        "operands": len(each_layout),
        "rank": rank,
        "rank_along": len(problem.along),
        "leads_along": _leads_along(problem),
        "resident": is_resident,
        "is_snug": bool(expression.phases)
        and is_resident
        and config.lanes * (config.span - 1) <= along,
        "staged": tuple(int(each and config.stages > 0) for each in _staged(problem)),
        "stays": tuple(map(int, _staying(problem, config))),
        "even": tuple(int(_is_even(problem.along, each)) for each in problem.strides),
        "keeps": problem.kept > 0,
        "has_totals": expression.has_totals,
        "layouts": tuple(layouts.index(each[:rank]) for each in each_layout),
        "kinds": tuple(min(each, 2) for each in strides),
        "ways": tuple(each[-2] for each in each_layout),
        "runs": tuple(max(each[-1], 1) for each in each_layout),
        "totals": (0,) * expression.inputs + tuple(kind(each.total) for each in expression.results),
        "reduction_count": len(expression.phases),
        "reductions": tuple(kind(expression.instructions[i].function) for i in expression.phases),
        "phases": tuple(expression.phases.values()),
        "last_phase": max(expression.phases.values(), default=-1) + 1,
        "scalar_count": len(problem.scalars),
        "stride_count": len(strides),
    }
    across = _tiles(problem, config)[0]
    arguments = by_name(*problem.operands(), *problem.scalars)
    arguments |= {f"sizes_{i}": each for i, each in enumerate(sizes)}
    arguments |= {f"strides_{i}": each for i, each in enumerate(strides)}
    arguments |= {"along": along, "over": over, "across": across, "team": team, "pitch": pitch}
    name = "pointwise_rows" if expression.phases else "pointwise_map"
    return Step("pointwise", name, across * team, config.lanes * config.seats, constants, arguments)


def _dense_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[i + 1 :]) * (size > 1) for i, size in enumerate(sizes))


def _in_two(problem: PointwiseProblem, members: int) -> tuple[PointwiseProblem, PointwiseProblem]:
    """The same with partial totals, as [member][kept][along]; and the problem of adding those."""
    expression, rank = problem.expression, len(problem.along)
    places = [i for i, each in enumerate(expression.results, expression.inputs) if each.total]
    totals = [each for each in expression.results if each.total]
    strides, aligned = list(problem.strides), list(problem.aligned)
    for place in places:
        strides[place] = *_dense_strides(problem.along), *[0] * len(problem.over)
        aligned[place] = True
    results = (
        each._replace(dtype=torch.float32) if each.total else each for each in expression.results
    )
    first = problem._replace(
        expression=expression._replace(results=tuple(results)),
        strides=tuple(strides),
        aligned=tuple(aligned),
    )
    adding = Expression(
        tuple(Instruction("input", torch.float32, detail=str(i)) for i in range(len(totals))),
        tuple(Result(i, each.dtype, each.total) for i, each in enumerate(totals)),
    )
    along, start = (*_kept(problem), *problem.along), len(problem.shape) - problem.kept
    read = [(*_dense_strides(along), math.prod(along))] * len(totals)
    written = [(*problem.strides[i][start:], *problem.strides[i][:rank], 0) for i in places]
    flags = (True,) * len(totals) + tuple(problem.aligned[i] for i in places)
    return first, PointwiseProblem(
        adding, along, (members,), 0, (*read, *written), flags, torch.float32
    )


def _steps(
    problem: PointwiseProblem, config: PointwiseConfig, device: Device
) -> tuple[list[tuple[Step, Expression]], dict[str, Workspace]]:
    team = _team(problem, config, device)
    if not problem.expression.has_totals or (team == 1 and not problem.kept):
        return [(_step(problem, config, team), problem.expression)], {}
    period, row = math.prod(_kept(problem)), math.prod(problem.along)
    members = min(team * config.seats, math.prod(problem.over)) // period if problem.kept else team
    first, second = _in_two(problem, members)
    results = enumerate(problem.expression.results, problem.expression.inputs)
    partials = {f"tensors_{i}": f"partials_{i}" for i, each in results if each.total}
    main = _step(first, config, team, row)
    main.arguments.update(partials)

    width = widest_in(second.along[-1], 4)
    most_lanes = 4 if members > 128 else 16 if members > 16 else 64 if members > 4 else _THREADS
    lanes = min(power_of_two_above(period * row // width), most_lanes)
    adding = _step(second, PointwiseConfig(width, 1, lanes, _THREADS // lanes, 1, 4), 1)
    adding.arguments.update(zip(second.operands(), [*partials.values(), *partials], strict=True))
    space = Workspace(torch.float32, members * period * row)
    steps = [(main, first.expression), (adding, second.expression)]
    return steps, dict.fromkeys(partials.values(), space)


def plan(
    backend: str,
    problem: PointwiseProblem,
    config: PointwiseConfig,
    device: Device,
    finish: Callable[[Step, Expression], Step],
) -> Plan:
    """`finish` gives a step the expression's text, and whatever else its backend needs."""
    flat, places = pairs.unrolled(problem)
    steps, workspaces = _steps(flat, config, device)
    finished = (finish(pairs.relocated(step, problem, places), own) for step, own in steps)
    return assemble(backend, problem, finished, workspaces, math.prod(problem.shape))
