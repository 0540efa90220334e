"""What a batch, group or instance norm takes in from the graph around it, in both directions.

y = norm(x + bias)                            y = norm(x, input_bias=bias, residual=skip,
z = relu(y + skip)                                        activation="relu")
g = threshold_backward(gz, z)           ->
gx = norm_backward(g, x + bias)               gx, g, gbias = norm_backward(gz, x, ...)
gbias = sum(gx)
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.activations import is_gate
from hybridops._base.graphs import aten, insert, is_tensor, kind_of, only_user, result, value
from hybridops._base.patterns import Call, Found, Pattern, first_result
from hybridops._ops.common import patterns
from hybridops._ops.common.patterns import amend, can_move, is_like
from hybridops._ops.norm import op

FORWARD, BACKWARD = op.modulated.forward.function, op.modulated.backward.function
# The places of their results.
_NEXT_MEAN, _NEXT_VAR, STATISTICS, _MASK = 1, 2, 3, 4
GRADIENTS = {"x": 0, "residual": 3, "input_bias": 4, "scale": 5, "shift": 6}

NORM = first_result(Call(FORWARD, name="norm"), name="y")


def backward_of(norm: Node) -> Any:
    """None if it has no backward."""
    statistics = (each for each in norm.users if each.args[1] == STATISTICS)
    return next((e for node in statistics for e in node.users if kind_of(e) is BACKWARD), None)


def incoming(norm: Node) -> Any:
    """The gradient of its result, if it has a backward."""
    return (backward := backward_of(norm)) and backward.kwargs["grad_y"]


def lacks(norm: Node, *options: str) -> bool:
    return all(norm.kwargs[each] is None for each in options)


def _amend_both(norm: Node, place: Node | None = None, **options: Any) -> None:
    amend(norm, place, **options)
    if backward := backward_of(norm):
        amend(backward, **options)


def _ends_here(found: Found) -> None:
    found.root.replace_all_uses_with(found.y)
    graphs.erase_unused(found.root)


def _can_add(found: Found) -> bool:
    is_free = only_user(found.y) and lacks(found.norm, "residual", "activation")
    return bool(
        is_free
        and is_like(found.other, found.y)
        and found.other is not found.y
        and can_move(found.norm, found.root)
    )


def _add(found: Found) -> None:
    """Both terms of a sum have its gradient, so backward stays as it is."""
    amend(found.norm, found.root, residual=found.other)
    _ends_here(found)


def _can_activate(found: Found) -> bool:
    gated = incoming(found.norm)
    if not (lacks(found.norm, "activation") and patterns.activation_of(found.root)):
        return False
    if not {*found.y.users} <= {found.root, gated}:
        return False
    is_shared = not lacks(found.norm, "residual")
    return not gated or (
        patterns.is_gradient_of(gated, found.root) and (is_shared or len(gated.users) == 1)
    )


def _activate(found: Found) -> None:
    norm, backward, gated = found.norm, backward_of(found.norm), incoming(found.norm)
    activation, residual = patterns.activation_of(found.root), norm.kwargs["residual"]
    is_masked = bool(backward and residual and is_gate(activation))
    amend(norm, activation=activation, masked=is_masked)
    if backward:
        slope = {"mask": result(norm, _MASK)} if is_masked else {"residual": residual}
        is_shared = len(gated.users) > 1
        options = {"grad_y": gated.args[0], "activation": activation, "for_residual": is_shared}
        amend(backward, gated if is_shared else None, **slope, **options)
        if is_shared:
            graphs.replace(gated, result(backward, GRADIENTS["residual"]))
        graphs.erase_unused(gated)
    _ends_here(found)


def _can_narrow(found: Found) -> bool:
    """Autocast widens the input of a GroupNorm, and the next layer narrows its result again."""
    x, dtype = found.norm.kwargs["x"], value(found.root).dtype
    is_wide = kind_of(x) is graphs.cast and value(x).dtype == torch.float32
    is_narrowed = (
        is_wide and value(x.args[0]).dtype == dtype and dtype in (torch.bfloat16, torch.float16)
    )
    return bool(
        is_narrowed
        and only_user(found.y)
        and lacks(found.norm, "residual")
        and sizes.lie_alike(value(x), value(x.args[0]))
    )


def _narrow(found: Found) -> None:
    wide, backward = found.norm.kwargs["x"], backward_of(found.norm)
    amend(found.norm, x=wide.args[0])
    if backward:
        narrow = insert(backward, graphs.cast, incoming(found.norm), value(found.root).dtype)
        grad_x = result(backward, GRADIENTS["x"])
        users = [*grad_x.users]
        amend(backward, x=wide.args[0], grad_y=narrow)
        widened = insert(grad_x.next, graphs.cast, grad_x, torch.float32)
        for user in users:
            user.replace_input_with(grad_x, widened)
    _ends_here(found)
    graphs.erase_unused(wide)


def _spread(factor: Any, x: Node) -> tuple[int, ...] | None:
    """The dimensions over which it is broadcast, if it has one value a channel, or one a plane."""
    if not is_tensor(factor) or not patterns.is_readable(value(x), value(factor)):
        return None
    like, rank = value(x), value(x).dim()
    shape = [1] * (rank - value(factor).dim()) + [*value(factor).shape]
    for samples in (1, like.shape[0]):
        if rank > 2 and sizes.are_same(shape, [samples, like.shape[1], *[1] * (rank - 2)]):
            return tuple(dim for dim in range(rank) if sizes.is_one(shape[dim]) and dim != 1)
    return None


def _sums_over(node: Node, spread: tuple[int, ...]) -> Iterator[Node]:
    """Its sums that could start from the gradient of a factor with this spread."""
    needed = {dim for dim in spread if not sizes.is_one(value(node).shape[dim])}
    sums = (each for each in tuple(node.users) if kind_of(each) == "sum")
    return (each for each in sums if needed <= {*graphs.summed_dimensions(each)})


def _redirect(sums: list[Node], backward: Node, name: str) -> None:
    """They take the gradient that the norm's backward has summed for this factor."""
    gradient = result(backward, GRADIENTS[name])
    for each in sums:
        graphs.delay(each, gradient)
        rank = value(each.args[0]).dim()
        shape = [1] * (rank - value(gradient).dim()) + [*value(gradient).shape]
        each.update_arg(0, insert(each, aten.view.default, gradient, shape))
        each.kwargs = {"dtype": value(each).dtype}


