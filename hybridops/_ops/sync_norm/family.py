"""BatchNorm over the batches of several ranks."""

from hybridops._base.family import Family
from hybridops._ops.sync_norm.problem import SyncNormProblem
from hybridops._ops.sync_norm.reference import expected

FAMILY = Family("sync_norm", SyncNormProblem, expected)
