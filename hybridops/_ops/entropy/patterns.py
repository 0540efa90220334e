"""A large `cross_entropy` as our op, which then reads the logits before their cast to float32.

loss = entropy(view(cast(x, float32)))               loss = entropy(view(x))
g = cast(entropy_backward(...), bfloat16)      ->    g = entropy_backward(...)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base import graphs, sizes
from hybridops._base.graphs import insert, kind_of, result, value
from hybridops._base.patterns import Call, Found, Lowering, Pattern
from hybridops._ops.common.patterns import amend, is_readable
from hybridops._ops.entropy.op import REDUCTIONS, Options, cross_entropy, entropy

# In logits. With fewer, torch's op gains more by its fewer launches.
_LEAST = 1 << 21


def parts_of(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> tuple[Any, Any, Any, Options] | None:
    """From the arguments of torch's function, if our ops have its options."""
    is_plain = size_average is reduce is None and reduction in REDUCTIONS
    is_smoothing = type(label_smoothing) in (int, float) and 0 <= label_smoothing <= 1
    options = Options(ignore_index, reduction, label_smoothing, None)
    return (input, target, weight, options) if is_plain and is_smoothing else None


def is_covered(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if not (is_readable(input, weight) and input.dim() > 1):
        return False
    has_classes = target.dtype == torch.int64 and target.device == input.device
    fits = has_classes and sizes.are_same(target.shape, (input.shape[0], *input.shape[2:]))
    is_weight = weight is None or (weight.dtype == input.dtype and not weight.requires_grad)
    return fits and is_weight and sizes.is_one(input.stride(1))


def _cross_entropy(stock: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if not (parts := parts_of(*args, **kwargs)) or not is_covered(*parts[:3]):
        return None
    input, target, weight, options = parts
    if sizes.example_count(input) < _LEAST:
        return None
    # Stock does not keep the logits, so the user may change them. The passes drop the copy if not.
    return cross_entropy(input.clone(), target, weight, **options._asdict()).to(stock.dtype)


def _views_of_a_cast(found: Found) -> list[Any]:
    """The cast that has widened its logits, and then the views on the way here."""
    chain = [found.root.kwargs["logits"]]
    while kind_of(chain[0]) in graphs.REARRANGEMENTS:
        chain.insert(0, chain[0].args[0])
    source: Any = chain[0].args[0] if kind_of(chain[0]) is graphs.cast else None
    return chain if source and value(source).itemsize == 2 and is_readable(value(source)) else []


def _read_narrow(found: Found) -> None:
    call, (cast, *views) = found.root, _views_of_a_cast(found)
    narrow, wide = cast.args[0], call.kwargs["logits"]
    for view in views:
        narrow = insert(call, view.target, narrow, *view.args[1:])
    if kind_of(call) is entropy.forward.function:
        amend(call, logits=narrow)
    else:
        users = [*(gradient := result(call, 0)).users]
        amend(call, logits=narrow)
        widened = insert(gradient.next, graphs.cast, gradient, value(wide).dtype)
        for user in users:
            user.replace_input_with(gradient, widened)
    graphs.erase_unused(wide)


FUNCTIONS = entropy.forward.function, entropy.backward.function
LOWERINGS = (Lowering((F.cross_entropy,), _cross_entropy),)
PATTERNS = (Pattern("cast", Call(FUNCTIONS), _views_of_a_cast, _read_narrow),)
