"""Compiles one specialisation of a CUDA kernel with NVRTC, through the disk cache.

A kernel is a class template with an `Arguments` struct and a static `run`. The entry point that is
generated here fills the struct by name, so the compiler checks every argument against it, and sees
an absent tensor as a null pointer that it can fold away. No header is needed but our own.
"""

import functools
import threading
from typing import Any

import torch
from cuda.bindings import nvrtc

from hybridops._base import sources, store
from hybridops._base.plan import BackendError, Binary, Kernel

_FOLDER = sources.PACKAGE / "cuda"
_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.uint8: "unsigned char",
    torch.int32: "unsigned",
    torch.int64: "unsigned long long",
}


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BackendError(f"{function.__name__} failed: {status.name}")
    return list(results)


@functools.cache
def version() -> str:
    return "NVRTC {}.{}".format(*_call(nvrtc.nvrtcVersion))


@functools.cache
def _files(source: str) -> dict[bytes, bytes]:
    paths = sources.closure([_FOLDER / source / f"{source}.cu"])
    return {str(path.relative_to(_FOLDER)).encode(): path.read_bytes() for path in paths}


@functools.cache
def _files_digest(source: str) -> str:
    return store.digest(_files(source))


def _member(name: str, value: object) -> str:
    """A string is a value of the enumeration that is named after the member's last word."""
    if isinstance(value, torch.dtype):
        return f"using {name} = {_TYPES[value]};"
    literal = (
        f"{name.split('_')[-1].capitalize()}::{value}"
        if isinstance(value, str)
        else str(value).lower()
    )
    return f"static constexpr auto {name} = {literal};"


def _entry_point(kernel: Kernel) -> str:
    members = (_member(*each) for each in (*kernel.constants, ("threads", kernel.threads)))
    signature = (f"{_TYPES[p.dtype]}{'*' * p.pointer} {p.name}" for p in kernel.parameters)
    return "\n".join(
        [
            f'#include "{kernel.source}/{kernel.source}.cu"',
            f"struct Chosen {{ {' '.join(members)} }};",
            f"using Entry = kernels::{kernel.name}<Chosen>;",
            'extern "C" __global__ void',
            f"__launch_bounds__({kernel.threads}, {kernel.blocks_per_multiprocessor})",
            f"{kernel.name}({', '.join(signature)}) {{",
            "Entry::Arguments arguments{};",
            *(f"__builtin_assume({p.name} != nullptr);" for p in kernel.parameters if p.pointer),
            *(f"assign(arguments.{p.name}, {p.name});" for p in kernel.parameters),
            "follow_previous_launch();",
            "Entry::run(arguments);",
            "}",
        ]
    )


def _compile(source: str, headers: dict[bytes, bytes], options: list[bytes], form: str) -> bytes:
    """`form` is CUBIN or PTX."""
    contents, names = list(headers.values()), list(headers)
    create = nvrtc.nvrtcCreateProgram
    (program,) = _call(create, source.encode(), b"entry.cu", len(names), contents, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(*_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise BackendError(f"NVRTC failed with {status.name}:\n{log[:-1].decode()}")
        image = bytes(*_call(getattr(nvrtc, f"nvrtcGet{form}Size"), program))
        _call(getattr(nvrtc, f"nvrtcGet{form}"), program, image)
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _known_architectures() -> list[int]:
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    return list(known)


def compile_kernel(kernel: Kernel, architecture: int, stop: threading.Event | None) -> Binary:
    """NVRTC cannot be stopped, but is quick, and lets other threads go on.

    A GPU that it does not know gets an earlier one's PTX, which the driver translates.
    """
    known = max(each for each in _known_architectures() if each <= architecture)
    target, form = ("sm", "CUBIN") if known == architecture else ("compute", "PTX")
    source = _entry_point(kernel)
    options = [f"--gpu-architecture={target}_{known}".encode(), b"-std=c++17", b"-default-device"]
    name = f"kernels/{store.digest(_files_digest(kernel.source), source, options, version())}"
    image = store.build_once(name, lambda: _compile(source, _files(kernel.source), options, form))
    return Binary(image, starts_early=known >= 90)
