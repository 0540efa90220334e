"""A step of decoding, with checked arguments. It has no gradient."""

import torch
from torch import Tensor

from hybridops._base.tensors import contiguous, dtype_of
from hybridops._dispatch import dispatcher, operators
from hybridops._dispatch.operators import Results
from hybridops._ops.causal import op as causal
from hybridops._ops.decode.problem import DecodeProblem
from hybridops._ops.decode.reference import compose


def _decode(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    indices: Tensor | None,
    activation: str | None,
    setting: str,
) -> Results:
    batch, channels, tokens = (*x.shape, 1)[:3]
    y = x.new_empty(x.shape) if x.dim() == 2 else causal.empty_like(x)
    sizes = batch, channels, tokens, state.shape[0], state.shape[2]
    sample, channel, position = (*x.stride(), 0)[:3]
    strides = (sample, channel, position), (state.stride(0), state.stride(1), state.stride(2))
    dtypes = x.dtype, state.dtype, weight.dtype, dtype_of(bias)
    options = activation, counts is not None, indices is not None
    memory = *sizes, *strides, causal.is_channels_last(y)
    problem = DecodeProblem("forward", *(*memory, weight.shape[1], *dtypes, *options))
    small = map(contiguous, (weight, bias, counts, indices))
    dispatcher.run(problem, setting, (x, state if problem.kept else None, *small, y))
    return (y,)


_registered = operators.Registered("decode", _decode, 1, mutates=("state",))


def decode(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    indices: Tensor | None,
    activation: str | None,
) -> Tensor:
    """x is (batch, channels) or (batch, channels, tokens)."""
    setting = dispatcher.kernel_setting(x)
    if setting is None or x.numel() == 0 or state.shape[0] == 0:
        with torch.no_grad():
            tokens = x if x.dim() == 3 else x[..., None]
            y = compose(tokens, state, weight, bias, counts, indices, activation)
        return y.reshape(x.shape)
    integers = (None if each is None else each.to(torch.int32) for each in (counts, indices))
    (found,) = _registered(x, state, weight, bias, *integers, activation, setting)
    assert found is not None
    return found
