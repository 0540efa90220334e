"""Calls Triton's compiler. This imports no torch, so that a worker starts quickly.

A kernel takes its compile-time choices as the attributes of one constexpr argument, `config`, and
None for each tensor that is absent.
"""

import functools
import hashlib
import importlib
import linecache
import sys
from collections.abc import Iterable
from typing import Any

import triton
import triton.runtime.cache
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hybridops.triton_kernels.host.order import HEADER, Order, Type

# A worker throws Triton's own cache away, so hashing its 400 MB library would be in vain.
if "torch" not in sys.modules:
    triton.runtime.cache.triton_key = lambda: ""


class Constants:
    """Triton names and caches a specialisation by the repr of its constants."""

    def __init__(self, constants: Iterable[tuple[str, Any]]) -> None:
        self._constants = tuple(constants)
        for name, value in self._constants:
            if isinstance(value, Type):
                value = getattr(triton.language, value.name)
            setattr(self, name, triton.language.constexpr(value))

    def __repr__(self) -> str:
        return f"config_{hashlib.sha256(repr(self._constants).encode()).hexdigest()[:32]}"

    def __hash__(self) -> int:
        return hash(self._constants)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._constants == other._constants


@functools.lru_cache(maxsize=1024)
def _printed(source: str) -> dict[str, Any]:
    """Triton reads a function's source back, and finds this one's in Python's cache of lines."""
    name = f"printed_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    members = {"__name__": name}
    exec(compile(source, name, "exec"), members)
    return members


def function(order: Order) -> Any:
    if order.module:
        return _printed(order.module)[order.name]
    module = importlib.import_module(f"hybridops.triton_kernels.{order.source}.kernels")
    return getattr(module, order.name)


def fixed_arguments(order: Order) -> dict[str, object]:
    absent = (name for name in function(order).arg_names if name not in order.types)
    return dict.fromkeys(absent) | {"config": Constants(order.constants)}


def build(order: Order, architecture: int) -> bytes:
    """A HEADER and the cubin."""
    kernel = function(order)
    signature = dict.fromkeys(kernel.arg_names, "constexpr") | order.types
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in order.wide}
    source = ASTSource(kernel, signature, fixed_arguments(order), attributes)
    try:
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), order.options)
    except Exception as error:  # Triton's passes and tools each raise their own kind
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise RuntimeError(f"Triton could not compile {order.name}: {cause}") from error
    # Triton appends pointers to scratch memory, which these kernels do not use.
    declared = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0].count(".param")
    header = HEADER.pack(compiled.metadata.shared, declared - len(order.types))
    return header + bytes(compiled.asm["cubin"])
