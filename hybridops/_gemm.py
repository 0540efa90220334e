"""Matrix products on cuBLASLt, under every backend, with the algorithm that the tuner picks."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from hybridops import _backends, _dispatch, _norm
from hybridops._activations import activate
from hybridops._backends import Candidate
from hybridops._executable import Tensors
from hybridops._gemm_problem import GemmProblem
from hybridops._plan import Operand, describe_device
from hybridops.tune import cache, search

_log = logging.getLogger("hybridops")


@functools.cache
def _products(problem: GemmProblem, index: int) -> Sequence[search.Runnable]:
    """There are none without a GPU or the host runtime, or if cuBLASLt proposes no algorithm."""
    if index < 0 or _backends.runtime() is None:
        return ()
    from hybridops.cuda import gemm

    try:
        return gemm.products(problem, index)
    except RuntimeError as error:
        _log.info("cuBLASLt cannot run %s: %s", problem, error)
        return ()


class _Apart(NamedTuple):
    def __str__(self) -> str:
        return "product, then ReLU"


class _ProductThenRelu:
    def __init__(self, problem: GemmProblem, setting: str, index: int) -> None:
        self.candidate, self.device = Candidate("cublas", _Apart()), torch.device("cuda", index)
        self._plain, self._setting = problem._replace(activation=None), setting

    def __call__(self, tensors: Tensors, scalars: Sequence[float] = ()) -> None:
        _dispatch.decide(self._plain, self._setting, self.device.index, _AlgorithmSearch)(tensors)
        assert tensors[-1] is not None
        _norm.finish_product(tensors[-1].view(-1, self._plain.columns), None, "relu", self._setting)


class _AlgorithmSearch:
    """The ReLU of some algorithms turns NaN into 0, so one may only win after it has been tried."""

    def __init__(self, problem: GemmProblem, setting: str, index: int) -> None:
        self.problem, self.index = problem, index
        ways = list(_products(problem, index))
        if problem.activation == "relu":
            ways.insert(0, _ProductThenRelu(problem, setting, index))
        self.offered = {each.candidate: each for each in ways}

    def recall(self) -> search.Runnable | None:
        device = describe_device(self.index)
        winner = cache.load(self.problem, ["cublas"], device, list(self.offered))
        return None if winner is None else self.offered[winner]

    def guess(self) -> search.Runnable:
        return next(iter(self.offered.values()))

    def keeps_nan(self, way: search.Runnable) -> bool:
        def filled(operand: Operand) -> Tensor:
            value = torch.nan if operand.role == "input" else 0
            return torch.full((operand.elements,), value, dtype=operand.dtype, device=way.device)

        try:
            *inputs, result = (each and filled(each) for each in self.problem.operands().values())
            way((*inputs, result), ())
            return result is not None and bool(result.isnan().all())
        except torch.OutOfMemoryError:
            return False

    def tune(self) -> search.Runnable | None:
        ways = list(self.offered.values())
        if self.problem.activation == "relu":
            ways[1:] = filter(self.keeps_nan, ways[1:])
        if not (times := search.time_all(self.problem, ways)):
            return None
        cache.save(self.problem, ["cublas"], describe_device(self.index), times)
        return self.offered[min(times, key=times.__getitem__)]


def _dense(matrix: Tensor) -> tuple[Tensor, bool]:
    """The matrix as it lies in memory, and whether that is its transpose."""
    if not matrix.is_contiguous() and matrix.mT.is_contiguous():
        return matrix.mT, True
    return matrix.contiguous(), False


def matmul(
    left: Tensor,
    right: Tensor,
    tf32: bool,
    setting: str,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(left @ right + addend + bias). `right` may be a batch, and then `left` too."""
    shape, dtype = (*right.shape[:-2], left.shape[-2], right.shape[-1]), dtype or left.dtype
    if isinstance(left, FakeTensor):
        return left.new_empty(shape, dtype=dtype)

    sizes = shape[0] if right.dim() == 3 else 1, shape[-2], shape[-1], left.shape[-1]
    (first, left_transposed), (second, right_transposed) = _dense(left), _dense(right)
    layout = left_transposed, right_transposed, left.dim() < right.dim()
    epilogue = addend is not None, bias is not None, activation
    tf32 = tf32 and left.dtype == torch.float32
    problem = GemmProblem(*sizes, *layout, left.dtype, dtype, *epilogue, tf32)
    index = left.get_device()
    least = problem._replace(activation=None) if activation == "relu" else problem
    if not _products(least, index):
        # Torch's own cuBLAS calls stand in.
        with torch.autocast(left.device.type, enabled=False):
            result = left.to(dtype) @ right.to(dtype)
            for term in (addend, bias):
                result = result if term is None else result.add_(term)
            return activate(result, activation).contiguous()

    result = left.new_empty(shape, dtype=dtype)
    terms = (None if each is None else each.contiguous() for each in (addend, bias))
    _dispatch.decide(problem, setting, index, _AlgorithmSearch)((first, second, *terms, result))
    return result
