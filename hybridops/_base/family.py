"""What a family of ops declares about itself. hybridops/_ops/registry.py lists the families."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridops._base.patterns import Lowering, Pattern
from hybridops._base.workload import Builder, Option, Workload


@dataclass(frozen=True)
class Family:
    """Its `name` is that of its folder under hybridops/_ops, cuda and triton_kernels."""

    name: str
    # The class of its problems.
    problem: Any
    # `expected(problem, inputs, **scalars)` gives the outputs that a trial checks, in the order of
    # memory. It may first change the inputs, so that no rounding can flip a result.
    expected: Callable[..., dict[str, Any]] | None = None
    # The least that a trial allows, relative to a value. Dtypes may ask for more.
    tolerance: float = 0.0
    # The share of a result's values that may miss that all the same.
    outliers: float = 0.0
    # `fallback(problem, tensors, scalars)` does a kernel's work with PyTorch's ops. Under `auto`,
    # it runs while the kernel compiles, and if no kernel passes its trial.
    fallback: Callable[..., None] | None = None
    # `backward(problem)` gives the problems that a forward one's gradient will likely have. They
    # are compiled while the forward pass goes on.
    backward: Callable[[Any], Iterable[Any]] = lambda _: ()
    # Its public ops by name, and those of their options that no other family has.
    ops: Mapping[str, Builder] = field(default_factory=dict)
    options: Mapping[str, Option] = field(default_factory=dict)
    # What a graph gives to its ops: before autograd, and in the graph of both directions.
    lowerings: Sequence[Lowering] = ()
    patterns: Sequence[Pattern] = ()
    # The kinds of call that take any strides, and keep a channels-last layout: the functions behind
    # its ops, and those of ATen's ops that its patterns look for.
    any_strides: Sequence[Callable[..., Any] | str] = ()
    # Those of these functions that read their x in place, if `gap_of` finds it a slice.
    read_slices: Sequence[Callable[..., Any]] = ()
    # For the benchmark and the shipped tables.
    workloads: Sequence[Workload] = ()
    # Small calls of its ops, as lines of a workload file. The contract suite runs over these.
    samples: Sequence[str] = ()
    # Whether a library does the work, whose time is set by arithmetic and not by memory.
    is_library: bool = False


FAMILIES: dict[str, Family] = {}


def family_of(problem: object) -> str:
    return next(name for name, each in FAMILIES.items() if type(problem) is each.problem)
