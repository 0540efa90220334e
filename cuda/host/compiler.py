"""Turns one specialisation of a CUDA kernel into a Recipe for NVRTC.

A kernel is a class template with an `Arguments` struct and a static `run`. The entry point that is
generated here fills the struct by name, so the compiler checks every argument against it, and sees
an absent tensor as a null pointer that it can fold away. No header is needed but our own.
"""

import functools
import re
import struct

import torch

from hybridops._base import sources, store
from hybridops._base.plan import Binary, Kernel, Recipe
from hybridops.cuda.host import nvrtc

_FOLDER = sources.PACKAGE / "cuda"
_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "unsigned",
    torch.int64: "unsigned long long",
}


def version() -> str:
    return nvrtc.version()


@functools.cache
def _files(source: str) -> dict[bytes, bytes]:
    paths = sources.closure([_FOLDER / source / f"{source}.cu"])
    return {str(path.relative_to(_FOLDER)).encode(): path.read_bytes() for path in paths}


@functools.cache
def _files_digest(source: str) -> str:
    return store.digest(_files(source))


def _member(name: str, value: object) -> str:
    """A string is a value of the enumeration that is named after the member's last word.

    It may end in a number in brackets.
    """
    if isinstance(value, torch.dtype):
        return f"using {name} = {_TYPES[value]};"
    if isinstance(value, tuple):  # an array may not be empty
        return f"static constexpr int {name}[] = {{{', '.join(map(str, value or (0,)))}}};"
    literal = str(value).lower()
    if isinstance(value, str):
        word, _, option = value.rstrip(")").partition("(")
        literal = f"{name.split('_')[-1].capitalize()}::{word}"
        if option:
            literal = f"with_option({literal}, 0x{struct.pack('>f', float(option)).hex()})"
    return f"static constexpr auto {name} = {literal};"


def _place(parameter: str) -> str:
    return re.sub(r"_(\d+)$", r"[\1]", parameter)


def _entry_point(kernel: Kernel) -> str:
    members = (_member(*each) for each in (*kernel.constants, ("threads", kernel.threads)))
    signature = (f"{_TYPES[p.dtype]}{'*' * p.pointer} {p.name}" for p in kernel.parameters)
    return "\n".join(
        [
            f'#include "{kernel.source}/{kernel.source}.cu"',
            f"struct Chosen {{ {' '.join(members)}\n{kernel.text}\n}};",
            f"using Entry = kernels::{kernel.name}<Chosen>;",
            'extern "C" __global__ void',
            f"__launch_bounds__({kernel.threads}, {kernel.blocks_per_multiprocessor})",
            f"{kernel.name}({', '.join(signature)}) {{",
            "Entry::Arguments arguments{};",
            *(f"__builtin_assume({p.name} != nullptr);" for p in kernel.parameters if p.pointer),
            *(f"assign(arguments.{_place(p.name)}, {p.name});" for p in kernel.parameters),
            "await_previous_launch();",
            "" if ("admits_late", True) in kernel.constants else "admit_next_launch();",
            "Entry::run(arguments);",
            "}",
        ]
    )


def _nearest_known(architecture: int) -> int:
    return max(each for each in nvrtc.known_architectures() if each <= architecture)


def recipe(kernel: Kernel, architecture: int) -> Recipe:
    """A GPU that NVRTC does not know gets an earlier one's PTX, which the driver translates."""
    known = _nearest_known(architecture)
    target, form = ("sm", "CUBIN") if known == architecture else ("compute", "PTX")
    source = _entry_point(kernel)
    options = [f"--gpu-architecture={target}_{known}".encode(), b"-std=c++17", b"-default-device"]
    name = f"kernels/{store.digest(_files_digest(kernel.source), source, options, version())}"
    return Recipe(name, nvrtc.__name__, (source, _files(kernel.source), options, form))


def unpack(content: bytes, architecture: int) -> Binary:
    return Binary(content, starts_early=_nearest_known(architecture) >= 90)
