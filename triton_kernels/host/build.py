"""Calls Triton's compiler. This imports no torch, so that a process of its own starts quickly.

A kernel takes its compile-time choices as the attributes of one constexpr argument, `config`, and
None for each tensor that is absent.
"""

import hashlib
import importlib
import pickle
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.runtime.cache
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# The bytes of shared memory, and the number of parameters that Triton has added.
HEADER = struct.Struct("<II")


class Type(NamedTuple):
    """A dtype of triton.language, by its name."""

    name: str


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


class Order(NamedTuple):
    """`wide` names the pointers that start on a 16-byte boundary."""

    source: str
    name: str
    types: dict[str, str]
    wide: list[str]
    constants: list[tuple[str, Any]]
    options: dict[str, int]

    def fixed_arguments(self) -> dict[str, object]:
        absent = (n for n in function(self.source, self.name).arg_names if n not in self.types)
        return dict.fromkeys(absent) | {"config": Constants(self.constants)}


def function(source: str, name: str) -> Any:
    return getattr(importlib.import_module(f"hybridops.triton_kernels.{source}.kernels"), name)


def build(order: Order, architecture: int) -> bytes | str:
    """A HEADER and the cubin; or else what went wrong."""
    kernel = function(order.source, order.name)
    signature = dict.fromkeys(kernel.arg_names, "constexpr") | order.types
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in order.wide}
    source = ASTSource(kernel, signature, order.fixed_arguments(), attributes)
    try:
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), order.options)
    except Exception as error:  # Triton's passes and tools each raise their own kind
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return str(cause)
    # Triton appends pointers to scratch memory, which these kernels do not use.
    declared = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0].count(".param")
    header = HEADER.pack(compiled.metadata.shared, declared - len(order.types))
    return header + bytes(compiled.asm["cubin"])


def serve(file: str) -> None:
    """The file has the arguments of `build`. The result's file exists once the work has begun."""
    with open(file, "rb") as stream:
        arguments = pickle.load(stream)
    with open(file + ".result", "wb") as stream:
        # Triton's own cache is thrown away here, so hashing its 400 MB library would be in vain.
        triton.runtime.cache.triton_key = lambda: ""
        pickle.dump(build(*arguments), stream)
