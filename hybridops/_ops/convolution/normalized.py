"""A convolution, a BatchNorm in evaluation, any add and a ReLU, without gradients.

cuDNN can do all of it in one kernel, if the norm is folded into the weight. That is done afresh at
each call, because a weight can change without a trace.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base.plan import Operand
from hybridops._dispatch import dispatcher
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry
from hybridops._ops.fold.op import Norm, fold
from hybridops._ops.gemm.products import allows_tf32
from hybridops._ops.gemm.reference import TOLERANCE
from hybridops._ops.norm.batch_norm import batch_norm
from hybridops._runtime import override
from hybridops._runtime.backends import Candidate
from hybridops.tune import search, trial
from hybridops.tune.entry import Findings


class Layer(NamedTuple):
    """A convolution of a channels-last x, with one group and no bias; and the norm after it."""

    x: Tensor
    weight: Tensor
    geometry: Geometry
    norm: Norm


def result_shape(x: Any, weight: Any, geometry: Geometry) -> tuple[int, ...]:
    """From the shapes of these two."""
    axes = zip(x[2:], weight[2:], *geometry[:3], strict=True)
    plane = ((n + 2 * pad - gap * (taps - 1) - 1) // by + 1 for n, taps, by, pad, gap in axes)
    return x[0], weight[0], *plane


def apart(layer: Layer, shortcut: Layer | None = None, **ending: Any) -> Tensor:
    """`ending` has the options of the norm's op. The result of a `shortcut` is its residual."""
    if shortcut is not None:
        ending["residual"] = apart(shortcut)
    y = torch.conv2d(layer.x, layer.weight, None, *layer.geometry[:3])
    return batch_norm(y, *layer.norm[:4], False, 0.0, layer.norm[4], **ending)


def _folded(layer: Layer, shortcut: Layer | None, residual: Tensor | None, setting: str) -> Tensor:
    x, bias = layer.x, None
    if shortcut is not None:
        weight, bias = fold(shortcut.weight, shortcut.norm, None, x.dtype, setting)
        residual = torch.conv2d(shortcut.x, weight, None, *shortcut.geometry[:3])
    weight, bias = fold(layer.weight, layer.norm, bias, x.dtype, setting)
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *layer.geometry[:3], 1)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *layer.geometry[:3], 1)


class Route(NamedTuple):
    folded: bool

    def __str__(self) -> str:
        return "folded into one kernel" if self.folded else "convolution, then norm"


_APART, _FOLDED = (Candidate("cudnn", Route(each)) for each in (False, True))


class _Choice(NamedTuple):
    candidate: Candidate


class _RouteSearch(search.Search[ConvolutionProblem]):
    """cuDNN does not promise that its ReLU keeps NaN, so folding may only win after a trial."""

    def __init__(self, problem: ConvolutionProblem, setting: str, index: int) -> None:
        super().__init__(problem, setting, index)
        self.backends, self.likely = [setting], self.harmless([_APART, _FOLDED])
        self._result = result_shape(*problem[:3])

    def load(self, candidate: Candidate) -> _Choice:
        return _Choice(candidate)

    def scratch_bytes(self) -> int:
        shapes = *self.problem[:2], self._result, self._result
        return trial.scratch_bytes(Operand(self.problem.dtype, math.prod(each)) for each in shapes)

    def _scratch(self, seed: int) -> tuple[Layer, Tensor | None]:
        """The values are small enough for the two routes to round alike."""
        problem, generator = self.problem, torch.Generator("cuda").manual_seed(seed)
        last = torch.channels_last

        def normal(shape: tuple[int, ...], spread: float = 1.0) -> Tensor:
            values = torch.empty(shape, dtype=problem.dtype, device="cuda", memory_format=last)
            return values.normal_(0, spread, generator=generator)

        weight = normal(problem.weight, 0.5 / math.prod(problem.weight[1:]) ** 0.5)
        values = torch.empty(4, len(weight), dtype=problem.norm, device="cuda")
        mean, variance, gain, offset = values.uniform_(0.5, 1, generator=generator)
        norm = mean, variance, gain, offset, 1e-5
        layer = Layer(normal(problem.shape), weight, problem.geometry, norm)
        return layer, normal(self._result) if problem.residual else None

    def _run(self, candidate: Candidate, layer: Layer, residual: Tensor | None) -> Tensor:
        if candidate == _FOLDED:
            return _folded(layer, None, residual, self.setting)
        return apart(layer, residual=residual, activation="relu")

    def measure(self, level: str, hurried: bool, seed: int) -> Findings:
        layer, residual = self._scratch(seed)
        spoilt = layer._replace(weight=torch.full_like(layer.weight, torch.nan))
        calls = {c: functools.partial(self._run, c, layer, residual) for c in self.offered}
        with switches.set_to(*self.problem.switches), override.use_backend(self.setting):
            tolerance = max(trial.tolerance_for(self.problem.dtype), TOLERANCE)
            due = self._run(_APART, layer, residual).movedim(1, -1)
            expected = trial.Expectation(due, tolerance)

            def fault(candidate: Candidate) -> str | None:
                if not self._run(candidate, spoilt, residual).isnan().all():
                    return "its ReLU turns NaN into 0"
                is_right = expected.is_met_by(calls[candidate]().movedim(1, -1))
                return None if is_right else trial.WRONG

            return self.race(calls, fault, level, hurried)


def _folds(layer: Layer, has_residual: bool, setting: str) -> bool:
    (x, weight, geometry, norm), dtype = layer, layer.x.dtype
    enabled, _, deterministic = current = switches.current()
    # Torch does not hold the fused op to deterministic kernels.
    if deterministic or not (enabled and x.is_cuda and switches.version()):
        return False
    if dtype == torch.float32 and not allows_tf32(True):
        return False
    tensors = tuple(x.shape), tuple(weight.shape), geometry, dtype, True, (False, False)
    problem = ConvolutionProblem(*tensors, switches.version(), current, norm[0].dtype, has_residual)
    choice: _Choice = dispatcher.decide(problem, setting, x.get_device(), _RouteSearch)
    return choice.candidate == _FOLDED


def run(layer: Layer, shortcut: Layer | None, residual: Tensor | None) -> Tensor:
    """By the faster route."""
    setting = dispatcher.kernel_setting(layer.x)
    if setting and _folds(layer, shortcut is not None or residual is not None, setting):
        return _folded(layer, shortcut, residual, setting)
    return apart(layer, shortcut, residual=residual, activation="relu")