def _biased(found: Found) -> tuple[Node, Node] | None:
    """The two terms of its input, if the second can be its `input_bias`."""
    norm, x = found.root, found.root.kwargs["x"]
    backward, earlier = backward_of(norm), norm.kwargs["input_bias"]
    if kind_of(x) != "add" or x.kwargs or not {*x.users} <= {norm, backward}:
        return None
    if backward and norm.kwargs["frozen"] and lacks(norm, "bias"):
        return None  # the gradient would come from that of the bias
    for h, bias in (x.args, x.args[::-1]):
        if (
            is_like(h, x)
            and (spread := _spread(bias, x))
            and (norm.kwargs["groups"] or 0 in spread)
        ):
            return (h, bias) if not earlier or 0 in spread else None
    return None


def _take_bias(found: Found) -> None:
    norm, x, backward = found.root, found.root.kwargs["x"], backward_of(found.root)
    h, bias = _biased(found)  # type: ignore[misc]
    source = graphs.root_of(bias)
    is_cast = kind_of(source) is graphs.cast and kind_of(bias) in graphs.RESHAPES
    if is_cast and value(source.args[0]).dtype == torch.float32:  # autocast's
        bias = insert(norm, aten.view.default, source.args[0], [*value(bias).shape])
    if earlier := norm.kwargs["input_bias"]:
        both = insert(
            norm, aten.add.Tensor, insert(norm, graphs.cast, earlier, torch.float32), bias
        )
        bias = insert(norm, graphs.cast, both, torch.float32)
    _amend_both(norm, x=h, input_bias=bias)
    if backward:
        sums = _sums_over(result(backward, GRADIENTS["x"]), _spread(bias, x) or ())
        _redirect([*sums], backward, "input_bias")
        for each in result(backward, GRADIENTS["input_bias"]).users:
            graphs.evaluate(each)
    graphs.erase_unused(x)


