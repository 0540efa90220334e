"""Finds the thin float32 products of adapters such as LoRA's, which `mixed` then runs.

h = mm(cast(x, float32), a)                 ->    h = narrow_by_wide(x, a)
z = cast(mm(h, b) * 2 + y, bfloat16)              z = narrowed(h, b, scale=2, addend=y)

A dropout between a cast and such a product moves to the bfloat16 side, where its mask is exact.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, kind_of, only_user, value
from hybridops._base.patterns import Call, Found, Pattern
from hybridops._ops.common.patterns import is_like
from hybridops._ops.gemm import mixed
from hybridops._ops.gemm.patterns import insert_product, is_large, is_suited, replace

# Of a thin factor, and of a little depth.
_THIN = 128
# It multiplies by a mask and a scale, in both directions.
_DROP = aten.native_dropout_backward.default


class _Scaled(NamedTuple):
    """A tensor is the `source` times the `scale`, through these views."""

    source: Any
    scale: float
    views: list[Node]


def _peeled(node: Any, is_alone: bool = False) -> _Scaled:
    """If it `is_alone`, nothing else reads a step on the way."""
    scale, views = 1.0, list[Node]()
    while only_user(node) or not is_alone:
        if kind_of(node) in graphs.REARRANGEMENTS:
            views.insert(0, node)
        elif kind_of(node) == "mul" and type(node.args[1]) in (int, float):
            scale *= node.args[1]
        else:
            break
        node = node.args[0]
    return _Scaled(node, scale, views)


def _widened(factor: Node) -> _Scaled | None:
    """With the bfloat16 tensor that it is a cast of."""
    cast, scale, views = _peeled(factor)
    if kind_of(cast) is not graphs.cast or value(cast.args[0]).dtype != torch.bfloat16:
        return None
    return (
        _Scaled(cast.args[0], scale, views)
        if sizes.lie_alike(value(cast), value(cast.args[0]))
        else None
    )


def _is_thin(size: Any) -> bool:
    return sizes.are_fixed(size) and sizes.formula(size) <= _THIN


def _is_wide(mm: Any) -> bool:
    return kind_of(mm) == "mm" and value(mm).dtype == torch.float32 and is_suited(mm)


def _narrow_place(found: Found) -> int | None:
    """That of the large factor, if the other is thin."""
    mm = found.root
    for place, factor in enumerate(mm.args) if _is_wide(mm) else ():
        if is_large(factor) and _is_thin(value(mm).shape[1 - place]) and _widened(factor):
            return place
    return None


def _read_narrow(found: Found) -> None:
    mm, factors, place = found.root, [*found.root.args], _narrow_place(found) or 0
    widened: Any = _widened(factors[place])
    x, scale, views = widened
    for view in views:
        x = insert(mm, view.target, x, *view.args[1:])
    factors[place] = x
    options = {"function": mixed.narrow_by_wide, "result": value(mm).dtype, "scale": scale}
    replace(mm, insert_product(mm, *factors, **options))


def _shallow(own: Any, cast: Node) -> _Scaled | None:
    """The product of little depth from which `own` comes, on its way to the cast."""
    if value(cast).dtype != torch.bfloat16 or not (value(cast).is_contiguous() and is_large(cast)):
        return None
    if not (isinstance(own, Node) and sizes.are_same(value(own).shape, value(cast).shape)):
        return None
    mm, _, views = found = _peeled(own, is_alone=True)
    is_plain = all(kind_of(each) in graphs.RESHAPES for each in views) and _is_wide(mm)
    return found if is_plain and only_user(mm) and _is_thin(value(mm.args[0]).shape[1]) else None


def _shallow_behind(cast: Node) -> tuple[_Scaled, Any] | None:
    """The product that it rounds, and any bfloat16 tensor that is added to that."""
    wide: Any = cast.args[0]
    is_sum = kind_of(wide) == "add" and not wide.kwargs and only_user(wide)
    for own, addend in (wide.args, wide.args[::-1]) if is_sum else [(wide, None)]:
        if (addend is None or is_like(addend, cast)) and (found := _shallow(own, cast)):
            return found, addend
    return None


def _write_narrow(found: Found) -> None:
    behind: Any = _shallow_behind(cast := found.root)
    (mm, scale, _), addend = behind
    options: dict[str, Any] = {"function": mixed.narrowed, "result": torch.bfloat16, "scale": scale}
    if addend:
        options["addend"] = insert(cast, aten.view.default, addend, [*value(mm).shape])
    whole = insert_product(cast, *mm.args, **options)
    replace(cast, insert(cast, aten.view.default, whole, [*value(cast).shape]))


def _drops_a_factor(found: Found) -> bool:
    is_narrow = value(found.x).dtype == torch.bfloat16 and is_large(found.root)
    shapes = (value(each).shape if _is_wide(each) else () for each in graphs.readers(found.root))
    are_thin = all(any(map(_is_thin, each)) for each in shapes)
    return is_narrow and are_thin and sizes.lie_alike(value(found.x), value(found.root))


def _mask_then_widen(found: Found) -> None:
    kept = insert(found.root, _DROP, found.x, found.mask, 1.0)
    wide = insert(found.root, graphs.cast, kept, torch.float32)
    replace(found.root, insert(found.root, aten.mul.Tensor, wide, found.scale))


def _drops_a_result(found: Found) -> bool:
    return bool(only_user(found.drop) and _shallow(found.x, found.root))


def _narrow_then_mask(found: Found) -> None:
    scaled = insert(found.root, aten.mul.Tensor, found.x, found.scale)
    narrow = insert(found.root, graphs.cast, scaled, torch.bfloat16)
    replace(found.root, insert(found.root, _DROP, narrow, found.mask, 1.0))


def _dropout(source: Call | str) -> Call:
    return Call("native_dropout_backward", source, "mask", "scale", name="drop")


PATTERNS = (
    Pattern("narrow factor", Call("mm"), lambda f: _narrow_place(f) is not None, _read_narrow),
    Pattern("narrow result", Call(graphs.cast), lambda f: _shallow_behind(f.root), _write_narrow),
    Pattern("dropped factor", _dropout(Call(graphs.cast, "x")), _drops_a_factor, _mask_then_widen),
    Pattern("dropped result", Call(graphs.cast, _dropout("x")), _drops_a_result, _narrow_then_mask),
)
