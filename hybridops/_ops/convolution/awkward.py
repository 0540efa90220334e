"""Chooses among the forms in forms.py, for a convolution that cuDNN may run slowly as it is."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops._base.plan import power_of_two_above
from hybridops._base.tensors import empty_in_layout, in_layout
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.forms import FORMS, Work
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry, Job
from hybridops._ops.convolution.search import Contest, RouteSearch
from hybridops._runtime.torch_private import is_fake

# In multiplications: from where another route can make up for its launches.
_LEAST_WORK = 1 << 28
# Of the groups that cuDNN runs well, and the most that are run one by one.
_NARROWEST, _WIDEST, _MOST_APART = 8, 128, 32
# The longest stride and window that cuDNN is known to run well.
_STRIDE, _WINDOW = 2, 7
# Beyond so wide a window it may find no fast kernel. From so deep a one, two copies cost little.
_REACH, _DEPTH = 32, 2048
JOBS: tuple[Job, ...] = "input gradient", "weight gradient", "result"


class Route(NamedTuple):
    form: Literal["plain", "contiguous", "widened", "apart", "paired", "folded", "interleaved"]

    def __str__(self) -> str:
        return self.form


_PLAIN = Route("plain")


def _for_groups(problem: ConvolutionProblem) -> list[Route]:
    groups, (filters, channels, *_) = problem.geometry.groups, problem.weight
    widths = filters // groups, channels
    if max(widths) < _NARROWEST:
        return [Route("paired")] * (problem.job == "weight gradient" and groups % 2 == 0)
    if max(widths) > _WIDEST:
        return [Route("apart")] * (groups <= _MOST_APART)
    return [Route("widened")] * any(each != power_of_two_above(each) for each in widths)


def _for_a_line(problem: ConvolutionProblem, reach: int) -> list[Route]:
    geometry, (_, channels, *taps) = problem.geometry, problem.weight
    axes = zip(problem.shape[2:], taps, *geometry[:3], strict=True)
    stride, padding, dilation = map(max, geometry[:3])
    if len(taps) != 2 or (1, 1, 1, 0, 1) not in axes:
        return [_PLAIN]
    if stride > _STRIDE and dilation == 1 and max(taps) % stride == 0:
        return [Route("folded"), _PLAIN]
    if stride == 1 < dilation and reach > _REACH and padding % dilation == 0:
        is_cheap = max(problem.shape[2:]) % dilation == 0 or channels * max(taps) >= _DEPTH
        return [Route("interleaved"), _PLAIN][:: 1 if is_cheap else -1]
    return [_PLAIN]


def routes(problem: ConvolutionProblem) -> list[Route]:
    """Best guess first."""
    geometry, (_, channels, *taps) = problem.geometry, problem.weight
    work = math.prod((*problem.result, channels, *taps))
    if problem.dtype.itemsize != 2 or channels == 1 or math.prod(taps) == 1 or work < _LEAST_WORK:
        return [_PLAIN]
    reach = max((n - 1) * step + 1 for n, step in zip(taps, geometry.dilation, strict=True))
    found = [*_for_groups(problem), _PLAIN] if geometry.groups > 1 else _for_a_line(problem, reach)
    return found + [Route("contiguous")] * (max(geometry.stride) > _STRIDE or reach > _WINDOW)


def _run(route: Route, work: Work) -> Tensor:
    return in_layout(FORMS[route.form](work), True)


class _Search(RouteSearch):
    def routes(self) -> list[Route]:
        return routes(self.problem)

    def elements(self) -> Iterable[int]:
        return (3 * math.prod(each) for each in (*self.problem[:2], self.problem.result))

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        problem: Any = self.problem
        shapes, place = (*problem[:2], problem.result), JOBS.index(problem.job)
        tensors = [None if i == place else normal(each).div_(8) for i, each in enumerate(shapes)]
        work = Work(tensors, shapes[place], problem.geometry, self.setting)
        return Contest(lambda route: _run(route, work), _run(_PLAIN, work))


def describe(
    shapes: Sequence[Any], geometry: Geometry, dtype: torch.dtype, job: Job
) -> ConvolutionProblem:
    """The first two `shapes` are those of x and of the weight."""
    tensors = tuple(shapes[0]), tuple(shapes[1]), geometry, dtype, True, (False, False)
    return ConvolutionProblem(
        *tensors, switches.version(), switches.current(), job=job, is_awkward=True
    )


def convolve_awkward(
    tensors: Sequence[Any], shape: Sequence[int], geometry: Any, *, setting: str
) -> Tensor:
    """Makes the one of the three tensors that is None, channels-last."""
    work = Work(tensors, shape, Geometry(*geometry), setting)
    if is_fake(like := tensors[work.place - 1]):
        return empty_in_layout(like, shape, True)
    problem = describe(work.shapes, work.geometry, like.dtype, JOBS[work.place])
    return _run(
        _PLAIN if len(routes(problem)) == 1 else _Search.decide(problem, setting, like), work
    )
