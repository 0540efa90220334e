"""The NVIDIA driver, through `cuda.bindings`: contexts, streams and loaded kernels."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def check(status: Any, name: str) -> None:
    if status:
        _, message = driver.cuGetErrorString(status)
        raise RuntimeError(f"{name} failed: {(message or b'unknown error').decode()}")


def call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    check(status, function.__name__)
    return results[0] if results else None


class Gpu:
    """A device, and the context that torch uses for it by default."""

    def __init__(self, index: int) -> None:
        self.index, self.device = index, call(driver.cuDeviceGet, index)
        self._primary = call(driver.cuDevicePrimaryCtxRetain, self.device)
        self._handle = int(self._primary)

    def is_current(self) -> bool:
        """Any context of the device will do: a green one confines the work to its part."""
        current = int(call(driver.cuCtxGetCurrent))
        if current == self._handle:
            return True
        return current != 0 and int(call(driver.cuCtxGetDevice)) == int(self.device)

    def context(self) -> Any:
        """The one in which this thread's work for the device runs."""
        return call(driver.cuCtxGetCurrent) if self.is_current() else self._primary

    @contextlib.contextmanager
    def within(self, context: Any) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def current(self) -> contextlib.AbstractContextManager[None]:
        """The calling thread may have another device current or, if autograd made it, none."""
        return contextlib.nullcontext() if self.is_current() else self.within(self._primary)


gpu = functools.cache(Gpu)


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and wait, without harm to a graph that is being captured."""
    before = call(driver.cuThreadExchangeStreamCaptureMode, _RELAXED)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(before)


def restart_broken_capture(stream: int) -> bool:
    """If a call has made the stream's capture invalid, an empty one takes its place."""
    status = call(driver.cuStreamIsCapturing, stream)
    if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        return False
    driver.cuStreamEndCapture(stream)
    call(driver.cuStreamBeginCapture, stream, _RELAXED)
    return True


def is_capture_empty(stream: int) -> bool:
    status, *_, last_nodes = driver.cuStreamGetCaptureInfo(stream)
    check(status, "cuStreamGetCaptureInfo")
    return not last_nodes


def allocation_of(index: int, address: int) -> int | None:
    """A number that no other allocation of this process has. None if the address is not in one."""
    with gpu(index).current():
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        status, number = driver.cuPointerGetAttribute(attribute, address)
    return None if status else int(number)


_streams: dict[tuple[int, object], int] = {}


def private_stream(index: int, purpose: object) -> int:
    """One for each purpose and context. Torch would hand out its own streams again."""
    with gpu(index).current():
        key = int(call(driver.cuCtxGetCurrent)), purpose
        if key not in _streams:
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            _streams[key] = int(call(driver.cuStreamCreate, int(flags)))
    return _streams[key]


class Function:
    """A kernel for any context of one device, from a cubin or from PTX.

    It is never unloaded, because a CUDA graph may outlive its plan.
    """

    def __init__(self, image: bytes, name: str, index: int) -> None:
        self.gpu, attributes = gpu(index), driver.CUfunction_attribute
        most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        with self.gpu.current():
            library = call(driver.cuLibraryLoadData, image, None, None, 0, None, None, 0)
            self.kernel = call(driver.cuLibraryGetKernel, library, name.encode())
            where = self.kernel, self.gpu.device
            fixed = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            spare = call(driver.cuDeviceGetAttribute, most, self.gpu.device)
            spare -= call(driver.cuKernelGetAttribute, fixed, *where)
            dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuKernelSetAttribute, dynamic, spare, *where)

    def _ask(self, question: Any, *arguments: object) -> int:
        with self.gpu.current():
            return int(call(question, call(driver.cuKernelGetFunction, self.kernel), *arguments))

    def blocks_per_multiprocessor(self, threads: int, shared_bytes: int) -> int:
        return self._ask(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, threads, shared_bytes)

    def largest_cluster(self, blocks: int, threads: int, shared_bytes: int) -> int:
        config = configuration(blocks, threads, shared_bytes)
        return self._ask(driver.cuOccupancyMaxPotentialClusterSize, config)


def configuration(blocks: int, threads: int, shared_bytes: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    return config
