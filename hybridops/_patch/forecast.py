"""Guesses which problems a patched model's later layers will have, so that those compile ahead.

A norm is expected to have the options of an earlier one in the same place of the same kind of
block, and a depthwise convolution those of any earlier one. Each has its own channels, and what the
strides between them leave of the positions. A wrong guess only wastes a worker's time.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from hybridops._base.plan import Problem
from hybridops._dispatch import precompile
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem, Window
from hybridops._ops.depthwise2d.rules import has_fast_kernel
from hybridops._ops.norm.problem import NormProblem
from hybridops._runtime.executable import Tensors
from hybridops._runtime.torch_private import AnyBatchNorm

_MAX_PROBLEMS = 32
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d

_models = weakref.WeakValueDictionary[int, nn.Module]()


class _Layer(NamedTuple):
    """`area` is the share of the model's input positions that reach it."""

    module: Any
    role: tuple[object, ...]
    channels: int
    groups: int
    area: float


def _shrinkage(module: Any, rank: int) -> float:
    stride = module.stride
    cut = stride**rank if isinstance(stride, int) else math.prod(stride or (1,))
    return max(cut, 1) ** (-1 if isinstance(module, _TRANSPOSED) else 1)


def _layers(model: nn.Module) -> Iterator[_Layer]:
    """In the order in which they were made, which is mostly that in which they run."""
    roles: dict[int, tuple[object, ...]] = {}
    area, channels, rank = 1.0, 0, 2
    for module in model.modules():
        length = len(module) if isinstance(module, nn.Sequential) else 0
        for name, child in module.named_children():
            roles[id(child)] = type(module).__name__, length, name, type(child).__name__
        if isinstance(module, nn.Conv2d) and has_fast_kernel(module):
            yield _Layer(module, ("depthwise",), module.groups, module.groups, area)
        if isinstance(module, _CONVOLUTIONS + _TRANSPOSED):
            # One that does not take the last layer's output lies on a shortcut.
            if channels in (0, module.in_channels):
                area /= _shrinkage(module, rank)
            channels, rank = module.out_channels, len(module.kernel_size)
        elif isinstance(module, _POOLS):
            area /= _shrinkage(module, rank)
        elif isinstance(module, AnyBatchNorm):
            yield _Layer(module, roles.get(id(module), ()), module.num_features, 0, area)
        elif isinstance(module, nn.GroupNorm):
            sizes = module.num_channels, module.num_groups
            yield _Layer(module, roles.get(id(module), ()), *sizes, area)


def _like(problem: NormProblem | Depthwise2dProblem, layer: _Layer, share: float) -> Problem:
    """The problem of a layer with this share of its positions."""
    if isinstance(problem, NormProblem):
        spatial = math.ceil(problem.spatial * share)
        return problem._replace(channels=layer.channels, groups=layer.groups, spatial=spatial)
    conv = layer.module
    options = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
    down, across = (Window.centred(*each) for each in options)
    height, width = (math.ceil(n * share**0.5) for n in (problem.height, problem.width))
    return problem._replace(
        channels=layer.channels, height=height, width=width, down=down, across=across
    )


def _later_problems(problem: Problem, tensors: Tensors) -> list[Problem]:
    if not isinstance(problem, NormProblem | Depthwise2dProblem) or problem.direction != "forward":
        return []
    given = set(map(id, tensors))
    for model in tuple(_models.values()):
        layers = _layers(model)
        kind = nn.Conv2d if isinstance(problem, Depthwise2dProblem) else AnyBatchNorm | nn.GroupNorm
        own = (
            e
            for e in layers
            if isinstance(e.module, kind)
            and not given.isdisjoint(map(id, e.module.parameters(False)))
        )
        if current := next(own, None):
            alike = (each for each in layers if each.role == current.role and each.channels)
            found = dict.fromkeys(_like(problem, e, e.area / current.area) for e in alike)
            return [each for each in found if each != problem][:_MAX_PROBLEMS]
    return []


def follow(model: nn.Module) -> None:
    _models[id(model)] = model


precompile.FORECASTS.append(_later_problems)
