"""Matrix products on cuBLASLt, under every backend, with the algorithm that the tuner picks."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from hybridops import _backends, _dispatch
from hybridops._activations import activate
from hybridops._gemm_problem import GemmProblem
from hybridops._plan import BackendError, describe_device
from hybridops.tune import cache, search

_log = logging.getLogger("hybridops")


class _AlgorithmSearch:
    """The backend setting has no bearing on it, so all settings share one winner."""

    def __init__(self, problem: GemmProblem, setting: str, index: int) -> None:
        from hybridops.cuda import gemm

        self.problem, self.index = problem, index
        self.offered = {each.candidate: each for each in gemm.products(problem, index)}
        if not self.offered:
            raise BackendError(f"cuBLASLt has no algorithm for {problem}")

    def recall(self) -> Any:
        device = describe_device(self.index)
        winner = cache.load(self.problem, ["cublas"], device, list(self.offered))
        return winner and self.offered[winner]

    def guess(self) -> Any:
        return next(iter(self.offered.values()))

    def tune(self) -> Any:
        times = search.time_all(self.problem, list(self.offered.values()))
        if not times:
            return None
        cache.save(self.problem, ["cublas"], describe_device(self.index), times)
        return self.offered[min(times, key=times.__getitem__)]


@functools.cache
def _has_cublas() -> bool:
    """Without it, torch's own cuBLAS calls stand in."""
    from hybridops.cuda import gemm

    try:
        return _backends.runtime() is not None and gemm.version() > 0
    except RuntimeError as error:
        _log.info("matrix products go through torch: %s", error)
        return False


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
    if not left.is_cuda or not _has_cublas():
        with torch.autocast(left.device.type, enabled=False):
            result = left.to(dtype) @ right.to(dtype)
            for term in (addend, bias):
                result = result if term is None else result.add_(term)
            return activate(result, activation).contiguous()

    result = left.new_empty(shape, dtype=dtype)
    sizes = shape[0] if right.dim() == 3 else 1, shape[-2], shape[-1], left.shape[-1]
    (left, left_transposed), (right, right_transposed) = _dense(left), _dense(right)
    layout = left_transposed, right_transposed, left.dim() < right.dim()
    epilogue = addend is not None, bias is not None, activation
    tf32 = tf32 and left.dtype == torch.float32
    problem = GemmProblem(*sizes, *layout, left.dtype, dtype, *epilogue, tf32)
    terms = (None if each is None else each.contiguous() for each in (addend, bias))
    product = _dispatch.decide(problem, setting, left.get_device(), _AlgorithmSearch)
    product((left, right, *terms, result))
    return result
