"""A causal depthwise convolution over sequences that may be packed, continued, or slices."""

from hybridops._base.family import Family
from hybridops._ops.causal.problem import CausalProblem
from hybridops._ops.causal.reference import expected


def _backward(problem: CausalProblem) -> list[CausalProblem]:
    return [problem._replace(direction="backward")]


FAMILY = Family("causal", CausalProblem, expected, backward=_backward)
