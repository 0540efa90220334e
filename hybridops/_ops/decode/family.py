"""The next few positions of a causal convolution, from a state that is updated in place."""

from hybridops._base.family import Family
from hybridops._ops.decode.problem import DecodeProblem
from hybridops._ops.decode.reference import expected

FAMILY = Family("decode", DecodeProblem, expected)
