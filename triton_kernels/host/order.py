"""What Triton's compiler is asked for. This imports neither torch nor Triton."""

import struct
from typing import Any, NamedTuple

# What precedes a cubin: the bytes of shared memory, and the parameters that Triton has added.
HEADER = struct.Struct("<II")


class Type(NamedTuple):
    """A dtype of triton.language, by its name."""

    name: str


class Order(NamedTuple):
    """`wide` names the pointers that start on a 16-byte boundary.

    A kernel that takes arrays has a `module` of its own, with its entry point and any expression.
    """

    source: str
    name: str
    types: dict[str, str]
    wide: list[str]
    constants: list[tuple[str, Any]]
    options: dict[str, int]
    module: str = ""
