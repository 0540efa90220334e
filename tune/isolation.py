"""Keeps a trial that runs between a program's calls out of that program's way."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

import torch

from hybridops._runtime import backends, torch_private
from hybridops._runtime.replaying import recording

_Result = TypeVar("_Result")

# The GPUs on which torch's allocator still holds the memory of earlier trials.
_holding: set[int] = set()


def is_capturing(index: int = -1) -> bool:
    """Whether the current stream of this GPU is; by default, that of the current GPU."""
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def is_watched() -> bool:
    """Whether a tracer, a transform or our recorder would take a trial's ops for the program's."""
    return (
        recording.thread.recorder is not None
        or torch_private.count_dispatch_modes() > 0
        or torch_private.is_jit_tracing()
        or torch_private.in_func_transform()
    )


def is_any_capturing(index: int) -> bool:
    """This also sees another thread's `torch.cuda.graph`, on that class's usual stream."""
    if usual := torch.cuda.graph.default_capture_stream:
        with torch.cuda.stream(usual):
            if torch.cuda.is_current_stream_capturing():
                return True
    return is_capturing(index)


def may_wait(index: int) -> bool:
    """Whether the program allows a trial to wait for the GPU, and is not being profiled."""
    is_strict = torch_private.is_profiling() or torch.cuda.get_sync_debug_mode()
    return not (is_strict or is_any_capturing(index))


def _free_bytes(index: int) -> float:
    free, total = torch.cuda.mem_get_info(index)
    try:
        allowed = total * torch.cuda.get_per_process_memory_fraction(index)
        return min(free, allowed - torch.cuda.memory_reserved(index))
    except RuntimeError:  # an allocator that was plugged in keeps no such figures
        return free


def has_room(index: int, scratch_bytes: int) -> bool:
    """A trial leaves as much as it takes, for other threads, libraries and processes."""
    if _free_bytes(index) < 2 * scratch_bytes and index in _holding:
        give_back()
    return _free_bytes(index) >= 2 * scratch_bytes


def give_back() -> None:
    if _holding:
        _holding.clear()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def apart(index: int) -> Iterator[None]:
    """Torch's allocator keeps each stream's blocks apart, and frees idle ones when it is short.

    So on a stream of their own, trials neither split the program's blocks nor keep memory from it.
    """
    driver = backends.module("cuda", "host.driver")
    with torch.cuda.device(index), driver.relaxed_capture():
        stream = torch.cuda.ExternalStream(driver.private_stream(index, apart), index)
        torch.cuda.current_stream().synchronize()  # the program's work would spoil the times
        _holding.add(index)
        with torch.cuda.stream(stream):
            yield


class _Helper(threading.Thread):
    pass


def outside_any_pool(index: int, work: Callable[[], _Result]) -> _Result:
    """Waits while a thread of its own does the work, in this one's context and on its stream.

    A memory pool takes all that one thread allocates, and would keep a trial's scratch tensors.
    Torch does not tell whether this thread has one, as under `use_mem_pool` and in the warm-up
    for a CUDA graph.
    """
    if isinstance(threading.current_thread(), _Helper):
        return work()
    driver = backends.module("cuda", "host.driver")
    gpu, outcome = driver.gpu(index), futures.Future[_Result]()
    stream, context = torch.cuda.current_stream(index), gpu.context()

    def run() -> None:
        try:
            torch.cuda.set_stream(stream)
            # Autograd's own thread may be the one that waits.
            torch.autograd.set_multithreading_enabled(False)
            with gpu.within(context), driver.relaxed_capture():
                outcome.set_result(work())
        except BaseException as error:  # whoever waits must hear of it
            outcome.set_exception(error)

    _Helper(target=run, name="hybridops-trial").start()
    return outcome.result()
