"""Takes dropout apart: one kernel draws the mask, and the rest joins the expressions around it.

y, mask = native_dropout(x, p)    ->    drawn, bits = draw(...)
                                        mask = (drawn & bits) != 0
                                        y = x * mask / (1 - p)

So backward keeps a bit for each value, or a byte if the rows do not come in eights.
"""

from typing import Any

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, result, value
from hybridops._base.patterns import Call, Found, Pattern
from hybridops._ops.common.patterns import is_readable
from hybridops._ops.dropout import op

# In elements. Where sizes change, the host tends to set the pace, and torch's op costs it less.
_LEAST, _LEAST_CHANGING = 1 << 16, 1 << 23


def runs_here(x: torch.Tensor) -> bool:
    return x.is_cuda and op.is_stocks(x.get_device(), x.dtype)


def _holds(found: Found) -> bool:
    """Torch draws in another order for a tensor that has gaps, or does not start at 16 bytes."""
    (source, rate, trains), x = found.root.args, value(found.x)
    if not (trains and type(rate) is float and 0 < rate < 1 and is_readable(x) and x.dim()):
        return False
    is_fresh = graphs.root_of(source).op != "placeholder" and sizes.in_eights(x.storage_offset())
    least = _LEAST if sizes.are_fixed(*x.shape) else _LEAST_CHANGING
    is_large = sizes.example_count(x) >= least and sizes.in_eights(x.numel())
    is_dense = sizes.lie_alike(x, graphs.in_order(x, sizes.order_of(x)))
    return is_fresh and is_large and is_dense and runs_here(x)


def _take_apart(found: Found) -> None:
    (old := found.root).meta["has_effect"] = False
    x, share = value(found.x), 1 - old.args[1]
    order = sizes.order_of(x)
    shape = [x.shape[dim] for dim in order]
    packed = sizes.are_fixed(shape[-1]) and sizes.in_eights(shape[-1])
    call = insert(old, op.draw, x.get_device(), shape, x.itemsize, share, packed, setting="auto")
    call.meta |= {"has_effect": True, "is_random": True}

    def step(function: Any, *arguments: Any) -> Node:
        return insert(old, function, *arguments)

    drawn = result(call, 0)
    if packed:
        drawn = step(aten.view.default, drawn, [*shape[:-1], shape[-1] // 8, 1])
        drawn = step(aten.bitwise_and.Tensor, drawn, result(call, 1))
    mask = step(aten.ne.Scalar, step(aten.view.default, drawn, shape), 0)
    mask = step(aten.permute.default, mask, [*map(order.index, range(x.dim()))])
    y = step(aten.native_dropout_backward.default, found.x, mask, 1 / share)
    for each in [*old.users]:
        graphs.replace(each, (y, mask)[each.args[1]])
    graphs.erase_unused(*old.users, old)


PATTERNS = (Pattern("mask", Call("native_dropout", "x"), _holds, _take_apart, stage=0),)
