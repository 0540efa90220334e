"""The weights of several convolutions, cast and turned into the other layout in one launch."""

from hybridops._base.family import Family
from hybridops._ops.weights import reference
from hybridops._ops.weights.problem import WeightsProblem

FAMILY = Family("weights", WeightsProblem, reference.expected, fallback=reference.run)
