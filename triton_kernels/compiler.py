"""Compiles one specialisation of a Triton kernel to a cubin, through the disk cache.

A kernel takes its compile-time choices as the attributes of one constexpr argument, `config`, and
None for each tensor that is absent.
"""

import contextlib
import functools
import importlib
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hybridops import _settings, _store
from hybridops._plan import BackendError, Binary, Kernel, Launch, Step

_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_REGISTERS_PER_MULTIPROCESSOR = 65536
_HEADER = struct.Struct("<II")


class Constants:
    """Triton names and caches a specialisation by the repr of its constants."""

    def __init__(self, kernel: Kernel) -> None:
        self._constants = (*kernel.constants, ("threads", kernel.threads))
        for name, value in self._constants:
            if isinstance(value, torch.dtype):
                value = getattr(triton.language, str(value).removeprefix("torch."))
            setattr(self, name, triton.language.constexpr(value))

    def __repr__(self) -> str:
        return f"config_{_store.digest(self._constants)}"

    def __hash__(self) -> int:
        return hash(self._constants)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._constants == other._constants


def version() -> str:
    return f"Triton {triton.__version__}"


@functools.cache
def _own_digest() -> str:
    return _store.digest_files([Path(__file__)])


def _function(kernel: Kernel | Step) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{kernel.source}_kernels"), kernel.name)


def _fixed_arguments(kernel: Kernel) -> dict[str, object]:
    passed = {parameter.name for parameter in kernel.parameters}
    absent = (name for name in _function(kernel).arg_names if name not in passed)
    return dict.fromkeys(absent) | {"config": Constants(kernel)}


def _options(kernel: Kernel) -> dict[str, int]:
    options = {"num_warps": kernel.threads // 32, "num_stages": 1}
    resident_threads = kernel.threads * kernel.blocks_per_multiprocessor
    if kernel.blocks_per_multiprocessor > 1 and resident_threads > 256:
        options["maxnreg"] = _REGISTERS_PER_MULTIPROCESSOR // resident_threads // 8 * 8
    return options


def in_order(step: Step) -> Step:
    """Keeps the arguments that the kernel takes, in the order in which it takes them."""
    names = (name for name in _function(step).arg_names if name in step.arguments)
    return step._replace(arguments={name: step.arguments[name] for name in names})


def _compile(kernel: Kernel, architecture: int) -> bytes:
    function = _function(kernel)
    signature = dict.fromkeys(function.arg_names, "constexpr")
    attributes = {}
    for parameter in kernel.parameters:
        signature[parameter.name] = "*" * parameter.pointer + _TYPES[parameter.dtype]
        if parameter.wide:
            attributes[(function.arg_names.index(parameter.name),)] = [["tt.divisibility", 16]]
    source = ASTSource(function, signature, _fixed_arguments(kernel), attributes)
    try:
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), _options(kernel))
    except Exception as error:  # Triton's passes and tools each raise their own kind
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BackendError(f"Triton could not compile {kernel.name}: {cause}") from error
    # Triton appends pointers to scratch memory, which these kernels do not use.
    declared = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0].count(".param")
    header = _HEADER.pack(compiled.metadata.shared, declared - len(kernel.parameters))
    return header + bytes(compiled.asm["cubin"])


def compile_kernel(kernel: Kernel, architecture: int) -> Binary:
    # Triton's key covers the kernel's source, and that of everything which it calls.
    sources = _function(kernel).cache_key, _own_digest()
    name = f"kernels/{_store.digest(sources, kernel, architecture, version())}"
    stored = _store.build_once(name, lambda: _compile(kernel, architecture))
    return Binary(stored[_HEADER.size :], *_HEADER.unpack_from(stored))


@contextlib.contextmanager
def _quiet_interpreter() -> Iterator[None]:
    """NumPy warns of the overflows that a GPU passes over in silence."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def launch(launch: Launch, values: Sequence[object]) -> None:
    """Launches through Triton itself, not through the host runtime."""
    kernel = launch.kernel
    passed = {
        parameter.name: value.detach() if isinstance(value, torch.Tensor) else value
        for parameter, value in zip(kernel.parameters, values, strict=True)
    }
    options = _options(kernel) | {"launch_cooperative_grid": launch.cooperative}
    with _quiet_interpreter() if _settings.interpreting() else contextlib.nullcontext():
        _function(kernel)[(launch.blocks,)](**passed, **_fixed_arguments(kernel), **options)
