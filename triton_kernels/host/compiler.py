"""Turns one specialisation of a Triton kernel into a Recipe for its cubin.

It reads Triton's version and its kernels' parameters from their sources. So a process whose
kernels come from the cache, or from a worker, is spared the import of Triton.
"""

import ast
import functools
import importlib.util
import re
import subprocess
from pathlib import Path

import torch

from hybridops._base import sources, store
from hybridops._base.plan import BackendError, Binary, Kernel, Recipe, Step
from hybridops.triton_kernels.host.order import HEADER, Order, Type

_FOLDER = sources.PACKAGE / "triton_kernels"
_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_REGISTERS_PER_MULTIPROCESSOR = 65536
_KNOWN_TO_EVERY_TRITON = 90


@functools.cache
def version() -> str:
    spec = importlib.util.find_spec("triton")
    text = Path(spec.origin).read_text() if spec and spec.origin else ""
    if not (found := re.search(r"^__version__ = .(.+).$", text, re.MULTILINE)):
        raise BackendError("Triton is not installed")
    return f"Triton {found[1]}"


def knows(architecture: int) -> bool:
    """Triton's compiler ends the process if it is asked for a GPU that is newer than itself."""
    if architecture <= _KNOWN_TO_EVERY_TRITON:
        return True
    from triton.backends.nvidia.compiler import get_ptxas

    usage = subprocess.check_output([get_ptxas(architecture).path, "--help"], text=True)
    return f"'sm_{architecture}a'" in usage


@functools.cache
def _files_digest(source: str) -> str:
    builder = _FOLDER / "host/build.py"
    return store.digest_files(sources.closure([*(_FOLDER / source).glob("*.py"), builder]))


@functools.cache
def _parameters(source: str) -> dict[str, list[str]]:
    """Those of each function in a family's folder."""
    files = (ast.parse(each.read_bytes()) for each in (_FOLDER / source).glob("*.py"))
    functions = (each for file in files for each in file.body if isinstance(each, ast.FunctionDef))
    return {each.name: [argument.arg for argument in each.args.args] for each in functions}


def _module(kernel: Kernel) -> str:
    """Any printed `evaluate`, and an entry point that gathers the arrays among the parameters."""
    names = [each.name for each in kernel.parameters]

    def argument(name: str) -> str:
        items = "".join(f"{each}, " for each in names if re.fullmatch(rf"{name}_\d+", each))
        return (
            name
            if name in (*names, "evaluate", "config")
            else f"({items})"
            if items or kernel.text
            else "None"
        )

    arguments = ", ".join(map(argument, _parameters(kernel.source)[kernel.name]))
    return "\n".join(
        [
            kernel.text or "import triton\nimport triton.language as tl",
            f"from hybridops.triton_kernels.{kernel.source}.kernels import {kernel.name} as run",
            "@triton.jit",
            f"def {kernel.name}({', '.join(names)}, config: tl.constexpr):",
            f"    run({arguments})\n",
        ]
    )


def order_of(kernel: Kernel) -> Order:
    # A launch passes arguments by position, where the interpreter would go by name.
    names = [each.name for each in kernel.parameters]
    has_arrays = any(name.endswith("_0") for name in names)
    taken = names if has_arrays else _parameters(kernel.source)[kernel.name]
    if names != [name for name in taken if name in names]:
        raise BackendError(f"the arguments of {kernel.name} are not in its order: {names}")
    # Fused multiply-adds are not the default of every Triton. Printed text keeps denormals.
    options = {
        "num_warps": kernel.threads // 32,
        "num_stages": 1,
        "enable_fp_fusion": ("rounds_products", True) not in kernel.constants,
        "enable_reflect_ftz": not kernel.text,
    }
    resident_threads = kernel.threads * kernel.blocks_per_multiprocessor
    if kernel.blocks_per_multiprocessor > 1 and resident_threads > 256:
        options["maxnreg"] = _REGISTERS_PER_MULTIPROCESSOR // resident_threads // 8 * 8
    types = {each.name: "*" * each.pointer + _TYPES[each.dtype] for each in kernel.parameters}
    wide = [each.name for each in kernel.parameters if each.wide]
    constants = [
        (name, Type(str(v).removeprefix("torch.")) if isinstance(v, torch.dtype) else v)
        for name, v in (*kernel.constants, ("threads", kernel.threads))
    ]
    module = _module(kernel) if has_arrays else ""
    return Order(kernel.source, kernel.name, types, wide, constants, options, module)


def in_order(step: Step) -> Step:
    """Keeps the arguments that the kernel takes, in the order in which it takes them."""
    taken = _parameters(step.source)[step.name]
    return step._replace(arguments={n: step.arguments[n] for n in taken if n in step.arguments})


def as_merge(step: Step) -> Step:
    """A program takes the items of a CUDA block, with four partials for each of its threads."""
    constants = dict(step.constants)
    helpers = constants.pop("helpers")
    constants |= {"items": step.threads // helpers, "chunk": 4 * helpers}
    return in_order(step._replace(constants=constants))


def recipe(kernel: Kernel, architecture: int) -> Recipe:
    order = order_of(kernel)
    name = store.digest(_files_digest(kernel.source), order, architecture, version())
    return Recipe(f"kernels/{name}", f"{__package__}.build", (order, architecture))


def unpack(content: bytes, architecture: int) -> Binary:
    return Binary(content[HEADER.size :], *HEADER.unpack_from(content))
