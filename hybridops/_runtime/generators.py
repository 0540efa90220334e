"""Reserves random numbers from torch's generator of a GPU, as its own kernels do."""

import ctypes
import functools
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hybridops._runtime import torch_private

_lock = threading.Lock()


class Reservation(NamedTuple):
    """A captured one `is_indirect`: each replay puts a seed and an offset at these addresses."""

    seed: int
    offset: int
    skipped: int
    is_indirect: bool


class _PhiloxCudaState(ctypes.Structure):
    _fields_ = (
        *((each, ctypes.c_uint64) for each in Reservation._fields[:3]),
        ("is_indirect", ctypes.c_bool),
    )


@functools.cache
def _philox_cuda_state() -> Any:
    library = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    signature = ctypes.PYFUNCTYPE(_PhiloxCudaState, ctypes.c_void_p, ctypes.c_uint64)
    return signature(("_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm", library))


def _before_philox_state(generator: Any, index: int, count: int) -> Reservation:
    """An older torch has the state of a capture only in C++."""
    with torch.cuda.device(index):
        if torch.cuda.is_current_stream_capturing():
            found = _philox_cuda_state()(torch_private.address_of(generator), count)
            return Reservation(*(getattr(found, each) for each in Reservation._fields))
        with _lock:
            generator.set_offset((offset := generator.get_offset()) + count)
    return Reservation(generator.initial_seed(), offset, 0, False)


def reserve(index: int, count: int) -> Reservation:
    """So many numbers of each stream."""
    generator: Any = torch.cuda.default_generators[index]
    if not hasattr(generator, "philox_state"):
        return _before_philox_state(generator, index, count)
    with torch.cuda.device(index):
        state = generator.philox_state(count)
    seed, offset, skipped = (x.data_ptr() if x.is_cuda else x.item() % 2**64 for x in state)
    return Reservation(seed, offset, skipped, state[0].is_cuda)
