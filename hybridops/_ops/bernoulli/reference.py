"""The binary cross-entropy by PyTorch's ops."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from hybridops._base.tensors import per_sample, sum_per_sample, widened
from hybridops._ops.bernoulli.problem import BernoulliProblem


def compose(logits: Tensor, target: Tensor) -> Tensor:
    logits = widened(logits)
    terms = F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none")
    return sum_per_sample(terms)


def gradients(
    logits: Tensor, target: Tensor, grad_loss: Tensor | None, grad_elbo: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of the logits, the target and the `kl` in `elbo = -(loss + kl)`."""
    grad_kl = None if grad_elbo is None else -grad_elbo
    given = [each for each in (grad_loss, grad_kl) if each is not None]
    wide, incoming = logits.float(), per_sample(sum(given[1:], given[0]), logits)
    grad_logits, grad_target = incoming * (wide.sigmoid() - target), -incoming * wide
    return grad_logits.to(logits.dtype), grad_target.to(target.dtype), grad_kl


def expected(problem: BernoulliProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    logits, target = (given[name].view(problem.rows, -1) for name in ("logits", "target"))
    target.sigmoid_()
    if problem.direction == "forward":
        loss = compose(logits, target)
        return {"loss": loss, "elbo": -(loss + given.get("kl", 0))}
    found = gradients(logits, target, given.get("grad_loss"), given.get("grad_elbo"))
    return dict(zip(("grad_logits", "grad_target", "grad_kl"), found, strict=True))
