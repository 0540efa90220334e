"""Describes a matrix product to cuBLASLt. Each algorithm that it proposes is a candidate."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybridops._ops.gemm.problem import GemmProblem
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Runnable, Tensors, aligned
from hybridops._runtime.replaying import replay, traced
from hybridops._runtime.replaying.resizable import NO_TENSOR
from hybridops._runtime.replaying.tracing import Tracer
from hybridops.cuda.host import cublas

# The names are those of cublasLt.h, and a test holds the values to it.
ENUMERATIONS = {
    "CUDA_R_32F": cublas.FLOAT32,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": 5,
    "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_DESC_TRANSB": 4,
    "CUBLASLT_MATMUL_DESC_EPILOGUE": 7,
    "CUBLASLT_MATMUL_DESC_BIAS_POINTER": cublas.BIAS_POINTER,
    "CUBLASLT_EPILOGUE_DEFAULT": 1,
    "CUBLASLT_EPILOGUE_RELU": 2,
    "CUBLASLT_EPILOGUE_BIAS": 4,
    "CUBLASLT_EPILOGUE_GELU": 32,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
    "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2,
    "CUBLASLT_ALGO_CONFIG_ID": 0,
    "CUBLASLT_ALGO_CONFIG_TILE_ID": 1,
    "CUBLASLT_ALGO_CONFIG_SPLITK_NUM": 2,
    "CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME": 3,
    "CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING": 4,
    "CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION": 5,
    "CUBLASLT_ALGO_CONFIG_STAGES_ID": 6,
    "CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID": 7,
    "CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID": 8,
}
_TYPES = {torch.float32: "CUDA_R_32F", torch.float16: "CUDA_R_16F", torch.bfloat16: "CUDA_R_16BF"}
_EPILOGUES = {"relu": "CUBLASLT_EPILOGUE_RELU", "gelu_tanh": "CUBLASLT_EPILOGUE_GELU"}
_MAX_WORKSPACE_BYTES = 32 << 20
_ALIGNMENT = 16
_SMALL_RESULT = 1 << 19
_SPLITS = 1, 2, 3, 4, 6, 8, 12, 16, 32


class Algorithm(NamedTuple):
    """The library's numbers for a `kernel`, which hold for one version of the library.

    So many `splits` of the depth are multiplied apart.
    """

    kernel: str
    splits: int
    version: int

    def __str__(self) -> str:
        return f"algorithm {self.kernel}" + (f", in {self.splits} parts" if self.splits > 1 else "")


version = functools.cache(cublas.version)


def _attribute(name: str, value: int | str, kind: str = "i") -> tuple[int, bytes]:
    number = ENUMERATIONS[value] if isinstance(value, str) else value
    return ENUMERATIONS[f"CUBLASLT_{name}"], struct.pack(kind, number)


def _matrices(problem: GemmProblem) -> tuple[tuple[torch.dtype, tuple[int, int], bool], ...]:
    """cuBLASLt is column-major, so it sees the transposed product: its A is our right factor."""
    rows, columns, depth = problem.rows, problem.columns, problem.depth
    left = (rows, depth) if problem.left_transposed else (depth, rows)
    right = (depth, columns) if problem.right_transposed else (columns, depth)
    return (
        (problem.dtype, right, False),
        (problem.dtype, left, problem.left_shared),
        (problem.output, (columns, rows), False),
    )


def _describe(problem: GemmProblem, index: int) -> cublas.Gemm:
    layouts, alignments = [], []
    for dtype, shape, shared in _matrices(problem):
        stride = 0 if shared or problem.batch == 1 else math.prod(shape)
        batching = [
            _attribute("MATRIX_LAYOUT_BATCH_COUNT", problem.batch),
            _attribute("MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", stride, "q"),
        ]
        layouts.append((ENUMERATIONS[_TYPES[dtype]], *shape, batching))
        alignments.append(math.gcd(_ALIGNMENT, shape[0] * dtype.itemsize))

    stages = ["CUBLASLT_EPILOGUE_BIAS"] * problem.bias
    stages += [_EPILOGUES[problem.activation]] if problem.activation else []
    epilogue = sum(ENUMERATIONS[each] for each in stages) or "CUBLASLT_EPILOGUE_DEFAULT"
    operation = [
        _attribute("MATMUL_DESC_TRANSA", f"CUBLAS_OP_{'NT'[problem.right_transposed]}"),
        _attribute("MATMUL_DESC_TRANSB", f"CUBLAS_OP_{'NT'[problem.left_transposed]}"),
        _attribute("MATMUL_DESC_EPILOGUE", epilogue),
        # The proposals depend on the bias's alignment; each run puts in the real address.
        _attribute("MATMUL_DESC_BIAS_POINTER", _ALIGNMENT * problem.bias, "Q"),
    ]
    preferences = [
        _attribute("MATMUL_PREF_MAX_WORKSPACE_BYTES", _MAX_WORKSPACE_BYTES, "Q"),
        # The other schemes add up split products in the output's dtype.
        _attribute("MATMUL_PREF_REDUCTION_SCHEME_MASK", "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"),
    ]
    for name, alignment in zip("ABCD", [*alignments, alignments[2]], strict=True):
        preferences.append(_attribute(f"MATMUL_PREF_MIN_ALIGNMENT_{name}_BYTES", alignment))
    compute = ENUMERATIONS["CUBLAS_COMPUTE_32F" + "_FAST_TF32" * problem.tf32]
    return cublas.Gemm(index, compute, operation, preferences, layouts)


class Product(Runnable):
    """The algorithm of this rank among the library's proposals."""

    def __init__(self, gemm: cublas.Gemm, rank: int, algorithm: Algorithm, index: int) -> None:
        self.candidate, self.device = Candidate("cublas", algorithm), torch.device("cuda", index)
        self._launcher = cublas.Multiplier(gemm, gemm.proposals[rank])
        self._bytes = gemm.proposals[rank].workspace_bytes

    def __call__(self, tensors: Tensors, scalars: Sequence[float] = ()) -> None:
        self._launch([None if each is None else aligned(each) for each in tensors], scalars)

    def add_to(self, tracer: Tracer, problem: GemmProblem, tensors: Tensors) -> None:
        """For the traced sizes of its bucket. Only a trial shows that a ReLU keeps NaN."""
        traced.fixed(problem._asdict() | problem.bucket())
        is_aligned = not any(each is not None and each.data_ptr() % _ALIGNMENT for each in tensors)
        if problem.batch != 1 or problem.activation == "relu" or not is_aligned:
            raise traced.Untraceable
        sizes = [(NO_TENSOR, size) for _, shape, _ in _matrices(problem) for size in shape]
        room = 2 * self._bytes  # no size of a bucket is twice another
        runner = self._launcher.native(replay.runtime(), room)
        tracer.launch_resizable(runner, tensors, sizes, (), room)


