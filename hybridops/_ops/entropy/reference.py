"""The cross-entropy of each row, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._base.tensors import widened
from hybridops._ops.entropy.problem import EntropyProblem


def _capped(logits: Tensor, softcap: float) -> Tensor:
    return torch.tanh(widened(logits) / softcap) * softcap if softcap else widened(logits)


def compose(
    logits: Tensor,
    places: Tensor,
    shares: Tensor,
    weight: Tensor | None,
    smoothing: float,
    softcap: float,
) -> Tensor:
    """EntropyProblem tells what these are. A `softcap` of 0 is none."""
    surprises = -_capped(logits, softcap).log_softmax(1)
    losses = surprises.gather(1, places.clamp(min=0)[:, None])[:, 0] * shares
    if smoothing:
        spread = (surprises if weight is None else surprises * weight).mean(1)
        losses = (1 - smoothing) * losses + smoothing * spread
    return losses.masked_fill(places < 0, 0)


def expected(
    problem: EntropyProblem, given: Mapping[str, Tensor], smoothing: float, softcap: float
) -> dict[str, Tensor]:
    smoothing, softcap = smoothing * problem.smoothed, softcap * problem.capped
    logits, weight = given["logits"].view(problem.rows, -1), given.get("weight")
    places, shares = given["places"].remainder_(problem.classes + 1).sub_(1), given["shares"]
    capped = _capped(logits, softcap)
    top, spread = capped.amax(1), 1 if weight is None else weight.mean()
    total = (1 - smoothing) * shares + smoothing * spread
    statistics = torch.stack([top, capped.logsumexp(1) - top, total], 1)
    found = {"statistics": statistics}
    found["losses"] = compose(logits, places, shares, weight, smoothing, softcap)
    if problem.direction == "forward":
        return found
    if problem.direction == "backward":
        given["statistics"].copy_(statistics.flatten())
    # Most gradients would otherwise be too small for a fault to show.
    incoming = given["grad_losses"].mul_(min(problem.classes, 1000))
    labels = torch.zeros_like(capped).scatter_(1, places.clamp(min=0)[:, None], shares[:, None])
    labels = (1 - smoothing) * labels + smoothing / problem.classes * (
        1 if weight is None else weight
    )
    slopes = capped.softmax(1).mul_(total[:, None]).sub_(labels)
    slopes *= 1 - (capped / softcap).square() if softcap else 1
    return found | {"grad_logits": slopes.mul_(incoming.masked_fill(places < 0, 0)[:, None])}
