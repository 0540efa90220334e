"""The last tokens of each sequence, with checked arguments. They have no gradient."""

import torch
from torch import Tensor

from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.last_tokens.problem import LastTokensProblem
from hybridops._ops.last_tokens.reference import compose


def _gather(x: Tensor, bounds: Tensor, kept: int, setting: str) -> Results:
    sequences, (tokens, channels) = bounds.shape[0] - 1, x.shape
    y = x.new_empty((sequences, kept, channels))
    sizes = sequences, kept, tokens, channels, x.stride(0), x.stride(1)
    problem = LastTokensProblem("forward", *sizes, x.dtype)
    dispatcher.run(problem, setting, (x, bounds.contiguous(), y))
    return (y,)


_registered = operators.Registered("last_tokens", _gather, 1)


def last_tokens(x: Tensor, bounds: Tensor, kept: int) -> Tensor:
    """The result is (sequences, kept, channels)."""
    setting, x = dispatcher.kernel_setting(x), x.detach()
    if setting is None or x.numel() == 0 or kept == 0 or bounds.shape[0] == 1:
        return compose(x, bounds, kept)
    (found,) = _registered(x, bounds.to(torch.int32), kept, setting)
    assert found is not None
    return found
