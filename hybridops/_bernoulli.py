"""`bernoulli_nll`: its checks, its call into the dispatcher, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops import _bernoulli_reference as reference
from hybridops import _dispatch, _operator
from hybridops._bernoulli_problem import BernoulliProblem
from hybridops._operator import Results
from hybridops._tensors import check_companion, check_samples, dense, laid_out_like, readable


def _forward(logits: Tensor, target: Tensor, setting: str) -> Results:
    logits, rows = dense(logits), logits.shape[0]
    problem = BernoulliProblem("forward", rows, logits.numel() // rows, logits.dtype, target.dtype)
    loss = logits.new_empty(rows, dtype=torch.float32)
    _dispatch.run(problem, setting, (logits, laid_out_like(target, logits), loss))
    return (loss,)


def _backward(
    logits: Tensor, target: Tensor, grad_loss: Tensor, wanted: Sequence[bool], setting: str
) -> Results:
    logits, rows = dense(logits), logits.shape[0]
    inputs = logits, laid_out_like(target, logits)
    options = logits.dtype, target.dtype, (wanted[0], wanted[1])
    problem = BernoulliProblem("backward", rows, logits.numel() // rows, *options)
    gradients = [torch.empty_like(inputs[i]) if wanted[i] else None for i in (0, 1)]
    _dispatch.run(problem, setting, (*inputs, grad_loss.contiguous(), *gradients))
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], _: Results) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.setting = inputs[2]


def _gradients(ctx: Any, grad_loss: Tensor) -> Results:
    logits, target = ctx.saved_tensors
    if torch.is_grad_enabled():
        return reference.gradients(logits, target, grad_loss)
    wanted = list(ctx.needs_input_grad[:2])
    return _registered_backward(logits, target, grad_loss, wanted, ctx.setting)


_registered_backward = _operator.Registered(
    "bernoulli_backward",
    _backward,
    "Tensor logits, Tensor target, Tensor grad_loss, bool[] wanted, str setting",
    results=2,
)
_registered_forward = _operator.Registered(
    "bernoulli", _forward, "Tensor logits, Tensor target, str setting", results=1
)
_bernoulli = _operator.Operator(_registered_forward, _save, _gradients)


def bernoulli_nll(logits: Tensor, target: Tensor) -> Tensor:
    """The binary cross-entropy of `sigmoid(logits)` against `target`, summed for each sample.

    Both are (N, *). The result is (N,), in float32.
    """
    check_samples("logits", logits)
    check_companion("target", target, logits, "logits")
    if target.shape != logits.shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but must have that of logits, "
            f"{tuple(logits.shape)}"
        )
    setting = _dispatch.kernel_setting(logits, "logits")
    if setting is None or logits.numel() == 0:
        return reference.compose(logits, target)
    recorded = _operator.wants_gradient(logits, target)
    return _bernoulli(recorded, logits, readable(target), setting)
