"""Dense convolutions, by the fastest of cuDNN's routes."""

from hybridops._base.family import Family
from hybridops._ops.convolution import folding, patterns, routing
from hybridops._ops.convolution.problem import ConvolutionProblem

FAMILY = Family(
    "convolution",
    ConvolutionProblem,
    is_library=True,
    patterns=(*patterns.PATTERNS, *folding.PATTERNS, *routing.PATTERNS),
)
