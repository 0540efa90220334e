"""The mask of a graph's dropout, which is the one that PyTorch would draw."""

from hybridops._base.family import Family
from hybridops._ops.dropout.patterns import PATTERNS
from hybridops._ops.dropout.problem import DropoutProblem
from hybridops._ops.dropout.reference import expected

FAMILY = Family("dropout", DropoutProblem, expected, patterns=PATTERNS)
