"""Folds a BatchNorm into a weight. For checked tensors that no gradient or tracer follows."""

import torch
from torch import Tensor

from hybridops._base.tensors import dense
from hybridops._dispatch import dispatcher
from hybridops._ops.fold.problem import FoldProblem
from hybridops._runtime.replaying.replay import replayed

# The running mean and variance, the weight, the bias, and eps.
Norm = tuple[Tensor, Tensor, Tensor, Tensor, float]


@replayed
def fold(
    weight: Tensor, norm: Norm, term: Tensor | None, dtype: torch.dtype, setting: str
) -> tuple[Tensor, Tensor]:
    """The new weight and the new bias. That includes any `term`, which has the dtype already."""
    weight, channels = dense(weight), weight.shape[0]
    results = torch.empty_like(weight, dtype=dtype), weight.new_empty(channels, dtype=dtype)
    sizes, dtypes = (channels, weight.numel() // channels), (dtype, weight.dtype, norm[0].dtype)
    problem = FoldProblem("forward", *sizes, *dtypes, term is not None)
    of_norm = (each.contiguous() for each in norm[:4])
    dispatcher.run(problem, setting, (weight, *of_norm, term, *results), norm[4:])
    return results
