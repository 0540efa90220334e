"""The moments of all ranks, from those of each. SyncBatchNorm uses it."""

from hybridops._base.family import Family
from hybridops._ops.merge.problem import MergeProblem
from hybridops._ops.merge.reference import expected

FAMILY = Family("merge", MergeProblem, expected)
