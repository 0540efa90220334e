"""Matrix products on cuBLASLt, under every backend, with the algorithm that the tuner picks."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base import log
from hybridops._base.activations import activate
from hybridops._base.plan import Operand, torch_device
from hybridops._dispatch import dispatcher
from hybridops._ops.gemm import padding
from hybridops._ops.gemm.problem import GemmProblem
from hybridops._ops.scale_shift.op import finish_product
from hybridops._runtime import backends
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Runnable, Tensors
from hybridops._runtime.replaying import replay
from hybridops._runtime.replaying.traced import mapped, value_of
from hybridops._runtime.torch_private import constant, is_fake
from hybridops.tune import search, trial
from hybridops.tune.entry import Findings, Json, describe, nearest

# cuBLASLt counts in 32 bits.
_MOST = 1 << 31


def _cublas() -> ModuleType:
    return backends.module("cuda", "gemm.plans")


@functools.lru_cache(maxsize=1024)
def _products(problem: GemmProblem, index: int) -> Sequence[Runnable]:
    """There are none without a GPU, or if cuBLASLt proposes no algorithm."""
    if index < 0:
        return ()
    found: Sequence[Runnable]
    try:
        found, cause = _cublas().products(problem, index), "it proposes no algorithm"
    except RuntimeError as error:
        found, cause = [], str(error)
    if not found:
        log.once(f"{describe(problem)} cannot run on cuBLASLt: {cause}")
    return found


class _Apart(NamedTuple):
    def __str__(self) -> str:
        return "product, then ReLU"


class _ProductThenRelu(Runnable):
    def __init__(self, problem: GemmProblem, setting: str, index: int) -> None:
        self.candidate, self.device = Candidate("cublas", _Apart()), torch.device("cuda", index)
        self._plain, self._setting = problem._replace(activation=None), setting

    def __call__(self, tensors: Tensors, scalars: Sequence[float] = ()) -> None:
        dispatcher.decide(self._plain, self._setting, self.device.index, _AlgorithmSearch)(tensors)
        assert tensors[-1] is not None
        finish_product(tensors[-1].view(-1, self._plain.columns), None, "relu", self._setting)


def _kernel_of(config: Json) -> tuple[object, ...]:
    """A product in parts ends in another kernel, with an epilogue of its own."""
    return config.get("kernel"), config.get("version"), config.get("splits") in (0, 1)


class _AlgorithmSearch(search.Search[GemmProblem]):
    """The ReLU of some algorithms turns NaN into 0, so one may only win after it has been tried."""

    def __init__(self, problem: GemmProblem, setting: str, index: int) -> None:
        super().__init__(problem, setting, index)
        ways = list(_products(problem, index))
        if problem.activation == "relu":
            ways.insert(0, _ProductThenRelu(problem, setting, index))
        self._ways = {each.candidate: each for each in ways}
        self.backends, self.likely = [f"cublas {_cublas().version()}"], self.harmless(self._ways)

    def load(self, candidate: Candidate) -> Runnable:
        return self._ways[candidate]

    def scratch_bytes(self) -> int:
        return trial.scratch_bytes(self.problem.operands().values())

    def adapt(self, timed: Sequence[Json]) -> Candidate:
        """Only a kernel that has passed its trial; the proposals for another size may lack all."""
        for each in timed:
            wanted = _kernel_of(each["config"])
            if same := [c for c in self.offered if _kernel_of(c.config._asdict()) == wanted]:
                return nearest(each, same) or same[0]
        return self.offered[0]

    def _drops_nan(self, way: Runnable) -> bool:
        def filled(operand: Operand) -> Tensor:
            value = torch.nan if operand.role == "input" else 0
            return torch.full((operand.elements,), value, dtype=operand.dtype, device=way.device)

        *inputs, result = (each and filled(each) for each in self.problem.operands().values())
        way((*inputs, result), ())
        return result is None or not result.isnan().all()

    def measure(self, level: str, hurried: bool, seed: int) -> Findings:
        def fault(candidate: Candidate) -> str | None:
            way = self._ways[candidate]
            if self.problem.activation == "relu" and self._drops_nan(way):
                return "its ReLU turns NaN into 0"
            return bench.fault(way)

        # Torch keeps a workspace for each stream. Made later, it would pin a freed scratch block.
        torch.cuda.current_blas_handle()
        bench = trial.Bench(self.problem, torch_device(self.index), seed)
        # The one that needs other problems tuned first comes last, in case time runs out.
        order = sorted(self.offered, key=lambda each: isinstance(each.config, _Apart))
        calls = {each: bench.call(self._ways[each]) for each in order}
        return self.race(calls, fault, level, hurried)


def _dense(matrix: Tensor) -> tuple[Tensor, bool]:
    """The matrix as it lies in memory, and whether that is its transpose."""
    if padding.is_turned(matrix):
        return matrix.mT, True
    return matrix.contiguous(), False


def compose(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        terms = [each for each in (addend, bias) if each is not None]
        if terms and right.dim() == 2:  # which rounds only once
            result = torch.addmm(terms.pop(), left.to(dtype), right.to(dtype))
        else:
            result = left.to(dtype) @ right.to(dtype)
        for term in terms:
            result.add_(term)
        return activate(result, activation).contiguous()


def matmul(
    left: Tensor,
    right: Tensor,
    tf32: bool,
    setting: str,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    into: Tensor | None = None,
    has_gaps: bool = False,
) -> Tensor:
    """activation(left @ right + addend + bias). `right` may be a batch, and then `left` too.

    It may be written `into` a contiguous tensor on a 16-byte boundary, such as the addend. A
    result that `has_gaps` may be a slice of longer rows.
    """
    shape, dtype = (*right.shape[:-2], left.shape[-2], right.shape[-1]), dtype or left.dtype
    if is_fake(left):
        return left.new_empty(shape, dtype=dtype)
    may_pad = right.dim() == 2 and addend is into is None and (tf32 or left.itemsize == 2)
    if may_pad and (whole := padding.sizes_for(left, right, has_gaps)):
        plain = functools.partial(
            matmul, tf32=tf32, setting=setting, activation=activation, dtype=dtype
        )
        return padding.multiply(plain, left, right, whole, has_gaps, setting, bias, dtype)

    sizes = shape[0] if right.dim() == 3 else 1, shape[-2], shape[-1], left.shape[-1]
    (first, left_transposed), (second, right_transposed) = _dense(left), _dense(right)
    layout = left_transposed, right_transposed, left.dim() < right.dim()
    epilogue = addend is not None, bias is not None, activation
    tf32 = tf32 and left.dtype == torch.float32
    problem = GemmProblem(*sizes, *layout, left.dtype, dtype, *epilogue, tf32)
    index = left.get_device()
    least = problem._replace(activation=None) if activation == "relu" else problem
    if not _products(mapped(value_of, least), index):
        log.once("torch's own matrix product stands in for cuBLASLt")
        found = compose(left, right, addend, bias, activation, dtype)
        return found if into is None else into.copy_(found)

    result = left.new_empty(shape, dtype=dtype) if into is None else into
    terms = (None if each is None else each.contiguous() for each in (addend, bias))
    dispatcher.run_found(problem, setting, _AlgorithmSearch, (first, second, *terms, result))
    return result


@constant
def allows_tf32(convolution: bool) -> bool:
    """Torch's switch for convolutions, or that for matrix products."""
    backends: Any = torch.backends
    switch = backends.cudnn.conv if convolution else backends.cuda.matmul
    return bool(switch.fp32_precision == "tf32")


def _by_torch(
    left: Tensor, right: Tensor, dtype: Any = None, addend: Any = None, bias: Any = None
) -> Tensor:
    if (term := bias if addend is None else addend) is not None:
        return torch.addmm(term, left, right)
    return torch.mm(left, right, dtype) if dtype else torch.mm(left, right)


def product(
    left: Tensor,
    right: Tensor,
    *,
    setting: str,
    is_convolution: bool = False,
    varies: bool = False,
    has_gaps: bool = False,
    **ending: Any,
) -> Tensor:
    """For a graph. `ending` has the options of `matmul`.

    If a size `varies` and no tape can be traced, each would cost a search among the algorithms.
    """
    if varies and (replay.runtime() is None or torch.are_deterministic_algorithms_enabled()):
        return _by_torch(left, right, **ending)
    counts = left.numel(), right.numel(), left.shape[0] * right.shape[1]
    if 0 in counts or any(each >= _MOST for each in counts):
        return compose(left, right, **ending)
    return matmul(left, right, allows_tf32(is_convolution), setting, has_gaps=has_gaps, **ending)
