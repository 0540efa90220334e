"""Compiles one specialisation of a Triton kernel to a cubin, through the disk cache."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from hybridops._base import settings, store
from hybridops._base.plan import BackendError, Binary, Kernel, Launch, Step
from hybridops._base.sources import PACKAGE
from hybridops.triton_kernels.host import build

_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_REGISTERS_PER_MULTIPROCESSOR = 65536
_KNOWN_TO_EVERY_TRITON = 90
# An empty module stands in for the package, whose own would import torch.
_WORKER = """
import sys, types
_, file, package, *sys.path = sys.argv
sys.modules["hybridops"] = types.ModuleType("hybridops")
sys.modules["hybridops"].__path__ = [package]
from hybridops.triton_kernels.host import build
build.serve(file)
"""


def version() -> str:
    return f"Triton {triton.__version__}"


def knows(architecture: int) -> bool:
    """Triton's compiler ends the process if it is asked for a GPU that is newer than itself."""
    if architecture <= _KNOWN_TO_EVERY_TRITON:
        return True
    usage = subprocess.check_output([get_ptxas(architecture).path, "--help"], text=True)
    return f"'sm_{architecture}a'" in usage


@functools.cache
def _own_digest() -> str:
    return store.digest_files([Path(__file__), Path(build.__file__)])


def _order(kernel: Kernel) -> build.Order:
    # The host runtime passes arguments by position, where the interpreter would go by name.
    names = [each.name for each in kernel.parameters]
    if names != [n for n in build.function(kernel.source, kernel.name).arg_names if n in names]:
        raise BackendError(f"the arguments of {kernel.name} are not in its order: {names}")
    # Fused multiply-adds are not the default of every Triton.
    options = {"num_warps": kernel.threads // 32, "num_stages": 1, "enable_fp_fusion": True}
    resident_threads = kernel.threads * kernel.blocks_per_multiprocessor
    if kernel.blocks_per_multiprocessor > 1 and resident_threads > 256:
        options["maxnreg"] = _REGISTERS_PER_MULTIPROCESSOR // resident_threads // 8 * 8
    types = {each.name: "*" * each.pointer + _TYPES[each.dtype] for each in kernel.parameters}
    wide = [each.name for each in kernel.parameters if each.wide]
    constants = [
        (name, build.Type(str(v).removeprefix("torch.")) if isinstance(v, torch.dtype) else v)
        for name, v in (*kernel.constants, ("threads", kernel.threads))
    ]
    return build.Order(kernel.source, kernel.name, types, wide, constants, options)


def in_order(step: Step) -> Step:
    """Keeps the arguments that the kernel takes, in the order in which it takes them."""
    taken = build.function(step.source, step.name).arg_names
    return step._replace(arguments={n: step.arguments[n] for n in taken if n in step.arguments})


def as_merge(step: Step) -> Step:
    """A program takes the items of a CUDA block, with four partials for each of its threads."""
    constants = dict(step.constants)
    helpers = constants.pop("helpers")
    constants |= {"items": step.threads // helpers, "chunk": 4 * helpers}
    return in_order(step._replace(constants=constants))


def _build_apart(order: build.Order, architecture: int, stop: threading.Event) -> bytes | str:
    """In a process of its own, the compiler holds no lock of ours, and can be stopped or crash."""
    with tempfile.TemporaryDirectory(prefix="hybridops-", ignore_cleanup_errors=True) as folder:
        file, result = Path(folder, "order"), Path(folder, "order.result")
        file.write_bytes(pickle.dumps((order, architecture)))
        worker = subprocess.Popen(
            [sys.executable, "-c", _WORKER, file, PACKAGE, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TRITON_CACHE_DIR": folder, "TMPDIR": folder},
            start_new_session=True,
        )
        while worker.poll() is None:
            if stop.wait(0.02):
                os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()
                return "it was stopped"
        if not (answer := result.read_bytes()):
            return f"its process ended with status {worker.returncode}"
        built: bytes | str = pickle.loads(answer)
        return built


def _compile(kernel: Kernel, architecture: int, stop: threading.Event | None) -> bytes:
    built = None
    # Where no process can be started, this one does the work.
    with contextlib.suppress(OSError):
        if stop is not None and sys.executable:
            built = _build_apart(_order(kernel), architecture, stop)
    built = built or build.build(_order(kernel), architecture)
    if isinstance(built, str):
        raise BackendError(f"Triton could not compile {kernel.name}: {built}")
    return built


def compile_kernel(kernel: Kernel, architecture: int, stop: threading.Event | None) -> Binary:
    # Triton's key covers the kernel's source, and that of everything which it calls.
    sources = build.function(kernel.source, kernel.name).cache_key, _own_digest()
    name = f"kernels/{store.digest(sources, kernel, architecture, version())}"
    stored = store.build_once(name, lambda: _compile(kernel, architecture, stop))
    return Binary(stored[build.HEADER.size :], *build.HEADER.unpack_from(stored))


@contextlib.contextmanager
def _quiet_interpreter() -> Iterator[None]:
    """NumPy warns of the overflows that a GPU passes over in silence."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def launch(launch: Launch, values: Sequence[object]) -> None:
    """Launches through Triton itself, not through the host runtime."""
    order = _order(launch.kernel)
    passed = {
        name: value.detach() if isinstance(value, torch.Tensor) else value
        for name, value in zip(order.types, values, strict=True)
    }
    options = order.options | {"launch_cooperative_grid": launch.cooperative}
    function = build.function(order.source, order.name)
    with _quiet_interpreter() if settings.interpreting() else contextlib.nullcontext():
        try:
            function[(launch.blocks,)](**passed, **order.fixed_arguments(), **options)
        except triton.TritonError as error:
            raise BackendError(f"Triton could not run {order.name}: {error}") from error
