"""What we use of torch's private API."""

from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function")
_C: Any = torch._C


def constant(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def share_memory(first: Tensor, second: Tensor) -> bool:
    return bool(_C._is_alias_of(first, second))


def has_other_owners(tensor: Any) -> bool:
    """Whether a view, or autograd, holds the tensor."""
    return bool(tensor._use_count() > 1)


def has_native_batch_norm(x: Tensor, *arguments: Any) -> bool:
    """Whether `batch_norm` with these arguments runs torch's own kernel, and not cuDNN's."""
    mean, var, weight, bias, training, _, eps = arguments
    if weight is None or bias is None:
        return True
    # The binding takes no None, and cuDNN trains with and without running statistics alike.
    running = (weight, weight) if mean is None else (mean, var)
    backend = _C._select_batch_norm_backend(x, weight, bias, *running, bool(training), eps)
    return bool(backend == _C._BatchNormBackend.Native)
