"""Calls cuBLASLt, with a handle of our own, so that torch's stays as it was.

`cuda.bindings` does not cover this library. cuda/gemm/plans.py has the values of its enumerations.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from types import ModuleType
from typing import Any

import torch

from hybridops.cuda.host import driver

# Each is a number and the bytes of its value.
Attributes = Sequence[tuple[int, bytes]]
# The type, the rows, the columns, and the attributes of a column-major matrix.
Layout = tuple[int, int, int, Attributes]

FLOAT32 = 0  # CUDA_R_32F
BIAS_POINTER = 8  # CUBLASLT_MATMUL_DESC_BIAS_POINTER
_PROPOSALS = 8


class Proposal(ctypes.Structure):
    """A cublasLtMatmulHeuristicResult_t. It starts with the algorithm, and so serves as one."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """Torch has loaded it already, so its name is enough to find it."""
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError as error:
        raise RuntimeError(str(error)) from error
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    library.cublasLtGetVersion.restype = c_size_t
    return library


def version() -> int:
    return int(_library().cublasLtGetVersion())


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        message = _library().cublasLtGetStatusString(status).decode()
        raise RuntimeError(f"cublasLt{name} failed: {message}")


def _set(kind: str, target: object, attributes: Attributes) -> None:
    for number, value in attributes:
        _call(f"{kind}SetAttribute", target, number, value, c_size_t(len(value)))


def _make(kind: str, attributes: Attributes, *arguments: object) -> c_void_p:
    """An object of the library's, by the name that its functions start with."""
    made = c_void_p()
    _call(f"{kind}Create", byref(made), *arguments)
    weakref.finalize(made, _call, f"{kind}Destroy", c_void_p(made.value)).atexit = False
    _set(kind, made, attributes)
    return made


@functools.cache
def _handle(index: int) -> c_void_p:
    handle = c_void_p()
    with driver.gpu(index).current():
        _call("Create", byref(handle))
    return handle


class Gemm:
    """D = epilogue(A B + C), where C has D's layout; and the library's algorithms for it."""

    def __init__(
        self,
        index: int,
        compute_type: int,
        operation: Attributes,
        preferences: Attributes,
        layouts: Sequence[Layout],
    ) -> None:
        self.gpu = driver.gpu(index)
        self.new_operation = functools.partial(
            _make, "MatmulDesc", operation, compute_type, FLOAT32
        )
        self._matrices = layouts
        a, b, d = self.layouts = self.new_layouts()
        wishes = _make("MatmulPreference", preferences)
        proposals, count = (Proposal * _PROPOSALS)(), c_int()
        with self.gpu.current(), driver.relaxed_capture():
            self.handle = _handle(index)
            self._question = self.handle, self.new_operation(), a, b, d, d
            answer = _PROPOSALS, proposals, byref(count)
            _call("MatmulAlgoGetHeuristic", *self._question, wishes, *answer)
        # The best guess comes first.
        self.proposals: list[Proposal] = proposals[: count.value]

    def new_layouts(self) -> list[c_void_p]:
        return [
            _make(
                "MatrixLayout", attributes, kind, c_uint64(rows), c_uint64(columns), c_int64(rows)
            )
            for kind, rows, columns, attributes in self._matrices
        ]

    def add_variant(self, rank: int, changes: Attributes, max_workspace_bytes: int) -> None:
        """Adds an algorithm that differs from another in these ways, if the library can run it."""
        variant, checked = Proposal.from_buffer_copy(self.proposals[rank]), Proposal()
        with self.gpu.current(), driver.relaxed_capture():
            try:
                _set("MatmulAlgoConfig", byref(variant), changes)
                _call("MatmulAlgoCheck", *self._question, byref(variant), byref(checked))
            except RuntimeError:
                return
        variant.workspace_bytes = checked.workspace_bytes
        if variant.workspace_bytes <= max_workspace_bytes:
            self.proposals.append(variant)


def attribute_of(proposal: Proposal, attribute: int) -> int:
    get = functools.partial(_call, "MatmulAlgoConfigGetAttribute", byref(proposal), attribute)
    size = c_size_t()
    get(None, c_size_t(0), byref(size))
    value = ctypes.create_string_buffer(size.value)
    get(value, size, byref(size))
    return int.from_bytes(value.raw, "little")


class Multiplier:
    """Runs one algorithm. Its operands are those of a GemmProblem, whose left factor is B."""

    def __init__(self, gemm: Gemm, proposal: Proposal) -> None:
        self._gemm, self._proposal = gemm, proposal
        # The bias's address is part of an operation.
        self._lock = threading.Lock()

    @functools.cached_property
    def _operation(self) -> c_void_p:
        return self._gemm.new_operation()

    def run(self, operands: Sequence[int], _: Sequence[float], workspace: int, stream: int) -> None:
        b, a, c, bias, d = operands
        gemm, (of_a, of_b, of_d) = self._gemm, self._gemm.layouts
        factors = byref(c_float(1)), c_void_p(a), of_a, c_void_p(b), of_b
        terms = byref(c_float(bool(c))), c_void_p(c or d), of_d, c_void_p(d), of_d
        room = c_void_p(workspace), c_size_t(self._proposal.workspace_bytes)
        manner = byref(self._proposal), *room, c_void_p(stream)
        with gemm.gpu.current(), self._lock:
            if bias:
                _set("MatmulDesc", self._operation, [(BIAS_POINTER, bytes(c_void_p(bias)))])
            _call("Matmul", gemm.handle, self._operation, *factors, *terms, *manner)

    def native(self, runtime: ModuleType, workspace_bytes: int = 0) -> Any:
        """The same, as a Runner of the host runtime. One for other sizes may need more room."""
        gemm, names = self._gemm, ("Matmul", "MatmulDescSetAttribute", "GetStatusString")
        functions = [
            ctypes.cast(getattr(_library(), f"cublasLt{name}"), c_void_p).value
            for name in (*names, "MatrixLayoutSetAttribute")
        ]
        objects = gemm.handle, gemm.new_operation(), *gemm.new_layouts()
        algorithm = [*self._proposal.algorithm], workspace_bytes or self._proposal.workspace_bytes
        addresses = [each.value for each in objects]
        return runtime.Product(gemm.gpu.index, functions, addresses, *algorithm, objects)