def _terms_of_scale(found: Found) -> list[Node] | None:
    """The products that backward makes for the scale's gradient, if it has no other use for y."""
    products = [each for each in found.y.users if each is not found.root]
    if not (scaled := incoming(found.norm)):
        return None if products else []
    if kind_of(scaled) != "mul" or scaled.args[1] is not found.other or len(scaled.users) > 1:
        return None
    spread = _spread(found.other, found.y) or ()
    for each in products:
        is_product = kind_of(each) == "mul" and {*each.args} == {scaled.args[0], found.y}
        if not is_product or len(each.users) != 1 or not [*_sums_over(each, spread)]:
            return None
    return products if is_like(scaled.args[0], scaled) else None


def _can_modulate(name: str, found: Found) -> bool:
    """A GroupNorm folds a scale and a shift into its weight and its bias."""
    norm, later = found.norm, ("shift", "residual", "activation")
    if not (norm.kwargs["groups"] and lacks(norm, name, *later) and _spread(found.other, found.y)):
        return False
    if not (is_like(found.root, found.y) and can_move(norm, found.root)):
        return False
    return _terms_of_scale(found) is not None if name == "scale" else bool(only_user(found.y))


def _modulate(name: str, found: Found) -> None:
    norm, backward, gradient = found.norm, backward_of(found.norm), incoming(found.norm)
    products = _terms_of_scale(found) or [] if name == "scale" else [gradient] * bool(backward)
    spread = _spread(found.other, found.y) or ()
    sums = [each for node in products for each in _sums_over(node, spread)]
    _amend_both(norm, found.root, **{name: found.other})
    if backward:
        whole = gradient.args[0] if name == "scale" else gradient
        amend(backward, grad_y=whole)
        _redirect(sums, backward, name)
        graphs.erase_unused(gradient, *products)
    _ends_here(found)


def _updates(norm: Node) -> list[Node]:
    """The two copies that store its next statistics, if nothing else reads those or the old."""
    found = []
    for place, name in ((_NEXT_MEAN, "running_mean"), (_NEXT_VAR, "running_var")):
        state: Any = norm.kwargs[name]
        stores = [each for each in state.users if each is not norm] if state else []
        if len(stores) == 1 and kind_of(stores[0]) == "copy_" and value(state).is_contiguous():
            fresh = stores[0].args[1]
            if (
                kind_of(fresh) is operator.getitem
                and fresh.args == (norm, place)
                and only_user(fresh)
            ):
                found.append(stores[0])
    return found if len(found) == 2 and not norm.meta.get("checkpoint") else []


def _update_in_place(found: Found) -> None:
    found.root.meta["has_effect"] = True
    for each in _updates(found.root):
        fresh = each.args[1]
        each.replace_all_uses_with(each.args[0])  # type: ignore[arg-type]
        each.graph.erase_node(each)
        graphs.erase_unused(fresh)  # type: ignore[arg-type]
    found.root.update_kwarg("in_place", True)


def in_place(function: Any) -> Pattern:
    """For an op whose second and third results are the next running statistics."""
    return Pattern(
        "running statistics",
        Call(function),
        lambda found: _updates(found.root),
        _update_in_place,
        stage=2,
    )


PATTERNS = (
    Pattern("residual", Call("add", NORM, "other"), _can_add, _add),
    Pattern("activation", Call(patterns.ACTIVATIONS, NORM), _can_activate, _activate),
    Pattern("casts", Call(graphs.cast, NORM), _can_narrow, _narrow),
    Pattern("input bias", Call(FORWARD), _biased, _take_bias),
    *(
        Pattern(
            name,
            Call(kind, NORM, "other"),
            functools.partial(_can_modulate, name),
            functools.partial(_modulate, name),
        )
        for name, kind in (("scale", "mul"), ("shift", "add"))
    ),
    in_place(FORWARD),
)
