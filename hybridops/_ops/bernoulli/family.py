"""The binary cross-entropy from logits, summed for each sample."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.family import Family
from hybridops._base.workload import Model, Tensors, Workload
from hybridops._ops.bernoulli.op import bernoulli_nll
from hybridops._ops.bernoulli.problem import BernoulliProblem
from hybridops._ops.bernoulli.reference import expected


def _bernoulli(make: Tensors) -> tuple[Model, Model]:
    target = make.fixed().sigmoid_()

    def stock(logits: Tensor) -> Tensor:
        terms = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return terms.flatten(1).sum(1, dtype=torch.promote_types(terms.dtype, torch.float32))

    return partial(bernoulli_nll, target=target), stock


def _backward(problem: BernoulliProblem) -> list[BernoulliProblem]:
    """Training uses the ELBO if there is one, and wants only the gradient of the logits."""
    elbo = problem.outputs[1]
    return [
        problem._replace(direction="backward", outputs=(not elbo, elbo), gradients=(True, False))
    ]


FAMILY = Family(
    "bernoulli",
    BernoulliProblem,
    expected,
    backward=_backward,
    ops={"bernoulli_nll": _bernoulli},
    workloads=[Workload.of("nll", _bernoulli, (4096, 12288), dtype=torch.bfloat16)],
    samples=["bernoulli_nll shape=3x4x6x5"],
)
