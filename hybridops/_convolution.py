"""The routes by which cuDNN can run a transposed convolution, and the choice among them."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybridops import _dispatch, _layout, _operator
from hybridops._backends import Candidate
from hybridops._plan import describe_device
from hybridops._settings import allows_tf32
from hybridops._tensors import autocast, memory_format
from hybridops.tune import cache
from hybridops.tune.timing import Timer

_log = logging.getLogger("hybridops")
Sizes = tuple[int, ...]


class Route(NamedTuple):
    """At stride 1, a plain convolution with `flipped` weights computes the same."""

    channels_last: bool
    flipped: bool

    def __str__(self) -> str:
        layout = "channels-last" if self.channels_last else "contiguous"
        return f"{layout}, {'flipped' if self.flipped else 'transposed'}"


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int


class ConvolutionProblem(NamedTuple):
    """`gradients` tells whether x and the weight want one. `cudnn` has its version and switches."""

    shape: Sizes
    weight: Sizes
    geometry: Geometry
    dtype: torch.dtype
    channels_last: bool
    gradients: tuple[bool, bool]
    cudnn: str

    @property
    def family(self) -> str:
        return "convolution"


def _plain_padding(weight: Sequence[int], geometry: Geometry) -> Sizes:
    return tuple(
        geometry.dilation[axis] * (weight[2 + axis] - 1) - geometry.padding[axis] for axis in (0, 1)
    )


def routes(shape: Sequence[int], weight: Sequence[int], geometry: Geometry) -> list[Route]:
    """Best guess first: tensor cores read channels-last, and plain kernels are the better tuned."""
    padding = _plain_padding(weight, geometry)
    flippable = (
        geometry.stride == (1, 1)
        and geometry.output_padding == (0, 0)
        and geometry.groups == 1
        and min(padding) >= 0
        # Torch explains an output of no size in the terms of the convolution that it was given.
        and all(shape[2 + axis] + padding[axis] > geometry.padding[axis] for axis in (0, 1))
    )
    flips = (True, False) if flippable else (False,)
    return [Route(channels_last, flipped) for channels_last in (True, False) for flipped in flips]


def _arrange(
    x: Tensor, weight: Tensor, geometry: Geometry, route: Route, setting: str
) -> tuple[Tensor, Tensor, Geometry]:
    if route.flipped:
        padding = _plain_padding(weight.shape, geometry)
        geometry = Geometry(geometry.stride, padding, geometry.dilation, False, (0, 0), 1)
        weight = weight.flip(2, 3).transpose(0, 1)
    weight = weight.contiguous(memory_format=memory_format(route.channels_last))
    return _layout.convert(x, route.channels_last, setting), weight, geometry


class _Choice(NamedTuple):
    candidate: Candidate


class _RouteSearch:
    """Times each route with the changes of layout that it brings, on scratch tensors."""

    def __init__(self, problem: ConvolutionProblem, setting: str, index: int) -> None:
        self.problem, self.setting, self.index = problem, setting, index
        self.offered = {Candidate("cudnn", route): route for route in routes(*problem[:3])}

    def recall(self) -> _Choice | None:
        device = describe_device(self.index)
        winner = cache.load(self.problem, [self.setting], device, list(self.offered))
        return winner and _Choice(winner)

    def guess(self) -> _Choice:
        return _Choice(next(iter(self.offered)))

    def tune(self) -> _Choice | None:
        try:
            with torch.cuda.device(self.index), torch.no_grad():
                times = self._time_all()
        except RuntimeError as error:
            # Either memory is short, or the call itself is about to raise this for a better reason.
            _log.info("%s could not be tuned: %s", self.problem, error)
            return None
        cache.save(self.problem, [self.setting], describe_device(self.index), times)
        return _Choice(min(times, key=times.__getitem__))

    def _time_all(self) -> dict[Candidate, float]:
        generator, timer = torch.Generator("cuda").manual_seed(0), Timer()
        layout = memory_format(self.problem.channels_last)
        x, weight = (
            torch.empty(shape, dtype=self.problem.dtype, device="cuda", memory_format=layout)
            for shape in (self.problem.shape, self.problem.weight)
        )
        tensors = x.normal_(generator=generator), weight.normal_(generator=generator)
        return {
            candidate: timer.device_microseconds(functools.partial(self._run, route, *tensors), 5)
            for candidate, route in self.offered.items()
        }

    def _run(self, route: Route, x: Tensor, weight: Tensor) -> None:
        """Without autograd, whose saved scratch tensors would confuse an enclosing checkpoint."""
        problem = self.problem
        x, weight, geometry = _arrange(x, weight, problem.geometry, route, self.setting)
        y = torch.convolution(x, weight, None, *geometry)
        pooled = *y.shape[:2], y.shape[2] // 2, y.shape[3] // 2
        layout = memory_format(route.channels_last)
        leaving = [torch.empty(pooled, dtype=y.dtype, device=y.device, memory_format=layout)]
        if any(problem.gradients):
            wanted = *problem.gradients, False
            grad_x, _, _ = torch.ops.aten.convolution_backward(
                y, x, weight, None, *geometry, wanted
            )
            leaving += [leaving[0], grad_x] if wanted[0] else leaving
        for each in leaving:
            _layout.convert(each, problem.channels_last, self.setting)


def _choose(x: Tensor, weight: Tensor, geometry: Geometry, setting: str) -> Route:
    if x.is_cuda and x.dtype == torch.float32 and not allows_tf32(True):
        # Other routes gain little without tensor cores, and cuDNN's float32 weight gradient of a
        # plain 5 x 5 convolution can be off by 1%.
        return Route(channels_last=not x.is_contiguous(), flipped=False)
    if _operator.is_traced(x) or x.numel() == 0:
        return routes(x.shape, weight.shape, geometry)[0]
    cudnn = torch.backends.cudnn
    switches = cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    problem = ConvolutionProblem(
        tuple(x.shape),
        tuple(weight.shape),
        geometry,
        x.dtype,
        not x.is_contiguous(),
        (_operator.wants_gradient(x), _operator.wants_gradient(weight)),
        f"{_cudnn_version()} {switches}",
    )
    route: Route = _dispatch.decide(problem, setting, x.get_device(), _RouteSearch).candidate.config
    return route


_cudnn_version = functools.cache(torch.backends.cudnn.version)


def convolve(x: Tensor, module: torch.nn.ConvTranspose2d, setting: str) -> Tensor:
    """The module's output for the dense x, without its bias, and in the layout that is fastest."""
    x = autocast(x)
    padding = tuple(map(int, module.padding))
    geometry = Geometry(
        module.stride, padding, module.dilation, True, module.output_padding, module.groups
    )
    weight = module.weight
    route = _choose(x, weight, geometry, setting)
    x, arranged, geometry = _arrange(x, weight, geometry, route, setting)
    # Unlike torch.convolution, these two are covered by autocast on every device.
    sizes = geometry.stride, geometry.padding
    if route.flipped:
        return torch.conv2d(x, arranged, None, *sizes, geometry.dilation)
    return torch.conv_transpose2d(x, arranged, None, *sizes, *geometry[4:], geometry.dilation)
