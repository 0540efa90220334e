"""A convolution, a bias or a BatchNorm in evaluation, any add and a ReLU, without gradients.

cuDNN can do all of it in one kernel, if the norm is folded into the weight. That is done afresh at
each call, because a weight can change without a trace.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._dispatch import dispatcher
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.folded_weight import Norm, fold
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry
from hybridops._ops.convolution.search import Contest, RouteSearch
from hybridops._ops.gemm.products import allows_tf32
from hybridops._ops.norm.batch_norm import batch_norm
from hybridops._ops.scale_shift.function import scale_shift


class Layer(NamedTuple):
    """A convolution of a channels-last x, with one group; and the norm or the bias after it."""

    x: Tensor
    weight: Tensor
    geometry: Geometry
    norm: Norm | Tensor


def apart(layer: Layer, shortcut: Layer | None = None, **ending: Any) -> Tensor:
    """`ending` has the options of the norm's op. The result of a `shortcut` is its residual."""
    if shortcut is not None:
        ending["residual"] = apart(shortcut)
    y = torch.conv2d(layer.x, layer.weight, None, *layer.geometry[:3])
    if isinstance(layer.norm, Tensor):
        return scale_shift(y, None, layer.norm, **ending)
    return batch_norm(y, *layer.norm[:4], False, 0.0, layer.norm[4], **ending)


def _terms(layer: Layer, other_bias: Tensor | None, setting: str) -> tuple[Tensor, Tensor]:
    """The weight and the bias. Only a norm can take in another layer's."""
    if isinstance(layer.norm, Tensor):
        return layer.weight, layer.norm.flatten().contiguous()
    return fold(layer.weight, layer.norm, other_bias, layer.x.dtype, setting)


def _folded(layer: Layer, shortcut: Layer | None, residual: Tensor | None, setting: str) -> Tensor:
    x, bias = layer.x, None
    if shortcut is not None:
        weight, bias = _terms(shortcut, None, setting)
        residual = torch.conv2d(shortcut.x, weight, None, *shortcut.geometry[:3])
    weight, bias = _terms(layer, bias, setting)
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *layer.geometry[:3], 1)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *layer.geometry[:3], 1)


class Route(NamedTuple):
    folded: bool

    def __str__(self) -> str:
        return "folded into one kernel" if self.folded else "convolution, then norm"


class _Search(RouteSearch):
    """cuDNN does not promise that its ReLU keeps NaN, so folding may only win after a trial."""

    def routes(self) -> list[Route]:
        return [Route(folded=False), Route(folded=True)]

    def elements(self) -> Iterable[int]:
        return map(math.prod, (*self.problem[:2], self.problem.result, self.problem.result))

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        """The values are small enough for the two routes to round alike."""
        problem = self.problem
        weight = normal(problem.weight).mul_(0.5 / math.prod(problem.weight[1:]) ** 0.5)
        values = normal((4, len(weight))).sigmoid().add(1).div(2).to(problem.norm)
        norm = values[0], values[1], values[2], values[3], 1e-5
        ending = norm if problem.norm else values[0].to(weight.dtype).view(-1, 1, 1)
        layer = Layer(normal(problem.shape), weight, problem.geometry, ending)
        spoilt = layer._replace(weight=torch.full_like(weight, torch.nan))
        residual = normal(problem.result) if problem.residual else None

        def run(route: Route, layer: Layer = layer) -> Tensor:
            if route.folded:
                return _folded(layer, None, residual, self.setting)
            return apart(layer, residual=residual, activation="relu")

        def fault(route: Route) -> str | None:
            return None if run(route, spoilt).isnan().all() else "its ReLU turns NaN into 0"

        return Contest(run, run(Route(folded=False)), fault)


def _folds(layer: Layer, has_residual: bool, setting: str) -> bool:
    (x, weight, geometry, norm), dtype = layer, layer.x.dtype
    enabled, _, deterministic = current = switches.current()
    # Torch does not hold the fused op to deterministic kernels.
    if deterministic or not (enabled and x.is_cuda and switches.version()):
        return False
    if dtype == torch.float32 and not allows_tf32(True):
        return False
    tensors = tuple(x.shape), tuple(weight.shape), geometry, dtype, True, (False, False)
    problem = ConvolutionProblem(*tensors, switches.version(), current, residual=has_residual)
    is_bias = isinstance(norm, Tensor)
    problem = problem._replace(biased=is_bias, norm=None if is_bias else norm[0].dtype)
    return bool(_Search.decide(problem, setting, x).folded)


def run(layer: Layer, shortcut: Layer | None, residual: Tensor | None) -> Tensor:
    """By the faster route."""
    setting = dispatcher.kernel_setting(layer.x)
    if setting and _folds(layer, shortcut is not None or residual is not None, setting):
        return _folded(layer, shortcut, residual, setting)
    return apart(layer, shortcut, residual=residual, activation="relu")
