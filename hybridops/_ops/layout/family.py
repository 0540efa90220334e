"""A change between the contiguous and the channels-last layout."""

from hybridops._base.family import Family
from hybridops._ops.layout.problem import LayoutProblem
from hybridops._ops.layout.reference import expected

FAMILY = Family("layout", LayoutProblem, expected)
