"""What runs in the place of a graph's cross-entropy, and of the linear layer before it."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._dispatch import operators
from hybridops._ops.entropy import linear
from hybridops._ops.entropy.op import Options, cross_entropy
from hybridops._runtime import torch_private


class Form(NamedTuple):
    """The loss counts the `rows` that this index takes. The two dtypes are stock's."""

    options: Options
    rows: tuple[Any, ...]
    logits: torch.dtype
    loss: torch.dtype


def _may_look(hook: Any) -> bool:
    """FSDP hooks every result, only to learn when backward begins."""
    home = getattr(getattr(hook, "func", hook), "__module__", None)
    return not str(home).startswith("torch.distributed.fsdp")


class _BesideLogits(torch.autograd.Function):
    """The loss. Its gradient goes straight to the layer, unless the user may see the logits'."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, tail: Any, *layer: Any) -> Tensor:
        ctx.logits, ctx.hooks, ctx.tail = weakref.ref(logits), torch_private.hooks_of(logits), tail
        ctx.save_for_backward(*layer)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        held, rest = ctx.logits(), [None] * 6
        may_be_asked = held is not None and (held.retains_grad or torch_private.picks_gradients())
        if not (may_be_asked or any(map(_may_look, ctx.hooks.values()))):
            return incoming, None, *rest
        *layer, target, weight = ctx.saved_tensors
        with torch.enable_grad(), torch_private.without_autocast():
            loss = ctx.tail(logits := F.linear(*layer), target, weight).view_as(incoming)
        deeper = torch.is_grad_enabled()
        return None, *torch.autograd.grad(loss, logits, incoming, create_graph=deeper), *rest


def head_loss(
    layer: Sequence[Any], logits: Tensor | None, target: Tensor, weight: Tensor | None, form: Any
) -> Tensor:
    """The layer is an input, a weight and any bias. Its `logits` are given if others read them."""
    form = Form(Options(*form[0]), *form[1:])
    x, matrix = (each.to(form.logits) for each in layer[:2])
    bias = None if layer[2] is None else layer[2].to(form.logits)
    # Stock keeps the input only for the weight's gradient, so the user may change it otherwise.
    layer, shape = (x if matrix.requires_grad else x.clone(), matrix, bias), target.shape
    every = target.new_full(x.shape[:-1], form.options.ignore_index)
    every[form.rows] = target.reshape(every[form.rows].shape)
    with torch_private.without_autocast():
        loss = linear.of_layer(layer, every, weight, form.options, logits)

    def tail(logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        rows = logits.reshape(-1, logits.shape[-1])
        return cross_entropy(rows, target.view(-1), weight, **form.options._asdict())

    if logits is not None and not operators.is_traced(logits):
        loss = _BesideLogits.apply(loss, logits, tail, *layer, every, weight)
    return (loss[form.rows].reshape(shape) if loss.dim() else loss).to(form.loss)


def turned_head_loss(layer: Sequence[Any], *rest: Any) -> Tensor:
    """For the factors of a `matmul`."""
    return head_loss((layer[0], layer[1].mT, None), *rest)
