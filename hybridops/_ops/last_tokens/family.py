"""The last tokens of sequences that lie end to end: the states from which decoding goes on."""

from hybridops._base.family import Family
from hybridops._ops.last_tokens.problem import LastTokensProblem
from hybridops._ops.last_tokens.reference import expected

FAMILY = Family("last_tokens", LastTokensProblem, expected)
