"""Matrix products that cuBLASLt can end with a step of the graph, at no cost.

a = cast(mm(g, x), float32)     ->    a = product(g, x, dtype=float32)
b = mm(g, w) + other                  b = product(g, w, addend=other)
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, kind_of, only_user, value
from hybridops._base.patterns import Call, Found, Pattern
from hybridops._ops.common.patterns import is_like, is_readable
from hybridops._ops.gemm import products

# In elements of the result. For less, a separate pass costs no more than a launch.
_LEAST = 1 << 18
# In multiplications.
_LEAST_TUNED = 1 << 28


def insert_product(
    place: Node,
    left: Any,
    right: Any,
    *,
    function: Callable[..., Any] = products.product,
    result: torch.dtype | None = None,
    **ending: Any,
) -> Node:
    """`result` is the dtype that another `function` gives."""
    shape = value(left).shape[0], value(right).shape[1]
    like = value(left).new_empty(shape, dtype=result or ending.get("dtype", value(left).dtype))
    if like.is_cuda and not sizes.are_fixed(*value(left).shape, *value(right).shape):
        ending["varies"] = True
    made = insert(place, function, left, right, like=like, setting="auto", **ending)
    made.meta["multiplies"] = True
    return made


def is_large(node: Node) -> bool:
    return sizes.example_count(value(node)) >= _LEAST


def is_suited(mm: Node) -> bool:
    """The alignment of rows in memory decides among cuBLASLt's kernels, so it must not change."""
    if mm.target not in (aten.mm.default, aten.addmm.default) or mm.kwargs:
        return False
    strides = (step for each in (mm, *mm.args) for step in value(each).stride())
    return sizes.are_fixed(*strides) and is_readable(*map(value, mm.args))


def _is_ours(mm: Node) -> bool:
    return bool(only_user(mm) and is_suited(mm))


def _is_fixed(mm: Node) -> bool:
    return sizes.are_fixed(*(size for each in mm.args for size in value(each).shape))


def replace(old: Node, new: Node) -> None:
    graphs.replace(old, new)
    graphs.erase_unused(old)


def _can_widen(found: Found) -> bool:
    """Autocast's cast of a weight's gradient. A rounding in forward may be the user's own."""
    is_narrow = value(found.mm).itemsize == 2 and value(found.root).dtype == torch.float32
    is_returned = all(each.op == "output" for each in graphs.readers(found.root))
    return bool(
        is_narrow and is_returned and found.mm.meta.get("is_backward") and _is_ours(found.mm)
    )


def _widen(found: Found) -> None:
    replace(found.root, insert_product(found.mm, *found.mm.args, dtype=torch.float32))


def _product_behind(node: Any) -> Any:
    """The product of which it is a reshape, if nothing else reads either."""
    while kind_of(node) in graphs.RESHAPES and only_user(node):
        node = node.args[0]
    return node if kind_of(node) == "mm" and _is_ours(node) else None


def is_a_pass_of_its_own(add: Node) -> bool:
    """Whether no elementwise kernel is likely to come after a large sum, and to take it in."""
    kinds = [kind_of(each) for each in graphs.readers(add)]
    return is_large(add) and all(
        (type(e) is not str and e is not graphs.cast) or e in _HEAVY for e in kinds
    )


_HEAVY = "mm", "addmm", "bmm", "convolution", "convolution_backward", "add"
_ELEMENTWISE = "add", "mul", "div", graphs.cast


def _can_add(found: Found) -> bool:
    terms_fit = (
        is_like(found.other, found.root)
        and is_like(found.own, found.root)
        and found.other is not found.own
    )
    is_dense = value(found.root).is_contiguous()
    return bool(
        terms_fit and is_dense and _product_behind(found.own) and is_a_pass_of_its_own(found.root)
    )


def _add(found: Found) -> None:
    mm = _product_behind(found.own)
    addend = insert(found.root, aten.view.default, found.other, [*value(mm).shape])
    whole = insert_product(found.root, *mm.args, addend=addend)
    replace(found.root, insert(found.root, aten.view.default, whole, [*value(found.root).shape]))


def _linear_behind(found: Found) -> Any:
    """The `addmm` with a bias whose reshape is the input of an activation that an epilogue has."""
    node, is_relu = found.x, kind_of(found.root) == "relu"
    while kind_of(node) in graphs.RESHAPES and only_user(node):
        node = node.args[0]
    if kind_of(node) != "addmm" or not (_is_ours(node) and _is_fixed(node)):
        return None
    if not is_large(node):
        return None
    # cuBLASLt's GELU is the tanh form, which is good for 16 bits.
    is_gelu = found.root.kwargs.get("approximate") == "tanh" and value(node).itemsize == 2
    return (
        node
        if (is_relu or is_gelu) and sizes.are_same(value(node.args[0]).shape, value(node).shape[1:])
        else None
    )


def _activate(found: Found) -> None:
    (bias, *factors), name = (
        _linear_behind(found).args,
        "relu" if kind_of(found.root) == "relu" else "gelu_tanh",
    )
    whole = insert_product(found.root, *factors, bias=bias, activation=name)
    replace(found.root, insert(found.root, aten.view.default, whole, [*value(found.root).shape]))


def _gains_by_a_search(found: Found) -> bool:
    """A large one has its algorithm tuned. And at each new size, torch's op would ask cuBLAS for an
    algorithm, which takes the host long.
    """
    mm: Any = found.root
    if not (value(mm).is_cuda and is_suited(mm)):
        return False
    is_plain = len(mm.args) == 2 or sizes.are_same(value(mm.args[0]).shape, value(mm).shape[1:])
    work = sizes.example_count(value(mm)) * sizes.example(value(mm.args[-1]).shape[0])
    return is_plain and (work >= _LEAST_TUNED or not _is_fixed(mm))


def _is_read_by_expressions(node: Node) -> bool:
    """Those take any strides, and a reshape on the way to them leaves the rows whole."""

    def takes_gaps(user: Node) -> bool:
        if kind_of(user) not in graphs.RESHAPES:
            return kind_of(user) in _ELEMENTWISE
        has_rows = sizes.are_same(value(user).shape[-1:], value(node).shape[-1:])
        return has_rows and _is_read_by_expressions(user)

    return all(map(takes_gaps, node.users))


def _take_over(found: Found) -> None:
    *bias, left, right = found.root.args
    ending: dict[str, Any] = {"bias": bias[0]} if bias else {}
    if sizes.example(value(right).shape[1]) % 8 and _is_read_by_expressions(found.root):
        ending["has_gaps"] = True
    replace(found.root, insert_product(found.root, left, right, **ending))


PATTERNS = (
    Pattern("float32 result", Call(graphs.cast, Call("mm", name="mm")), _can_widen, _widen),
    Pattern("addend", Call("add", "own", "other"), _can_add, _add, stage=2),
    Pattern("epilogue", Call(("relu", "gelu"), "x"), _linear_behind, _activate),
    Pattern("algorithm", Call(("mm", "addmm")), _gains_by_a_search, _take_over, stage=3),
)
