"""Other forms of the convolutions that cuDNN runs poorly as they are, and the choice among them.

Tensor cores want channels by the dozen. A first layer has three, so its windows are unfolded into
channels: whole, which leaves a matrix product, or row by row. A product also suits a large weight
at few positions, since it reads that in either layout. And with some spare filters, cuDNN may find
a faster kernel.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridops._base.graphs import aten
from hybridops._base.plan import round_up
from hybridops._base.tensors import dense, empty_in_layout, in_layout, is_in_layout
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry, Job, Sizes
from hybridops._ops.convolution.search import Contest, RouteSearch
from hybridops._ops.gemm.products import product
from hybridops._ops.unfold.op import unfold
from hybridops._ops.unfold.problem import POINT
from hybridops._ops.weights.op import kind_of_weight, turn
from hybridops._runtime.torch_private import is_fake

# From where another route can make up for its launches: in elements of the result, in those of the
# weight, and in multiplications.
_LEAST_RESULT, _LEAST_WEIGHT, _LEAST_WORK = 1 << 19, 1 << 20, 1 << 35
# So many unfolded values stay in L2.
_CACHED = 1 << 23


class Route(NamedTuple):
    form: Literal["plain", "product", "rows", "padded"]

    def __str__(self) -> str:
        return self.form


_PLAIN, _PRODUCT, _ROWS, _PADDED = Route("plain"), Route("product"), Route("rows"), Route("padded")


def _width(weight: Sequence[int], route: Route) -> int:
    """The channels of the unfolded tensors."""
    if route == _PRODUCT:
        return round_up(math.prod(weight[1:]), 8)
    return round_up(values := weight[1] * weight[-1], 16 if values <= 16 else 32)


def _padded_filters(count: int) -> int:
    return round_up(count, 8 if count % 8 else 64)


def _for_few_channels(problem: ConvolutionProblem) -> list[Route]:
    shape, weight, result = problem.shape, problem.weight, problem.result
    unfolded = {_PRODUCT: math.prod(result) // weight[0] * _width(weight, _PRODUCT)}
    if math.prod(weight[2:]) > weight[-1] > 1:
        unfolded[_ROWS] = shape[0] * math.prod(shape[2:-1]) * result[-1] * _width(weight, _ROWS)
    most = max(3 * math.prod(result), 2 * math.prod(shape))
    fitting = [route for route, count in unfolded.items() if count <= most]
    is_product_dear = unfolded[_PRODUCT] > max(_CACHED, 2 * unfolded.get(_ROWS, 0))
    return fitting[::-1] if is_product_dear else fitting


def routes(problem: ConvolutionProblem) -> list[Route]:
    """Best guess first. The convolution has one group, and is not transposed."""
    (filters, channels, *taps), size = problem.weight, math.prod(problem.weight)
    count = math.prod(problem.result)
    if math.prod(taps) == 1 or not count:
        # With odd filters, cuDNN gives all positions of a weight's gradient to a few blocks.
        is_slow = problem.job == "weight gradient" and filters % 8 and count >= _LEAST_RESULT // 8
        return [_PRODUCT] * bool(is_slow and count) + [_PLAIN]
    if channels < 8:
        return [*(_for_few_channels(problem) if count >= _LEAST_RESULT else ()), _PLAIN]
    if problem.job == "weight gradient":
        return [_PLAIN]
    positions = count // filters
    if size >= _LEAST_WEIGHT and 2 * positions <= filters and channels % 8 == 0:
        is_likely = 8 * positions <= filters or not problem.channels_last
        return [_PRODUCT, _PLAIN][:: 1 if is_likely else -1]
    if problem.job != "result with gaps":
        return [_PLAIN]
    if filters % 8 and positions * _padded_filters(filters) >= _LEAST_RESULT // 8:
        return [_PADDED, _PLAIN]
    if filters % 64 and filters > 64 and positions * size >= _LEAST_WORK:
        return [_PADDED, _PLAIN][:: 1 if len(taps) == 3 else -1]
    return [_PLAIN]


def _unfolded(
    x: Tensor, weight: Sequence[int], geometry: Geometry, route: Route, last: bool, setting: str
) -> tuple[Tensor, Geometry]:
    """The last axis or all of them, and the convolution that is then left."""
    kept = len(weight) - 3 if route == _ROWS else 0
    windows = (POINT,) * kept + geometry.windows(weight)[kept:]
    return unfold(x, windows, _width(weight, route), last, setting), geometry.along(kept)


def _as_rows(image: Tensor) -> Tensor:
    return image.movedim(1, -1).reshape(-1, image.shape[1])


def _channels_last(weight: Tensor, setting: str) -> Tensor:
    if is_in_layout(weight, True) or not kind_of_weight(weight.shape):
        return in_layout(weight, True)
    return turn([weight], weight.dtype, channels_last=True, setting=setting)[0]


def _result(route: Route, x: Tensor, weight: Tensor, geometry: Geometry, setting: str) -> Tensor:
    filters, shape = len(weight), weight.shape
    if route == _PLAIN:
        return torch.convolution(x, _channels_last(weight, setting), None, *geometry)
    if route == _PADDED:
        more = empty_in_layout(weight, (_padded_filters(filters), *shape[1:]), True)
        more[:filters] = weight  # the results of the others are never read
        return torch.convolution(x, more, None, *geometry)[:, :filters]
    is_read_in_place = route == _PRODUCT and _width(shape, route) == math.prod(shape[1:])
    is_last = not (is_read_in_place and weight.is_contiguous())
    x, rest = _unfolded(x, shape, geometry, route, is_last, setting)
    if not is_read_in_place:
        weight = _unfolded(weight, shape, geometry.along(0), route, is_last, setting)[0]
    if route == _ROWS:
        return torch.convolution(x, weight, None, *rest)
    matrix = (weight.movedim(1, -1) if is_last else weight).reshape(filters, -1)
    y = product(_as_rows(x), matrix.T, setting=setting, is_convolution=True)
    return y.view(len(x), *x.shape[2:], filters).movedim(-1, 1)


def _weight_gradient(
    route: Route, gradient: Tensor, x: Tensor, geometry: Geometry, shape: Sizes, setting: str
) -> Tensor:
    own = shape
    if route != _PLAIN:
        x, geometry = _unfolded(x, shape, geometry, route, True, setting)
        own = shape[0], x.shape[1], *shape[2:-1], 1
    if route == _PRODUCT:
        found = product(_as_rows(gradient).T, _as_rows(x), setting=setting, is_convolution=True)
    else:
        tensors, wanted = (gradient, x, empty_in_layout(x, own, True)), (False, True, False)
        found = aten.convolution_backward(*tensors, None, *geometry, wanted)[1].movedim(1, -1)
    if route != _PLAIN:
        values = math.prod(shape[1:]) if route == _PRODUCT else shape[1] * shape[-1]
        found = found[..., :values].reshape(shape[0], *shape[2:], shape[1])
    return found.contiguous().movedim(-1, 1)


class _Search(RouteSearch):
    def routes(self) -> list[Route]:
        return routes(self.problem)

    def elements(self) -> Iterable[int]:
        problem = self.problem
        return *map(math.prod, (*problem[:2], problem.result)), 2 * math.prod(problem.result)

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        problem, x = self.problem, normal(self.problem.shape)
        if problem.job == "weight gradient":
            function: Any = functools.partial(_weight_gradient, shape=problem.weight)
            tensors = normal(problem.result).div_(math.sqrt(x.numel())), x
        else:
            function, tensors = _result, (x, normal(problem.weight, problem.channels_last))

        def run(route: Route) -> Tensor:
            found: Tensor = function(route, *tensors, problem.geometry, setting=self.setting)
            return found

        return Contest(run, run(_PLAIN))


def describe(
    x: Any, weight: Any, geometry: Geometry, is_last: bool, job: Job
) -> ConvolutionProblem:
    """`weight` is its shape, and `is_last` tells its layout."""
    tensors = tuple(x.shape), tuple(weight), geometry, x.dtype, is_last, (False, False)
    return ConvolutionProblem(*tensors, switches.version(), switches.current(), job=job)


def _choose(problem: ConvolutionProblem, x: Tensor, setting: str) -> Route:
    offered = routes(problem)
    return offered[0] if is_fake(x) or len(offered) == 1 else _Search.decide(problem, setting, x)


def convolve(x: Tensor, weight: Tensor, geometry: Any, *, job: Job, setting: str) -> Tensor:
    """For a channels-last x, and a weight in either layout."""
    weight, geometry = dense(weight), Geometry(*geometry)
    route = _choose(
        describe(x, weight.shape, geometry, not weight.is_contiguous(), job), x, setting
    )
    return _result(route, x, weight, geometry, setting)


def weight_gradient(
    gradient: Tensor, x: Tensor, geometry: Any, shape: Sequence[int], *, setting: str
) -> Tensor:
    geometry = Geometry(*geometry)
    route = _choose(describe(x, shape, geometry, True, "weight gradient"), x, setting)
    return _weight_gradient(route, gradient, x, geometry, tuple(shape), setting)
