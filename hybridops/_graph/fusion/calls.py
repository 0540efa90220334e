"""Which calls of a graph an expression can compute, and the instructions for one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs, settings, sizes
from hybridops._base.graphs import is_tensor, kind_of, value
from hybridops._graph.symbols import SYMBOLIC
from hybridops._ops.pointwise.expression import DTYPES, FLOATS, REDUCTIONS, computed_in
from hybridops._ops.pointwise.functions import FUNCTIONS, STEPS, TO_FLOAT8
from hybridops._ops.pointwise.values import Builder, NotExpressible, Value

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def allocate(shape: Sequence[int], order: Sequence[int], **options: Any) -> Tensor:
    return torch.empty_permuted(shape, [*order], **options)


def write(x: Tensor, target: Tensor) -> Tensor:
    return target.copy_(x)


def arguments_of(node: Node) -> list[Node]:
    """The nodes whose values it reads."""
    return node.all_input_nodes[:1] if kind_of(node) is write else node.all_input_nodes


def runs_kernels(device: torch.device) -> bool:
    """Beside a GPU, what a graph does on the host stays with PyTorch."""
    return device.type == "cuda" or (device.type == "cpu" and settings.interpreting())


def is_covered(node: Node, reads_empty: bool = False) -> bool:
    """Whether the kernels can read and write its tensors."""
    if not is_tensor(node) or not runs_kernels(value(node).device):
        return False
    tensors = [each for each in (node, *node.all_input_nodes) if is_tensor(each)]
    return all(
        each.meta.get("is_sized", True)
        and (tensor := value(each)).dtype in DTYPES
        and (tensor.device, tensor.layout, tensor.is_neg())
        == (value(node).device, torch.strided, False)
        and (0 not in map(sizes.formula, tensor.shape) or (reads_empty and each is not node))
        for each in tensors
    )


def is_constant(node: Node) -> bool:
    """Whether it is filled with a number that an expression can hold in its place."""
    if kind_of(node) is not graphs.filled:
        return False
    try:
        Builder(FUNCTIONS).number(node.args[2], value(node).dtype)
    except NotExpressible:
        return False
    return True


def is_step(node: Node) -> bool:
    """Whether one rounding of an argument can change it by a whole step."""
    is_cast = kind_of(node) in (graphs.cast, write) and not value(node).is_floating_point()
    return kind_of(node) in STEPS or is_cast or bool(node.kwargs.get("rounding_mode"))


@functools.cache
def _promoted(*operands: tuple[torch.dtype, int | None]) -> torch.dtype:
    """By the dtype and the rank of each. A number has no rank."""
    given: list[Any] = [
        (1.0 if dtype.is_floating_point else 1)
        if rank is None
        else torch.empty([0] * rank, dtype=dtype, device="meta")
        for dtype, rank in operands
    ]
    return torch.result_type(*given)


def _common_dtype(node: Node) -> torch.dtype | None:
    """What PyTorch casts its operands to."""

    def described(argument: Any) -> tuple[torch.dtype, int | None]:
        given = value(argument) if isinstance(argument, Node) else argument
        if isinstance(given, Tensor):
            return given.dtype, min(given.dim(), 1)
        return torch.float32 if isinstance(given, float | torch.SymFloat) else torch.int64, None

    if kind_of(node) in _COMPARISONS:
        return _promoted(*map(described, node.args))
    dtype: torch.dtype = value(node).dtype
    return None if dtype == torch.bool else dtype


def express(node: Node, builder: Builder, read: Callable[[Node], Value]) -> Value:
    """Its value, which is not yet rounded to 16 bits. For a reduction, what that takes in."""
    kind, dtype, args = kind_of(node), value(node).dtype, graphs.arguments(node)
    if kind in (graphs.cast, graphs.copy, write, *REDUCTIONS):
        x = read(source := node.all_input_nodes[0])
        if value(source).dtype == dtype:
            return x
        # A sum rounds its terms to its dtype first.
        return x.to(dtype if kind in REDUCTIONS else computed_in(dtype))
    if kind is graphs.pair:
        return read(args[0]).paired_with(read(args[1]))
    if kind in TO_FLOAT8.values():
        return builder.apply(kind.__name__, read(args[0]))
    common: Any = _common_dtype(node)

    def operand(argument: Any) -> Any:
        if is_tensor(argument):
            is_as_it_is = common in (None, value(argument).dtype)
            return read(argument) if is_as_it_is else read(argument).to(common)
        is_symbolic = isinstance(argument, (Node, *SYMBOLIC))
        if is_symbolic or (type(argument) in (int, float) and is_step(node) and kind != "round"):
            number = builder.number(argument, common or torch.bool)
            return number.to(common) if common and is_step(node) else number
        return argument

    is_by_number = kind == "div" and not node.kwargs and type(args[1]) in (int, float) and args[1]
    if is_by_number and value(node).is_cuda:  # where PyTorch multiplies
        with np.errstate(all="ignore"):
            kind, args = "mul", (args[0], float(1 / np.float32(args[1])))
    options = {name: operand(each) for name, each in node.kwargs.items()}
    return builder.apply(kind, *map(operand, args), **options).to(computed_in(dtype))


def _can_express(node: Node) -> bool:
    kind = kind_of(node)
    if kind in REDUCTIONS:
        return is_covered(node) and value(node).dtype in FLOATS
    own = graphs.cast, graphs.copy, graphs.pair, write, *TO_FLOAT8.values()
    if not ((kind in FUNCTIONS or kind in own) and is_covered(node)):
        return False
    is_whole_quotient = kind == "floor_divide" or node.kwargs.get("rounding_mode")
    if is_whole_quotient and value(node).dtype in (torch.bfloat16, torch.float16):
        return False  # stock rounds on the way, differently on each device
    builder = Builder(FUNCTIONS)
    try:
        express(node, builder, lambda each: builder.input(each, value(each).dtype))
    except NotExpressible:
        return False
    return True


def is_fusible(node: Node) -> bool:
    if "is_fusible" not in node.meta:
        node.meta["is_fusible"] = _can_express(node)
    return bool(node.meta["is_fusible"])


def is_elementwise(node: Node) -> bool:
    return is_fusible(node) and kind_of(node) not in REDUCTIONS
