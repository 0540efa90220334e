"""`bernoulli_nll`: its checks, its call into the dispatcher, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.tensors import (
    check_companion,
    check_samples,
    contiguous,
    dense,
    laid_out_like,
    new_like,
    readable,
)
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.bernoulli import reference
from hybridops._ops.bernoulli.problem import BernoulliProblem
from hybridops._runtime.replaying.replay import replayed


def _forward(logits: Tensor, target: Tensor, kl: Tensor | None, setting: str) -> Results:
    logits, rows = dense(logits), logits.shape[0]
    options = logits.dtype, target.dtype, (True, kl is not None)
    problem = BernoulliProblem("forward", rows, logits.numel() // rows, *options)
    outputs = logits.new_empty(rows, dtype=torch.float32), new_like(kl)
    inputs = logits, laid_out_like(target, logits), contiguous(kl)
    dispatcher.run(problem, setting, (*inputs, *outputs))
    return outputs


def _backward(
    logits: Tensor,
    target: Tensor,
    grad_loss: Tensor | None,
    grad_elbo: Tensor | None,
    wanted: Sequence[bool],
    setting: str,
) -> Results:
    logits, rows = dense(logits), logits.shape[0]
    inputs = logits, laid_out_like(target, logits)
    given = grad_loss is not None, grad_elbo is not None
    options = logits.dtype, target.dtype, given, (wanted[0], wanted[1])
    problem = BernoulliProblem("backward", rows, logits.numel() // rows, *options)
    full = (torch.empty_like(inputs[i]) if wanted[i] else None for i in (0, 1))
    gradients = *full, new_like(grad_elbo)
    incoming = contiguous(grad_loss), contiguous(grad_elbo)
    dispatcher.run(problem, setting, (*inputs, *incoming, *gradients))
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.setting = inputs[3]


def _gradients(ctx: Any, grad_loss: Tensor | None, grad_elbo: Tensor | None) -> Results:
    logits, target = ctx.saved_tensors
    if operators.composes_backward():
        return reference.gradients(logits, target, grad_loss, grad_elbo)
    wanted = list(ctx.needs_input_grad[:2])
    return _bernoulli.backward(logits, target, grad_loss, grad_elbo, wanted, ctx.setting)


_bernoulli = operators.Operator(
    "bernoulli", (_forward, 2), (_backward, 3), _save, _gradients, outputs=2
)


def loss_and_elbo(logits: Tensor, target: Tensor, kl: Tensor | None) -> Sequence[Tensor]:
    """`bernoulli_nll`; then, with a `kl` from `reparameterize`, minus the sum of the two."""
    check_samples("logits", logits)
    check_companion("target", target, logits, "logits")
    if target.shape != logits.shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but must have that of logits, "
            f"{tuple(logits.shape)}"
        )
    setting = dispatcher.kernel_setting(logits, "logits")
    if setting is None or logits.numel() == 0:
        loss = reference.compose(logits, target)
        return (loss,) if kl is None else (loss, -(loss + kl))
    differentiable = operators.wants_gradient(logits, target, kl)
    return _bernoulli.outputs(differentiable, logits, readable(target), kl, setting)


@replayed
def bernoulli_nll(logits: Tensor, target: Tensor) -> Tensor:
    """The binary cross-entropy of `sigmoid(logits)` against `target`, summed for each sample.

    Both are (N, *). The result is (N,), in float32.
    """
    return loss_and_elbo(logits, target, None)[0]
