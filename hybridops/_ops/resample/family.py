"""The pools, the resizes and the pads of a graph that no other family takes."""

from hybridops._base.family import Family
from hybridops._ops.resample import op, reference
from hybridops._ops.resample.patterns import PATTERNS
from hybridops._ops.resample.problem import ResampleProblem

FAMILY = Family(
    "resample",
    ResampleProblem,
    reference.expected,
    fallback=reference.run,
    patterns=PATTERNS,
    any_strides=(op.forward, op.backward),
    read_slices=(op.forward, op.backward),
)
