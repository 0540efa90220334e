"""ATen's pools, resizes and pads as our op, which then takes in the casts and copies around it.

h = upsample_bilinear2d(cast(x, float32))
y = copy(cast(h, bfloat16), last)      ->    y = resample(x, dtype=bfloat16, channels_last=True)
"""

import functools
import itertools
from typing import Any

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, kind_of, only_user, result, value
from hybridops._base.patterns import Call, Found, Pattern, first_result
from hybridops._base.tensors import is_dense
from hybridops._dispatch import dispatcher
from hybridops._ops.common.patterns import amend, cast_first, is_readable
from hybridops._ops.resample import op
from hybridops._ops.resample.problem import Rule
from hybridops._ops.resample.reference import name_in_aten
from hybridops._runtime.torch_private import schema_of

_RESIZES = itertools.product(("nearest", "linear"), [False], (False, True), (1, 2, 3))
_PADS = itertools.product(["pad"], [False], (False, True), (1, 2, 3))
_POOLS = itertools.product(("window", "adaptive"), (False, True), [False], (2, 3))
# By ATen's name: the start of a Rule, and the rank.
_OPS: dict[str, Any] = {name_in_aten(*each): each for each in (*_RESIZES, *_PADS, *_POOLS)}
_MAXIMA = tuple(name for name, each in _OPS.items() if each[1])
_SUMS = tuple(name + end for name in _OPS if name not in _MAXIMA for end in ("", "_backward"))
# The pool family may join this one with a norm, and so has the first choice.
_SHARED = "max_pool2d_with_indices"


def _named(node: Node) -> dict[str, Any]:
    described = schema_of(node.target).arguments
    given = zip((each.name for each in described), node.args, strict=False)
    return {each.name: each.default_value for each in described} | dict(given) | node.kwargs


def _is_plain(factor: Any, inputs: Any, outputs: Any) -> bool:
    """Some of torch's kernels ignore a factor that leaves the size as it is, or doubles it."""
    if factor is None or type(factor) not in (int, float):
        return factor is None
    is_apart = sizes.are_fixed(inputs, outputs) and outputs not in (inputs, 2 * inputs)
    return bool(factor < 1 or factor == int(factor) or is_apart)


def _rule(node: Node, y: Any) -> Rule | None:
    """y is like the call's result."""
    name, given, x = kind_of(node).removesuffix("_backward"), _named(node), value(node.args[0])
    kind, is_max, variant, rank = _OPS[name]
    if x.dim() != rank + 2 or not (is_readable(x) and is_readable(y)):
        return None
    if kind == "window":
        size = given["kernel_size"]
        lists = size, given["stride"] or size, given["padding"], given.get("dilation", [1])
        window = tuple(zip(*((list(each) * rank)[:rank] for each in lists), strict=True))
        options = bool(given.get("count_include_pad")), window, given.get("divisor_override")
        numbers = *itertools.chain(*window), options[2] or 0
        return Rule(kind, is_max, *options) if all(type(n) is int for n in numbers) else None
    if kind == "pad":
        ends = given["padding"]
        window = tuple((1, 1, before, 1) for before in ends[-2::-2])
        is_known = all(type(n) is int and n >= 0 for n in ends)
        return Rule(kind, False, variant, window) if is_known else None
    if kind == "adaptive":
        return Rule(kind, is_max)
    factors = tuple(each for key, each in given.items() if key.startswith("scales"))
    planes = (x.shape[2:], y.shape[2:])[:: 1 if name == kind_of(node) else -1]
    rule = Rule(kind, False, given.get("align_corners", variant), factors=factors)
    return rule if all(map(_is_plain, factors, *planes)) else None


def _take_over(old: Node, function: Any, x: Any, rule: Any, **options: Any) -> Node:
    """The first result of the new call takes the place of `old`."""
    options |= {"rule": tuple(rule), "plane": [*value(old).shape[2:]], "setting": "auto"}
    call = insert(old, function, x=x, **options)
    graphs.replace(old, result(call, 0))
    graphs.erase_unused(old)
    return call


def _replace_sum(found: Found) -> None:
    node = found.root
    function = op.backward if kind_of(node).endswith("_backward") else op.forward
    _take_over(node, function, node.args[0], _rule(node, value(node)))


def _spreads(pool: Node) -> list[Node]:
    return [user for each in pool.users if each.args[1] == 1 for user in each.users]


def _can_replace_maximum(found: Found) -> bool:
    """Only its backward may read the indices."""
    pool = found.root
    is_private = all(kind_of(each) == f"{kind_of(pool)}_backward" for each in _spreads(pool))
    return bool(is_private and pool.users and _rule(pool, value(pool)[0]))


def _replace_maximum(found: Found) -> None:
    pool, spreads, y = found.root, _spreads(found.root), result(found.root, 0)
    rule = _rule(pool, value(y))
    call = _take_over(y, op.forward, pool.args[0], rule, saves=bool(spreads))
    for each in spreads:
        _take_over(each, op.backward, each.args[0], rule, winners=result(call, 1))


def _is_widened(found: Found) -> bool:
    x = found.root.kwargs["x"]
    is_cast = kind_of(x) is graphs.cast and value(x).dtype == torch.float32
    return is_cast and value(x.args[0]).dtype in dispatcher.DTYPES


def _read_narrow(found: Found) -> None:
    call, wide = found.root, found.root.kwargs["x"]
    y = value(call)[0]
    amend(call, x=wide.args[0], dtype=y.dtype, channels_last=not y.is_contiguous())
    graphs.erase_unused(wide)


def _pads_a_result(call: Any) -> bool:
    """The kernel before it may as well round the values."""
    x = call.kwargs["x"]
    is_pad = Rule(*call.kwargs["rule"]).kind == "pad"
    return bool(is_pad and only_user(x) and x.op != "placeholder" and "dtype" not in call.kwargs)


def _can_end(found: Found) -> bool:
    """A maximum's winners lie as its result does, and its backward follows them."""
    wanted = value(found.root)
    keeps_winners = sizes.lie_alike(wanted, value(found.y)) or len(found.call.users) == 1
    is_written = wanted.dtype in dispatcher.DTYPES and is_dense(wanted)
    was_rounded = value(found.y).itemsize == 2 and wanted.dtype != value(found.y).dtype
    return bool(only_user(found.y) and is_written and keeps_winners and not was_rounded)


def _end(found: Found) -> None:
    wanted = value(found.root)
    amend(found.call, dtype=wanted.dtype, channels_last=not wanted.is_contiguous())
    found.root.replace_all_uses_with(found.y)
    graphs.erase_unused(found.root)


_OURS = Call((op.forward, op.backward), name="call")
_maximum = functools.partial(Pattern, holds=_can_replace_maximum, replace=_replace_maximum)
PATTERNS = (
    Pattern("sum", Call(_SUMS), lambda e: _rule(e.root, value(e.root)), _replace_sum, stage=0),
    _maximum("maximum", Call(tuple(each for each in _MAXIMA if each != _SHARED)), stage=0),
    _maximum("any other maximum", Call(_SHARED), stage=3),
    Pattern("cast before", _OURS, _is_widened, _read_narrow),
    cast_first(op.forward, _pads_a_result),
    Pattern(
        "cast or copy", Call((graphs.cast, graphs.copy), first_result(_OURS, "y")), _can_end, _end
    ),
)
