"""Printed expressions, which the graph backend makes of whatever is elementwise."""

from hybridops._base.family import Family
from hybridops._ops.pointwise import reference
from hybridops._ops.pointwise.problem import PointwiseProblem

FAMILY = Family(
    "pointwise",
    PointwiseProblem,
    reference.expected,
    # The user's arithmetic may cancel, or may turn a last bit into a whole step.
    outliers=1e-3,
    stand_in=reference.run,
)
