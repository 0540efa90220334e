"""The causal convolution, by PyTorch's own."""

import torch
import torch.nn.functional as F


def stock_convolution(x, weight, bias=None, initial_states=None, activation=None):
    before = (
        x.new_zeros(*x.shape[:2], weight.shape[1] - 1) if initial_states is None else initial_states
    )
    parameters = weight.to(x.dtype)[:, None], None if bias is None else bias.to(x.dtype)
    y = F.conv1d(torch.cat((before, x), -1), *parameters, groups=x.shape[1])
    return F.silu(y) if activation else y


def assert_equal(found, expected):
    """In their values, whatever their strides."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
