"""What runs in the place of a graph's cross-entropy, and of the linear layer before it."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._dispatch import dispatcher, operators
from hybridops._ops.entropy import linear
from hybridops._ops.entropy.op import Options, cross_entropy
from hybridops._ops.pointwise import formulas
from hybridops._ops.pointwise.functions import f
from hybridops._ops.pointwise.values import Value
from hybridops._runtime import torch_private


class Form(NamedTuple):
    """The loss counts the `rows` that this index takes. The two dtypes are stock's."""

    options: Options
    rows: tuple[Any, ...]
    logits: torch.dtype
    loss: torch.dtype
    shows_capped: bool

    @property
    def cap(self) -> float | None:
        """That of the logits which others read."""
        return self.options.softcap if self.shows_capped else None


def _may_look(hook: Any) -> bool:
    """FSDP hooks every result, only to learn when backward begins."""
    home = getattr(getattr(hook, "func", hook), "__module__", None)
    return not str(home).startswith("torch.distributed.fsdp")


def _as_stock_caps(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _cap(x: Value, cap: float) -> Sequence[Value]:
    return (f.tanh(x / cap) * cap,)


class _Capped(torch.autograd.Function):
    """Caps the layer's logits in their own memory. If they get a gradient, it makes them again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, cap: float, setting: str, *layer: Any) -> Tensor:
        ctx.again = lambda *given: _as_stock_caps(F.linear(*given), cap)
        ctx.save_for_backward(*layer)
        ctx.set_materialize_grads(False)
        formulas.compute(_cap, (logits,), (logits,), cap, setting=setting)
        return logits.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> Any:
        if incoming is None:
            return (None,) * 6
        return None, None, None, *operators.differentiate(ctx.again, ctx.saved_tensors, incoming)


def _capped(logits: Tensor, cap: float, layer: Sequence[Any]) -> Any:
    if operators.is_traced(logits) or not (setting := dispatcher.kernel_setting(logits)):
        return _as_stock_caps(logits, cap)
    return _Capped.apply(logits.detach(), cap, setting, *layer)


class _BesideLogits(torch.autograd.Function):
    """The loss. Its gradient goes straight to the layer, unless the user may see the logits'."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, form: Form, *layer: Any) -> Tensor:
        ctx.logits, ctx.hooks, ctx.form = weakref.ref(logits), torch_private.hooks_of(logits), form
        ctx.save_for_backward(*layer)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        held, rest = ctx.logits(), [None] * 6
        may_be_asked = held is not None and (held.retains_grad or torch_private.picks_gradients())
        if not (may_be_asked or any(map(_may_look, ctx.hooks.values()))):
            return incoming, None, *rest
        (*layer, target, weight), form = ctx.saved_tensors, ctx.form
        options = form.options._asdict() | ({"softcap": None} if form.cap else {})
        with torch.enable_grad(), torch_private.without_autocast():
            rows = (logits := _as_stock_caps(F.linear(*layer), form.cap)).flatten(0, -2)
            loss = cross_entropy(rows, target.view(-1), weight, **options).view_as(incoming)
        deeper = torch.is_grad_enabled()
        return None, *torch.autograd.grad(loss, logits, incoming, create_graph=deeper), *rest


def head_loss(
    layer: Sequence[Any], logits: Tensor | None, target: Tensor, weight: Tensor | None, form: Any
) -> tuple[Any, ...]:
    """The layer is an input, a weight and any bias. Its `logits` are given if others read them.

    It gives the loss, and then the capped logits if the form shows those.
    """
    form = Form(Options(*form[0]), *form[1:])
    x, matrix = (each.to(form.logits) for each in layer[:2])
    bias = None if layer[2] is None else layer[2].to(form.logits)
    # Stock keeps the input only for the weight's gradient, so the user may change it otherwise.
    layer, shape = (x if matrix.requires_grad else x.clone(), matrix, bias), target.shape
    every = target.new_full(x.shape[:-1], form.options.ignore_index)
    every[form.rows] = target.reshape(every[form.rows].shape)
    with torch_private.without_autocast():
        loss = linear.of_layer(layer, every, weight, form.options, logits)
    if logits is not None:
        logits = _capped(logits, form.cap, layer) if form.cap else logits
        if not operators.is_traced(logits):
            loss = _BesideLogits.apply(loss, logits, form, *layer, every, weight)
    loss = (loss[form.rows].reshape(shape) if loss.dim() else loss).to(form.loss)
    return (loss, logits) if form.cap else (loss,)


def turned_head_loss(layer: Sequence[Any], *rest: Any) -> tuple[Any, ...]:
    """For the factors of a `matmul`."""
    return head_loss((layer[0], layer[1].mT, None), *rest)
