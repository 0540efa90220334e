"""The weight and the bias of a convolution that also does the work of the BatchNorm after it."""

from hybridops._base.family import Family
from hybridops._ops.fold.problem import FoldProblem
from hybridops._ops.fold.reference import expected

FAMILY = Family("fold", FoldProblem, expected)
