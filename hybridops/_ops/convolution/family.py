"""Dense convolutions, by the fastest of cuDNN's routes."""

from hybridops._base.family import Family
from hybridops._ops.convolution import branching
from hybridops._ops.convolution.problem import ConvolutionProblem
from hybridops._ops.convolution.rules import RULES

FAMILY = Family("convolution", ConvolutionProblem, rules=(branching.RULE, *RULES), is_library=True)
