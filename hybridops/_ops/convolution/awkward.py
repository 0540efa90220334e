"""Other forms of a convolution that has groups, a long stride or a long window.

Channels-last, cuDNN takes three to fifty times as long over some of these. So groups are widened
with zeros to a power of two, or run one by one if they are very wide, or in pairs if they are very
narrow. A line's stride is folded into its channels, and its dilation becomes the width of an image.
And a trial may go back to the default layout.

Each job makes one of x, the weight and the result from the other two. A transposed convolution is
the job that makes x.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops._base.graphs import aten
from hybridops._base.plan import divide_up, power_of_two_above
from hybridops._base.tensors import empty_in_layout, in_layout
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry, Job
from hybridops._ops.convolution.search import Contest, RouteSearch
from hybridops._ops.pointwise.copies import copy, padded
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
_X, _WEIGHT, _RESULT = range(3)


class Route(NamedTuple):
    form: Literal["plain", "contiguous", "widened", "apart", "paired", "folded", "interleaved"]

    def __str__(self) -> str:
        return self.form


_PLAIN = Route("plain")


class _Work(NamedTuple):
    """One of the three `tensors` is None. It is to be made, with this `shape`."""

    tensors: Sequence[Any]
    shape: Sequence[int]
    geometry: Geometry
    setting: str

    @property
    def place(self) -> int:
        return [each is None for each in self.tensors].index(True)

    @property
    def shapes(self) -> list[Sequence[int]]:
        return [self.shape if each is None else each.shape for each in self.tensors]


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


def _plain(work: _Work, is_last: bool = True) -> Tensor:
    given: Any = [each if each is None else in_layout(each, is_last) for each in work.tensors]
    if (place := work.place) == _RESULT:
        return torch.convolution(given[_X], given[_WEIGHT], None, *work.geometry)
    given[place] = empty_in_layout(given[_RESULT], work.shape, is_last)
    tensors, wanted = (given[_RESULT], *given[:2]), (place == _X, place == _WEIGHT, False)
    found: Tensor = aten.convolution_backward(*tensors, None, *work.geometry, wanted)[place]
    return found


def _in_another_form(
    work: _Work,
    shapes: Sequence[Sequence[int]],
    geometry: Geometry,
    there: Callable[[Tensor, int, Sequence[int]], Tensor],
    back: Callable[[Tensor, int, Sequence[int]], Tensor],
) -> Tensor:
    """The two functions take a tensor, its place, and the shape that it is to have."""
    given = [x if x is None else there(x, i, shapes[i]) for i, x in enumerate(work.tensors)]
    found = _plain(_Work(given, shapes[work.place], geometry, work.setting))
    return back(found, work.place, work.shape)


def _widened(work: _Work) -> Tensor:
    groups = work.geometry.groups

    def resized(x: Tensor, place: int, shape: Sequence[int]) -> Tensor:
        """Each group's channels, and a weight's filters too, are cut or padded."""
        first, channels, *rest = shape
        own = x.movedim(1, -1).unflatten(0 if place == _WEIGHT else -1, (groups, -1))
        if place == _WEIGHT:
            due = groups, first // groups, *rest, channels
        else:
            due = first, *rest, groups, channels // groups
        whole = padded(own[(*map(slice, due),)], due, work.setting)
        return whole.view(first, *rest, channels).movedim(-1, 1)

    (batch, _, *plane), (filters, channels, *taps), (_, _, *places) = work.shapes
    channels, filters = power_of_two_above(channels), groups * power_of_two_above(filters // groups)
    shapes = (
        (batch, groups * channels, *plane),
        (filters, channels, *taps),
        (batch, filters, *places),
    )
    return _in_another_form(work, shapes, work.geometry, resized, resized)


def _as_line(image: Tensor) -> Tensor:
    """As (rows, positions, channels)."""
    return in_layout(image, True).movedim(1, -1).reshape(len(image), -1, image.shape[1])


def _as_image(line: Tensor, shape: Sequence[int]) -> Tensor:
    return line.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _folded(work: _Work) -> Tensor:
    """Each stride's worth of the padded x, and of the weight, becomes one position."""
    stride, padding = max(work.geometry.stride), max(work.geometry.padding)
    (batch, channels, *plane), (filters, _, *taps), (_, _, *places) = work.shapes
    steps, count = max(taps) // stride, max(places)
    length = (count + steps - 1) * stride
    read = min(max(plane), length - padding)

    def there(x: Tensor, place: int, shape: Sequence[int]) -> Tensor:
        if place != _X:
            return _as_image(_as_line(x), shape)
        whole = x.new_empty((batch, length, channels))
        whole[:, :padding].zero_()
        whole[:, padding + read :].zero_()
        copy(_as_line(x)[:, :read], whole[:, padding : padding + read], work.setting)
        return _as_image(whole, shape)

    def back(x: Tensor, place: int, shape: Sequence[int]) -> Tensor:
        if place != _X:
            return _as_image(_as_line(x), shape)
        inside = _as_line(x).view(batch, length, channels)[:, padding : padding + read]
        return _as_image(padded(inside, (batch, max(plane), channels), work.setting), shape)

    wide = stride * channels
    shapes = (
        (batch, wide, 1, length // stride),
        (filters, wide, 1, steps),
        (batch, filters, 1, count),
    )
    return _in_another_form(work, shapes, work.geometry.along(0), there, back)


def _interleaved(work: _Work) -> Tensor:
    """In rows as long as the dilation, the taps of a window lie one below the other."""
    width, padding = max(work.geometry.dilation), max(work.geometry.padding)

    def resized(x: Tensor, _: int, shape: Sequence[int]) -> Tensor:
        due = shape[0], math.prod(shape[2:]), shape[1]
        return _as_image(padded(_as_line(x)[:, : due[1]], due, work.setting), shape)

    shapes = [
        (*each[:2], divide_up(max(each[2:]), own), own)
        for each, own in zip(work.shapes, (width, 1, width), strict=True)
    ]
    geometry = work.geometry.along(0)._replace(padding=(padding // width, 0))
    return _in_another_form(work, shapes, geometry, resized, resized)


def _apart(work: _Work) -> Tensor:
    groups, dims = work.geometry.groups, (1, 0, 1)
    parts = (
        [x] * groups if x is None else x.chunk(groups, dims[i]) for i, x in enumerate(work.tensors)
    )
    shape = [n // groups if dim == dims[work.place] else n for dim, n in enumerate(work.shape)]
    alone = work._replace(shape=shape, geometry=work.geometry._replace(groups=1))
    made = [_plain(alone._replace(tensors=each)) for each in zip(*parts, strict=True)]
    return torch.cat(made, dims[work.place])


def _paired(work: _Work) -> Tensor:
    (filters, channels, *taps), pairs = work.shape, work.geometry.groups // 2
    geometry = work.geometry._replace(groups=pairs)
    both = _plain(work._replace(shape=(filters, 2 * channels, *taps), geometry=geometry))
    blocks = both.unflatten(0, (pairs, 2, -1)).unflatten(3, (2, -1))
    return torch.diagonal(blocks, 0, 1, 3).movedim(-1, 1).reshape(work.shape)


_FORMS: dict[str, Callable[[_Work], Tensor]] = {
    "plain": _plain,
    "contiguous": lambda work: _plain(work, is_last=False),
    "widened": _widened,
    "apart": _apart,
    "paired": _paired,
    "folded": _folded,
    "interleaved": _interleaved,
}


def _run(route: Route, work: _Work) -> Tensor:
    return in_layout(_FORMS[route.form](work), True)


class _Search(RouteSearch):
    def routes(self) -> list[Route]:
        return routes(self.problem)

    def elements(self) -> Iterable[int]:
        return (3 * math.prod(each) for each in (*self.problem[:2], self.problem.result))

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        problem: Any = self.problem
        shapes, place = (*problem[:2], problem.result), JOBS.index(problem.job)
        tensors = [None if i == place else normal(each).div_(8) for i, each in enumerate(shapes)]
        work = _Work(tensors, shapes[place], problem.geometry, self.setting)
        return Contest(lambda route: _run(route, work), _run(_PLAIN, work))


def describe(
    shapes: Sequence[Any], geometry: Geometry, dtype: torch.dtype, job: Job
) -> ConvolutionProblem:
    """The first two `shapes` are those of x and of the weight."""
    tensors = tuple(shapes[_X]), tuple(shapes[_WEIGHT]), geometry, dtype, True, (False, False)
    return ConvolutionProblem(
        *tensors, switches.version(), switches.current(), job=job, is_awkward=True
    )


def convolve_awkward(
    tensors: Sequence[Any], shape: Sequence[int], geometry: Any, *, setting: str
) -> Tensor:
    """Makes the one of the three tensors that is None, channels-last."""
    work = _Work(tensors, shape, Geometry(*geometry), setting)
    if is_fake(like := tensors[work.place - 1]):
        return empty_in_layout(like, shape, True)
    problem = describe(work.shapes, work.geometry, like.dtype, JOBS[work.place])
    return _run(
        _PLAIN if len(routes(problem)) == 1 else _Search.decide(problem, setting, like), work
    )
