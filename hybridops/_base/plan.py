"""What the ops, the backends and the tuner say to each other. All of it is plain data."""

import functools
import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

_Item = TypeVar("_Item")

# A kernel both reads and writes an operand that is updated.
Role = Literal["input", "output", "updated"]


class BackendError(RuntimeError):
    """A backend cannot run this call, or cannot run at all."""


class Operand(NamedTuple):
    """A buffer that a plan is given, with any gaps. A `wide` one starts on a 16-byte boundary."""

    dtype: torch.dtype
    elements: int
    role: Role = "input"
    wide: bool = False


class Tunable(Protocol):
    """A hashable description of work, for which the tuner finds and stores a winner."""

    def bucket(self) -> dict[str, Any]:
        """Fields to replace or to add. Those that are then equal share a winner."""

    def _asdict(self) -> dict[str, Any]: ...


class Problem(Tunable, Protocol):
    """One direction of one op. Equal problems can share a plan."""

    def operands(self) -> dict[str, Operand | None]:
        """The tensors that a call passes, in order; None for those that it leaves out."""


def scalars_of(problem: Problem) -> tuple[str, ...]:
    """The names of the floats that a call passes, in order. Most problems have none."""
    return getattr(problem, "scalars", ())


class Config(Protocol):
    """One way for a backend to run a problem. Its values are those that JSON has."""

    def _asdict(self) -> dict[str, Any]: ...


class Device(NamedTuple):
    """The properties of a GPU that plans depend on."""

    name: str
    architecture: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int

    @property
    def concurrent(self) -> bool:
        """Whether blocks run side by side. Triton's interpreter takes them one at a time."""
        return self.architecture > 0


INTERPRETER = Device("Triton interpreter", 0, 2, 0, 1 << 20)


@functools.cache
def describe_device(index: int) -> Device:
    """The GPU with this index; for the CPU's index of -1, the interpreter."""
    if index < 0:
        return INTERPRETER
    found = torch.cuda.get_device_properties(index)
    return Device(
        found.name,
        found.major * 10 + found.minor,
        found.multi_processor_count,
        found.shared_memory_per_multiprocessor,
        found.L2_cache_size,
    )


def torch_device(index: int) -> torch.device:
    return torch.device("cuda", index) if index >= 0 else torch.device("cpu")


class Parameter(NamedTuple):
    name: str
    dtype: torch.dtype
    pointer: bool = False
    wide: bool = False


class Kernel(NamedTuple):
    """One specialisation of a kernel: all that its compiler needs, and no size of a problem.

    `text` is the part of its source that was printed. Parameters whose names end in _0, _1 and so
    on reach it as one array.
    """

    backend: str
    source: str
    name: str
    parameters: tuple[Parameter, ...]
    constants: tuple[tuple[str, Any], ...]
    threads: int
    blocks_per_multiprocessor: int = 1
    text: str = ""


class Recipe(NamedTuple):
    """A file of the cache, and the module whose `build` makes its content from these arguments.

    That module imports no torch, so that a worker can run it.
    """

    name: str
    builder: str
    arguments: tuple[Any, ...]

    def build(self) -> bytes:
        try:
            return bytes(importlib.import_module(self.builder).build(*self.arguments))
        except Exception as error:  # each compiler has exceptions of its own
            raise BackendError(str(error)) from error


class Binary(NamedTuple):
    """A compiled kernel. It takes the Kernel's parameters, then `null_parameters` null pointers.

    For a GPU that is newer than the compiler, `cubin` holds PTX.

    One that `starts_early` waits by itself for the launch before it, so the stream need not.
    """

    cubin: bytes
    shared_bytes: int = 0
    null_parameters: int = 0
    starts_early: bool = False


@dataclass(frozen=True)
class Launch:
    """An argument is an integer, or the name of an operand, a scalar or a workspace."""

    kernel: Kernel
    blocks: int
    arguments: tuple[str | int, ...]
    shared_bytes: int = 0
    cooperative: bool = False
    cluster: int = 1


# A launch's argument at run time: the place of one of the call's words, and a number to add to it.
# The words are 0, the workspace's address, the operands' addresses, and the bits of the scalars.
Argument = tuple[int, int]


class Workspace(NamedTuple):
    dtype: torch.dtype
    elements: int
    zeroed: bool = False


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    workspaces: Mapping[str, Workspace] = field(default_factory=dict)


class Step(NamedTuple):
    """A launch whose arguments are still untyped, and may name buffers that are not there."""

    source: str
    name: str
    blocks: int
    threads: int
    constants: dict[str, Any]
    arguments: dict[str, str | int]
    blocks_per_multiprocessor: int = 1
    shared_bytes: int = 0
    cooperative: bool = False
    cluster: int = 1
    text: str = ""


def by_name(*names: str) -> dict[str, str | int]:
    return {name: name for name in names}


def assemble(
    backend: str,
    problem: Problem,
    steps: Iterable[Step],
    workspaces: Mapping[str, Workspace],
    points: int = 0,
) -> Plan:
    """Types each step's arguments, and drops those that name a buffer which is not there.

    The kernels may count so many `points`, if that is more than any buffer has elements.
    """
    buffers = {name: found for name, found in problem.operands().items() if found}
    buffers |= {name: Operand(*space[:2], wide=True) for name, space in workspaces.items()}
    index = _index_type(max(points, *(buffer.elements for buffer in buffers.values())))
    launches = []
    for step in steps:
        bound: dict[Parameter, str | int] = {}
        for name, value in step.arguments.items():
            if not isinstance(value, str):
                bound[Parameter(name, index)] = value
            elif value in scalars_of(problem):
                bound[Parameter(name, torch.float32)] = value
            elif buffer := buffers.get(value):
                bound[Parameter(name, buffer.dtype, pointer=True, wide=buffer.wide)] = value
        constants = (*step.constants.items(), ("Index", index))
        shape = step.threads, step.blocks_per_multiprocessor, step.text
        kernel = Kernel(backend, step.source, step.name, tuple(bound), constants, *shape)
        manner = step.shared_bytes, step.cooperative, step.cluster
        launches.append(Launch(kernel, step.blocks, tuple(bound.values()), *manner))
    return Plan(tuple(launches), workspaces)


def _index_type(elements: int) -> torch.dtype:
    """The margin lets a tile overhang the end of a tensor without wrapping round."""
    return torch.int32 if elements < 2**31 - 2**24 else torch.int64


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return divide_up(number, multiple) * multiple


def distinct(items: Iterable[_Item]) -> list[_Item]:
    """Each once, in their order. They may hold traced sizes, which cannot be hashed."""
    found: list[_Item] = []
    for each in items:
        if each not in found:
            found.append(each)
    return found


def widest_in(size: int, most: int) -> int:
    """The greatest power of two, up to `most`, that divides the size."""
    while size % most:
        most //= 2
    return most


def power_of_two_above(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def coarsely(**sizes: int) -> dict[str, Any]:
    """The sizes of a bucket."""
    return {name: power_of_two_above(size) for name, size in sizes.items()}


def power_of_two_below(number: int) -> int:
    """The greatest power of two that is at most `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)
