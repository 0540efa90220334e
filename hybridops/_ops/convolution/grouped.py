"""Other forms of a grouped convolution, and the choice among them.

cuDNN is fast only if a group's width is a power of two from 8 to 128, and else takes three to
thirty times as long. So groups are widened with zeros, or run one by one if they are wider than
that. The weight's gradient of narrow groups comes from pairs of them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops._base.graphs import aten
from hybridops._base.plan import power_of_two_above
from hybridops._base.tensors import empty_in_layout, in_layout
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry, Job
from hybridops._ops.convolution.search import Contest, RouteSearch
from hybridops._ops.pointwise.copies import padded
from hybridops._runtime.torch_private import is_fake

# In multiplications: from where another route can make up for its launches.
_LEAST_WORK = 1 << 28
_NARROWEST, _WIDEST, _MOST_APART = 8, 128, 32
# Each makes one of x, the weight and the result from the other two.
JOBS: tuple[Job, ...] = "input gradient", "weight gradient", "result"


class Route(NamedTuple):
    form: Literal["plain", "widened", "apart", "paired"]

    def __str__(self) -> str:
        return self.form


_PLAIN, _WIDENED, _APART, _PAIRED = (
    Route("plain"),
    Route("widened"),
    Route("apart"),
    Route("paired"),
)


def routes(problem: ConvolutionProblem) -> list[Route]:
    """Best guess first."""
    groups, (filters, channels, *taps) = problem.geometry.groups, problem.weight
    widths, work = (filters // groups, channels), math.prod((*problem.result, channels, *taps))
    if problem.dtype.itemsize != 2 or channels == 1 or math.prod(taps) == 1 or work < _LEAST_WORK:
        return [_PLAIN]
    if max(widths) < _NARROWEST:
        return [_PAIRED] * (problem.job == "weight gradient" and groups % 2 == 0) + [_PLAIN]
    if max(widths) > _WIDEST:
        return [_APART] * (groups <= _MOST_APART) + [_PLAIN]
    return [_WIDENED] * any(each != power_of_two_above(each) for each in widths) + [_PLAIN]


def _plain(place: int, tensors: Sequence[Any], shape: Sequence[int], geometry: Geometry) -> Tensor:
    """Makes the one of the three `tensors` that is missing at this place, and has this shape."""
    given: Any = [each if each is None else in_layout(each, True) for each in tensors]
    if place == 2:
        return torch.convolution(given[0], given[1], None, *geometry)
    given[place], wanted = empty_in_layout(given[2], shape, True), (place == 0, place == 1, False)
    found: Tensor = aten.convolution_backward(given[2], *given[:2], None, *geometry, wanted)[place]
    return found


def _resized(x: Tensor, place: int, groups: int, shape: Sequence[int], setting: str) -> Tensor:
    """Each group's channels, and a weight's filters too, are cut or padded to fit that shape."""
    dim, (first, channels, *rest) = 0 if place == 1 else -1, shape
    own = x.movedim(1, -1).unflatten(dim, (groups, -1))
    if place == 1:
        due = groups, first // groups, *rest, channels
    else:
        due = first, *rest, groups, channels // groups
    whole = padded(own[(*(slice(each) for each in due),)], due, setting)
    return whole.view(first, *rest, channels).movedim(-1, 1)


def _widened(shape: Sequence[int], place: int, groups: int) -> Sequence[int]:
    def wider(count: int) -> int:
        return groups * power_of_two_above(count // groups)

    first, channels, *rest = shape
    if place == 1:
        return wider(first), power_of_two_above(channels), *rest
    return first, wider(channels), *rest


def _run(
    route: Route, tensors: Sequence[Any], shape: Sequence[int], geometry: Geometry, setting: str
) -> Tensor:
    place, groups = [each is None for each in tensors].index(True), geometry.groups
    if route == _WIDENED:
        wide = [
            x if x is None else _resized(x, i, groups, _widened(x.shape, i, groups), setting)
            for i, x in enumerate(tensors)
        ]
        found = _plain(place, wide, _widened(shape, place, groups), geometry)
        return _resized(found, place, groups, shape, setting)
    if route == _APART:
        dims = 1, 0, 1
        parts = (
            [x] * groups if x is None else x.chunk(groups, dims[i]) for i, x in enumerate(tensors)
        )
        own = [size // groups if dim == dims[place] else size for dim, size in enumerate(shape)]
        alone = geometry._replace(groups=1)
        made = [_plain(place, each, own, alone) for each in zip(*parts, strict=True)]
        return in_layout(torch.cat(made, dims[place]), True)
    if route == _PAIRED:
        filters, channels, *taps = shape
        both = _plain(
            1, tensors, (filters, 2 * channels, *taps), geometry._replace(groups=groups // 2)
        )
        blocks = both.unflatten(0, (groups // 2, 2, -1)).unflatten(3, (2, -1))
        return in_layout(blocks.diagonal(0, 1, 3).movedim(-1, 1).reshape(shape), True)
    return _plain(place, tensors, shape, geometry)


class _Search(RouteSearch):
    def routes(self) -> list[Route]:
        return routes(self.problem)

    def elements(self) -> Iterable[int]:
        return (3 * math.prod(each) for each in (*self.problem[:2], self.problem.result))

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        problem: Any = self.problem
        shapes, place = (*problem[:2], problem.result), JOBS.index(problem.job)
        tensors = [None if i == place else normal(each).div_(8) for i, each in enumerate(shapes)]

        def run(route: Route) -> Tensor:
            return _run(route, tensors, shapes[place], problem.geometry, self.setting)

        return Contest(run, run(_PLAIN))


def describe(
    shapes: Sequence[Any], geometry: Geometry, dtype: torch.dtype, job: Job
) -> ConvolutionProblem:
    tensors = tuple(shapes[0]), tuple(shapes[1]), geometry, dtype, True, (False, False)
    return ConvolutionProblem(*tensors, switches.version(), switches.current(), job=job)


def convolve_groups(
    tensors: Sequence[Any], shape: Sequence[int], geometry: Any, *, setting: str
) -> Tensor:
    """Of x, the weight and the result or its gradient, one is None. This makes that one."""
    place, geometry = [each is None for each in tensors].index(True), Geometry(*geometry)
    if is_fake(like := tensors[place - 1]):
        return empty_in_layout(like, shape, True)
    shapes = [shape if each is None else each.shape for each in tensors]
    problem = describe(shapes, geometry, like.dtype, JOBS[place])
    route = _PLAIN if len(routes(problem)) == 1 else _Search.decide(problem, setting, like)
    return _run(route, tensors, shape, geometry, setting)
