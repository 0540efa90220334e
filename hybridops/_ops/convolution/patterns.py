"""What the graph does around cuDNN's convolutions, so that no pass is made for one small step.

y = convolution(pad(x), w, b)           y = convolution(x, w, padding=...) + b
gx, gw, gb = backward(g, ...)     ->    gx, gw = backward(g, ...)
gx = gx + other                         gb = sum(g)
                                        gx = product(g, w, addend=other)     if it is 1 by 1
"""

import torch
from torch.fx import Node

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, only_user, result, value
from hybridops._base.patterns import Call, Found, Pattern, first_result
from hybridops._ops.common.patterns import is_like, is_readable
from hybridops._ops.convolution.calls import WANTED, geometry_of, is_plain_2d, stop_wanting
from hybridops._ops.gemm.patterns import insert_product

# The places of the arguments of `convolution`.
_X, _BIAS, _PADDING, _TRANSPOSED = 0, 2, 4, 6
# In elements of the result: from where a product for a gradient gains.
_LEAST_ADDED = 1 << 20


def _has_bias(found: Found) -> bool:
    bias = found.root.args[_BIAS]
    return bool(bias and is_readable(value(found.root), value(bias)))


def _split_bias(found: Found) -> None:
    """PyTorch adds it in a pass of its own. Here the next kernel can."""
    convolution, (x, weight, bias, *geometry) = found.root, found.root.args
    like = value(convolution)
    bare = insert(
        convolution, convolution.target, x, weight, None, *geometry, like=torch.empty_like(like)
    )
    spread = insert(convolution, aten.view.default, bias, [like.shape[1], *[1] * (like.dim() - 2)])
    convolution.replace_all_uses_with(insert(convolution, aten.add.Tensor, bare, spread, like=like))
    graphs.erase_unused(convolution)


def _split_bias_gradient(found: Found) -> None:
    backward, gradient = found.root, found.root.args[0]
    total = insert(backward, aten.sum.dim_IntList, gradient, [0, *range(2, value(gradient).dim())])
    own = result(backward, 2)
    own.replace_all_uses_with(total)
    stop_wanting(backward, own)


def _padding(found: Found) -> list[int] | None:
    """Its own, with as many of the zeros of the `pad` before it as lie at both ends."""
    convolution, (_, widths, *number) = found.root, found.pad.args
    own = convolution.args[_PADDING]
    are_plain = all(type(each) is int and each >= 0 for each in (*widths, *own))
    if (
        not (are_plain and only_user(found.pad) and number in ([], [0]))
        or convolution.args[_TRANSPOSED]
    ):
        return None
    rank = value(convolution).dim() - 2
    shared = [min(widths[i : i + 2]) for i in range(0, len(widths), 2)]
    if len(shared) > rank or not any(shared):
        return None
    shared = [0] * (rank - len(shared)) + shared[::-1]
    return [a + b for a, b in zip(shared, own * (rank // len(own)), strict=True)]


def _take_padding(found: Found) -> None:
    (x, widths, *_), padding = found.pad.args, _padding(found)
    rest = [each - min(widths[i - i % 2 : i - i % 2 + 2]) for i, each in enumerate(widths)]
    x = insert(found.root, found.pad.target, x, rest) if any(rest) else x
    order = sizes.order_of(value(found.pad))
    if any(rest):
        x.meta["val"] = graphs.in_order(value(x), order)
    elif not sizes.lie_alike(value(x), graphs.in_order(value(x), order)):
        x = graphs.insert_copy(found.root, x, order)
    found.root.update_arg(_X, x)
    found.root.update_arg(_PADDING, padding)
    graphs.erase_unused(found.pad)


def _is_pointwise_gradient(found: Found) -> bool:
    gradient, _, weight = map(value, found.backward.args[:3])
    geometry = geometry_of(found.backward)
    if not (is_plain_2d(gradient, geometry) and geometry[:2] == ((1, 1), (0, 0))):
        return False
    is_aligned = sizes.are_same(weight.shape[2:], (1, 1)) and not any(
        sizes.example(n) % 8 for n in weight.shape[:2]
    )
    is_alone = (
        only_user(found.own) and is_like(found.other, found.own) and found.other is not found.own
    )
    return bool(
        is_aligned
        and is_alone
        and weight.itemsize == 2
        and sizes.example_count(value(found.own)) >= _LEAST_ADDED
    )


def _add_in_product(found: Found) -> None:
    def rows(image: Node) -> Node:
        turned = insert(found.root, aten.permute.default, image, [0, 2, 3, 1])
        return insert(found.root, aten.view.default, turned, [-1, value(image).shape[1]])

    (gradient, _, weight), (batch, channels, *plane) = (
        found.backward.args[:3],
        value(found.own).shape,
    )
    matrix = insert(found.root, aten.view.default, weight, [*value(weight).shape[:2]])
    whole = insert_product(found.root, rows(gradient), matrix, addend=rows(found.other))
    image = insert(found.root, aten.view.default, whole, [batch, *plane, channels])
    graphs.replace(found.root, insert(found.root, aten.permute.default, image, [0, 3, 1, 2]))
    found.root.graph.erase_node(found.root)
    stop_wanting(found.backward, found.own)


_BACKWARD = Call("convolution_backward", name="backward")
PATTERNS = (
    Pattern("bias", Call("convolution"), _has_bias, _split_bias, stage=0),
    Pattern(
        "gradient of a bias",
        _BACKWARD,
        lambda found: found.root.args[WANTED][2] and is_readable(value(found.root.args[0])),
        _split_bias_gradient,
        stage=0,
    ),
    Pattern(
        "padding", Call("convolution", Call("constant_pad_nd", name="pad")), _padding, _take_padding
    ),
    Pattern(
        "gradient with an addend",
        Call("add", first_result(_BACKWARD, name="own"), "other"),
        _is_pointwise_gradient,
        _add_in_product,
    ),
)
