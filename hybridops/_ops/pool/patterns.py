"""A 2-D max pool on our kernels, together with the BatchNorm and the activation before it.

y = norm(x, activation="relu")
z, at = max_pool2d_with_indices(y)           ->    z = norm_pool(x, activation="relu")
gx = norm_backward(max_pool2d_backward(gz))        gx = norm_pool_backward(gz)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, kind_of, result, value
from hybridops._base.patterns import Call, Found, Lowering, Pattern
from hybridops._base.tensors import is_dense
from hybridops._ops.common.patterns import is_readable, suggested_order
from hybridops._ops.norm import patterns as norms
from hybridops._ops.pool import op
from hybridops._ops.pool.functions import MAX_WINDOW_SIDE

FORWARD, BACKWARD = op.pool.forward.function, op.pool.backward.function
_POOL = "max_pool2d_with_indices"
# In elements. A smaller pool by itself is not worth the launches that make a plain norm's tensors.
_LEAST = 1 << 18


def _window(pool: Node) -> list[int] | None:
    """The size, the stride and the padding, if the kernels take them."""
    given = graphs.arguments(pool)[1:]
    size, stride, padding, dilation, ceils = given + (None, [0], [1], False)[len(given) - 1 :]
    pairs: Any = size, stride or size, padding, dilation
    numbers = [each[place] for each in pairs for place in (0, -1)]
    is_plain = all(type(each) is int and each <= MAX_WINDOW_SIDE for each in numbers)
    return numbers[:6] if is_plain and numbers[6:] == [1, 1] and not ceils else None


def _readers_of_indices(pool: Node) -> list[Node]:
    return [user for each in pool.users if each.args[1] == 1 for user in each.users]


def _can_pool(found: Found) -> bool:
    x, readers = value(found.x), _readers_of_indices(found.root)
    if len(readers) > 1 or any(kind_of(each) != f"{_POOL}_backward" for each in readers):
        return False
    return bool(x.dim() == 4 and is_readable(x) and is_dense(x) and _window(found.root))


def _can_join(found: Found) -> bool:
    found.x, norm = found.y, found.norm
    if not (_can_pool(found) and norms.lacks(norm, "residual")) or norm.kwargs["groups"]:
        return False
    if bias := norm.kwargs["input_bias"]:  # whose gradient is zero, unless the norm is frozen
        is_by_channel = sizes.are_same([value(bias).numel()], value(found.x).shape[1:2])
        if not is_by_channel or (norm.kwargs["frozen"] and norms.backward_of(norm)):
            return False
    spread = next(iter(_readers_of_indices(found.root)), None)
    is_whole = norms.incoming(norm) is spread and not (spread and len(spread.users) > 1)
    return (
        is_whole
        and {*found.y.users} <= {found.root, spread}
        and norm.kwargs["weight"]
        and norm.kwargs["bias"]
    )


def _pool(found: Found, x: Any, norm: dict[str, Any]) -> tuple[Node, Node | None]:
    """Both directions. `norm` has the tensors and the options of the BatchNorm."""
    spread = next(iter(_readers_of_indices(found.root)), None)
    shared = {
        "x": x,
        "gn_weight": None,
        "gn_bias": None,
        "window": _window(found.root),
        "groups": 0,
    }
    shared |= {name: norm[name] for name in ("weight", "bias", "frozen", "activation", "setting")}
    own = {name: norm[name] for name in ("running_mean", "running_var", "momentum", "eps")}
    own["shift"] = norm.get("shift")
    place = getattr(found, "norm", found.root)
    forward = insert(place, FORWARD, **shared, **own, gn_eps=0.0, saves=bool(spread))
    graphs.replace(result(found.root, 0), result(forward, 0))
    if not spread:
        return forward, None
    saved = {
        name: result(forward, i) for i, name in enumerate(("statistics", "winners", "taps"), 3)
    }
    return forward, insert(
        spread, BACKWARD, grad_y=spread.args[0], **shared, **saved, gn_statistics=None
    )


def _join(found: Found) -> None:
    norm, before = found.norm, norms.backward_of(found.norm)
    wide = {
        name: insert(norm, graphs.cast, norm.kwargs[name], torch.float32)
        for name in ("weight", "bias")
    }
    if bias := norm.kwargs["input_bias"]:
        flat = insert(norm, aten.view.default, bias, [-1])
        wide["shift"] = insert(norm, graphs.cast, flat, torch.float32)
    of_bias = norms.GRADIENTS["input_bias"]
    for each in [each for each in before.users if each.args[1] == of_bias] if before else ():
        graphs.replace(each, graphs.insert_filled(each, value(each), 0))
    forward, backward = _pool(found, norm.kwargs["x"], norm.kwargs | wide)
    for old, new, places in ((norm, forward, (1, 2)), (before, backward, (0, 1, 2))):
        if new is None:
            continue
        for each in [each for each in old.users if each.args[1] in places]:
            own = result(new, each.args[1])
            graphs.replace(each, insert(own.next, graphs.cast, own, value(each).dtype))
    graphs.erase_unused(*found.root.users, *(before.users if before else ()), *norm.users)


def _pool_alone(found: Found) -> None:
    """With a BatchNorm that changes nothing. This eps vanishes beside its variance."""
    like = value(found.x).new_empty(value(found.x).shape[1], dtype=torch.float32)
    zeros, ones = (graphs.insert_filled(found.root, like, each) for each in (0, 1))
    tensors = {"running_mean": zeros, "running_var": ones, "weight": ones, "bias": zeros}
    options = {"frozen": True, "momentum": 0.0, "eps": 1e-30, "activation": None, "setting": "auto"}
    spread = _readers_of_indices(found.root)
    _, backward = _pool(found, found.x, tensors | options)
    if backward:
        graphs.replace(spread[0], result(backward, 0))
    graphs.erase_unused(*spread, *found.root.users)


def _is_large(found: Found) -> bool:
    return _can_pool(found) and sizes.example_count(value(found.x)) >= _LEAST


def _global_average(stock: Tensor, input: Tensor, output_size: Any) -> Tensor | None:
    """Torch's own restrides its mean, which costs backward three launches."""
    if not (input.dim() == 4 and sizes.are_same(stock.shape[2:], (1, 1)) and is_readable(input)):
        return None
    order = [*suggested_order(input)]
    mean = input.permute(order).mean([order.index(2), order.index(3)], keepdim=True)
    return mean.permute([order.index(dim) for dim in range(4)])


# PyTorch's own keep a channels-last layout too.
KINDS = _POOL, f"{_POOL}_backward"
LOWERINGS = (Lowering((F.adaptive_avg_pool2d,), _global_average),)
PATTERNS = (
    Pattern("norm and pool", Call(_POOL, norms.NORM), _can_join, _join),
    Pattern("pool", Call(_POOL, "x"), _is_large, _pool_alone, stage=2),
    norms.in_place(FORWARD),
)
