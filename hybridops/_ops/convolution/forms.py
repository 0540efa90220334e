"""Other forms of a convolution that has groups, a long stride or a long window.

Channels-last, cuDNN takes three to fifty times as long over some of these. So groups are widened
with zeros to a power of two, or run one by one if they are very wide, or in pairs if they are very
narrow. A line's stride is folded into its channels, and its dilation becomes the width of an image.

Each job makes one of x, the weight and the result from the other two. A transposed convolution is
the job that makes x.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base.graphs import aten
from hybridops._base.plan import divide_up, power_of_two_above
from hybridops._base.tensors import empty_in_layout, in_layout
from hybridops._ops.convolution.problem import Geometry
from hybridops._ops.pointwise.copies import copy, padded

_X, _WEIGHT, _RESULT = range(3)


class Work(NamedTuple):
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


def _plain(work: Work, is_last: bool = True) -> Tensor:
    given: Any = [each if each is None else in_layout(each, is_last) for each in work.tensors]
    if (place := work.place) == _RESULT:
        return torch.convolution(given[_X], given[_WEIGHT], None, *work.geometry)
    given[place] = empty_in_layout(given[_RESULT], work.shape, is_last)
    tensors, wanted = (given[_RESULT], *given[:2]), (place == _X, place == _WEIGHT, False)
    found: Tensor = aten.convolution_backward(*tensors, None, *work.geometry, wanted)[place]
    return found


def _in_another_form(
    work: Work,
    shapes: Sequence[Sequence[int]],
    geometry: Geometry,
    there: Callable[[Tensor, int, Sequence[int]], Tensor],
    back: Callable[[Tensor, int, Sequence[int]], Tensor],
) -> Tensor:
    """The two functions take a tensor, its place, and the shape that it is to have."""
    given = [x if x is None else there(x, i, shapes[i]) for i, x in enumerate(work.tensors)]
    found = _plain(Work(given, shapes[work.place], geometry, work.setting))
    return back(found, work.place, work.shape)


def _widened(work: Work) -> Tensor:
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


def _folded(work: Work) -> Tensor:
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


def _interleaved(work: Work) -> Tensor:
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


def _apart(work: Work) -> Tensor:
    groups, dims = work.geometry.groups, (1, 0, 1)
    parts = (
        [x] * groups if x is None else x.chunk(groups, dims[i]) for i, x in enumerate(work.tensors)
    )
    shape = [n // groups if dim == dims[work.place] else n for dim, n in enumerate(work.shape)]
    alone = work._replace(shape=shape, geometry=work.geometry._replace(groups=1))
    made = [_plain(alone._replace(tensors=each)) for each in zip(*parts, strict=True)]
    return torch.cat(made, dims[work.place])


def _paired(work: Work) -> Tensor:
    (filters, channels, *taps), pairs = work.shape, work.geometry.groups // 2
    geometry = work.geometry._replace(groups=pairs)
    both = _plain(work._replace(shape=(filters, 2 * channels, *taps), geometry=geometry))
    blocks = both.unflatten(0, (pairs, 2, -1)).unflatten(3, (2, -1))
    return torch.diagonal(blocks, 0, 1, 3).movedim(-1, 1).reshape(work.shape)


FORMS: dict[str, Callable[[Work], Tensor]] = {
    "plain": _plain,
    "contiguous": lambda work: _plain(work, is_last=False),
    "widened": _widened,
    "apart": _apart,
    "paired": _paired,
    "folded": _folded,
    "interleaved": _interleaved,
}
