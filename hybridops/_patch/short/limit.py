"""Which calls are short."""

from typing import Any

import torch
from torch import Tensor

# A patched class has this member if all ops in its module are `of_rows`.
MARK = "_hybridops_short"
# In elements of the input, on the CPU and on a GPU.
_LEAST = 0, 1 << 22


def is_short(module: Any, arguments: Any) -> bool:
    """By the first of the arguments, which may be given by name."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not hasattr(type(module), MARK):
        return False
    x = next(iter(arguments.values() if type(arguments) is dict else arguments), None)
    return type(x) is Tensor and x.numel() < _LEAST[x.is_cuda]
