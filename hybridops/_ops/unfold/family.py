"""The windows of a convolution as channels, for those that cuDNN runs poorly as they are."""

from hybridops._base.family import Family
from hybridops._ops.unfold import reference
from hybridops._ops.unfold.problem import UnfoldProblem

FAMILY = Family("unfold", UnfoldProblem, reference.expected, fallback=reference.run)
