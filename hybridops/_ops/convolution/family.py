"""Dense convolutions, by the fastest of cuDNN's routes."""

from hybridops._base.family import Family
from hybridops._ops.convolution import branching, sequences
from hybridops._ops.convolution.patterns import PATTERNS
from hybridops._ops.convolution.problem import ConvolutionProblem
from hybridops._ops.convolution.rules import RULES

_RULES = branching.RULE, sequences.RULE, *RULES
FAMILY = Family(
    "convolution",
    ConvolutionProblem,
    rules=_RULES,
    is_library=True,
    patterns=PATTERNS,
)
