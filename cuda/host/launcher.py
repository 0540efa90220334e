"""Describes a plan's launches to the driver, and launches them from Python.

The host runtime launches from the same description: runtime.cpp copies it. Only there may the
blocks and the zeroed words depend on the call.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from cuda.bindings import driver

from hybridops._base.plan import Argument, Launch
from hybridops.cuda.host.driver import Function, call, check, configuration

_ATTRIBUTES, _RESULTS = driver.CUlaunchAttributeID, driver.CUresult
# A cooperative launch or a cluster asks for more of the GPU at once than this context has.
_REFUSALS = (
    _RESULTS.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    _RESULTS.CUDA_ERROR_INVALID_CLUSTER_SIZE,
    _RESULTS.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
    _RESULTS.CUDA_ERROR_NOT_SUPPORTED,
)


def _attributes(launch: Launch, starts_early: bool) -> list[Any]:
    def add(kind: Any) -> Any:
        found.append(driver.CUlaunchAttribute())
        found[-1].id = kind
        return found[-1].value

    found: list[Any] = []
    if launch.cluster > 1:
        size = add(_ATTRIBUTES.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    if launch.cooperative:
        add(_ATTRIBUTES.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1
    elif starts_early:
        early = add(_ATTRIBUTES.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        early.programmaticStreamSerializationAllowed = 1
    return found


class Loaded:
    """A launch as the driver takes it, but for the stream and the words of the call."""

    def __init__(
        self,
        function: Function,
        launch: Launch,
        shared_bytes: int,
        starts_early: bool,
        blocks: Argument,
        arguments: Sequence[Argument],
    ) -> None:
        self.gpu, self.blocks, self.arguments = function.gpu, blocks, arguments
        self.kernel = driver.CUfunction(int(function.kernel))
        self.config = configuration(blocks[1], launch.kernel.threads, shared_bytes)
        attributes = _attributes(launch, starts_early)
        self.config.attrs, self.config.numAttrs = attributes, len(attributes)
        self.refusals = _REFUSALS if launch.cooperative or launch.cluster > 1 else ()
        # The driver reads as many bytes of a value as the kernel declares: here, the low ones.
        self._layout = struct.Struct(f"{len(arguments)}Q")
        self._values = ctypes.create_string_buffer(self._layout.size)
        first = ctypes.addressof(self._values)
        addresses = range(first, first + self._layout.size, 8)
        self._pointers = (ctypes.c_void_p * len(arguments))(*addresses)

    def enqueue(self, words: Sequence[int], stream: int) -> Any:
        self._layout.pack_into(self._values, 0, *[words[i] + n for i, n in self.arguments])
        self.config.hStream = stream
        return driver.cuLaunchKernelEx(
            self.config, self.kernel, ctypes.addressof(self._pointers), 0
        )[0]


class Launcher:
    """The first `zeroed_words` 32-bit words of the workspace are cleared before each run.

    If the driver refuses the first launch, `fallback(operands, scalars)` does the work.
    """

    def __init__(
        self, launches: Sequence[Loaded], zeroed_words: Argument, fallback: Callable[..., None]
    ) -> None:
        self._launches, self._zeroed_words, self._fallback = launches, zeroed_words, fallback
        self._gpu, self._lock = launches[0].gpu, threading.Lock()

    def run(
        self, operands: Sequence[int], scalars: Sequence[float], workspace: int, stream: int
    ) -> None:
        if not self._gpu.is_current():
            with self._gpu.current():
                return self.run(operands, scalars, workspace, stream)
        bits = memoryview(bytes((ctypes.c_float * len(scalars))(*scalars))).cast("I")
        words = 0, workspace, *operands, *bits
        if zeroed := self._zeroed_words[1]:
            call(driver.cuMemsetD32Async, workspace, 0, zeroed, stream)
        for launch in self._launches:
            with self._lock:
                status = launch.enqueue(words, stream)
            if launch is self._launches[0] and status in launch.refusals:
                return self._fallback(operands, scalars)
            check(status, "cuLaunchKernelEx")

    def native(self, runtime: ModuleType) -> Any:
        """The same, as a Runner of the host runtime."""
        launches = [
            (int(e.kernel), e.config.getPtr(), e.blocks, e.arguments) for e in self._launches
        ]
        refusals = list(map(int, self._launches[0].refusals))
        return runtime.Plan(self._gpu.index, launches, self._zeroed_words, refusals, self._fallback)