def _identities(gemm: cublas.Gemm) -> list[dict[str, int]]:
    prefix = "CUBLASLT_ALGO_CONFIG_"
    numbers = {n.removeprefix(prefix): v for n, v in ENUMERATIONS.items() if n.startswith(prefix)}
    return [
        {name: cublas.attribute_of(each, number) for name, number in numbers.items()}
        for each in gemm.proposals
    ]


def _add_splits(gemm: cublas.Gemm, problem: GemmProblem) -> None:
    """A small result fills the GPU only in parts, and the library proposes few ways to cut it."""
    if problem.batch * problem.rows * problem.columns > _SMALL_RESULT:
        return
    ranks: dict[str, int] = {}
    for rank, identity in enumerate(_identities(gemm)):
        ranks.setdefault(str(identity | {"SPLITK_NUM": 0, "REDUCTION_SCHEME": 0}), rank)
    for rank, splits in itertools.product(list(ranks.values())[:4], _SPLITS):
        if splits * 16 <= problem.depth:
            scheme = "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE" if splits > 1 else 0
            changes = [
                _attribute("ALGO_CONFIG_SPLITK_NUM", splits),
                _attribute("ALGO_CONFIG_REDUCTION_SCHEME", scheme),
            ]
            gemm.add_variant(rank, changes, _MAX_WORKSPACE_BYTES)


def products(problem: GemmProblem, index: int) -> list[Product]:
    """The library's own proposals come first."""
    gemm, found = _describe(problem, index), {}
    _add_splits(gemm, problem)
    for rank, identity in enumerate(_identities(gemm)):
        # This attribute is signed.
        (splits,) = struct.unpack("i", struct.pack("I", identity.pop("SPLITK_NUM")))
        algorithm = Algorithm(".".join(map(str, identity.values())), splits, version())
        if algorithm not in found:
            found[algorithm] = Product(gemm, rank, algorithm, index)
    return list(found.values())
