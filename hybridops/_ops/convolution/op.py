"""The routes by which cuDNN can run a transposed convolution, and the choice among them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybridops._base.tensors import autocast, memory_format
from hybridops._dispatch import operators
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry, Sizes
from hybridops._ops.convolution.search import Contest, RouteSearch
from hybridops._ops.gemm.products import allows_tf32
from hybridops._ops.layout.op import convert


class Route(NamedTuple):
    """At stride 1, a plain convolution with `flipped` weights computes the same."""

    channels_last: bool
    flipped: bool

    def __str__(self) -> str:
        layout = "channels-last" if self.channels_last else "contiguous"
        return f"{layout}, {'flipped' if self.flipped else 'transposed'}"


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
    return convert(x, route.channels_last, setting), weight, geometry


class _Search(RouteSearch):
    """Times each route with the changes of layout that it brings."""

    def routes(self) -> list[Route]:
        return routes(*self.problem[:3])

    def elements(self) -> Iterable[int]:
        shape, weight, geometry = self.problem[:3]
        growth = math.prod(geometry.stride) * weight[1] * geometry.groups / shape[1]
        return (math.prod(shape), math.ceil(math.prod(shape) * growth), math.prod(weight)) * 2

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        x, weight = (normal(each, self.problem.channels_last) for each in self.problem[:2])
        stock = torch.convolution(x, weight, None, *self.problem.geometry)
        return Contest(lambda route: self._run(route, x, weight), stock)

    def _run(self, route: Route, x: Tensor, weight: Tensor) -> Tensor:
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
            convert(each, problem.channels_last, self.setting)
        return y


def _choose(x: Tensor, weight: Tensor, geometry: Geometry, setting: str) -> Route:
    if x.is_cuda and x.dtype == torch.float32 and not allows_tf32(True):
        # Other routes gain little without tensor cores, and cuDNN's float32 weight gradient of a
        # plain 5 x 5 convolution can be off by 1%.
        return Route(channels_last=not x.is_contiguous(), flipped=False)
    if operators.is_traced(x) or x.numel() == 0:
        return routes(x.shape, weight.shape, geometry)[0]
    problem = ConvolutionProblem(
        tuple(x.shape),
        tuple(weight.shape),
        geometry,
        x.dtype,
        not x.is_contiguous(),
        (operators.wants_gradient(x), operators.wants_gradient(weight)),
        switches.version(),
        switches.current(),
    )
    route: Route = _Search.decide(problem, setting, x)
    return route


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
