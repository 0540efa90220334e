"""The references, and the functions that mamba_ssm calls from its own autograd Functions."""

import pytest
import torch

from hybridops.compat import causal_conv1d as ours
from parity import DEVICE, assert_ran, sample, vector
from sequences import assert_equal, stock_convolution

pytestmark = pytest.mark.usefixtures("full_precision")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def leaves(length, width=4):
    shapes = (2, 8, length), (8, width), (8,), (2, 8, width - 1)
    return [vector(each).requires_grad_() for each in shapes]


@pytest.mark.parametrize("order", ["b d l", "d b l", "b l d"])
def test_as_a_fused_scan_calls_them(backend, launches, order):
    """x is half of a projection, and its gradient goes into half of another tensor."""
    axes = ["bdl".index(each) for each in order.split()]
    xz, dxz = (torch.empty_permuted((2, 16, 12), axes, device=DEVICE).normal_() for _ in range(2))
    (x, _), (dx, dz), (_, weight, bias, _) = xz.chunk(2, 1), dxz.chunk(2, 1), leaves(12)
    dout, before = sample(x.shape), dz.clone()
    y = ours.causal_conv1d_fwd_function(x, weight, bias, None, None, None, True)
    found = ours.causal_conv1d_bwd_function(x, weight, bias, dout, *[None] * 3, dx, False, True)
    expected = stock_convolution(x := x.detach().requires_grad_(), weight, bias, None, "silu")
    torch.testing.assert_close(y, expected, **CLOSE)
    gradients = torch.autograd.grad(expected, (x, weight, bias), dout)
    torch.testing.assert_close(found, (*gradients, None), **CLOSE)
    assert found[0] is dx
    assert not y.requires_grad
    assert y.stride(2 if order.endswith("l") else 1) == 1
    assert_equal(dz, before)
    assert_ran(launches, backend)


@pytest.mark.parametrize(("length", "width"), [(9, 4), (2, 4), (5, 1), (3, 70)])
def test_the_gradients_of_both_states(backend, length, width):
    x, weight, bias, initial = given = leaves(length, width)
    final, dout, dfinal = torch.empty_like(initial), sample(x.shape), vector(initial.shape)
    y = ours.causal_conv1d_fwd_function(x, weight, bias, None, initial, final, False)
    found = ours.causal_conv1d_bwd_function(
        x, weight, bias, dout, None, initial, dfinal, None, True, False
    )
    expected = stock_convolution(*given), torch.cat((initial, x), -1)[..., length:]
    torch.testing.assert_close((y, final), expected, **CLOSE)
    torch.testing.assert_close(found, torch.autograd.grad(expected, given, (dout, dfinal)), **CLOSE)


def test_packed_sequences(backend):
    *given, _ = leaves(9)
    ids, dout = torch.arange(18, device=DEVICE).view(2, 9) // 4, sample((2, 8, 9))
    found = ours.causal_conv1d_bwd_function(*given, dout, ids, None, None, None, False, True)
    y = ours.causal_conv1d_ref(*given, activation="silu", seq_idx=ids)
    torch.testing.assert_close(found[:3], torch.autograd.grad(y, given, dout), **CLOSE)


def test_the_references_need_no_kernel(backend, launches):
    x, weight, bias, state = (each.detach() for each in leaves(5))
    expected = stock_convolution(x, weight, bias, state, "silu"), x[..., 2:]
    found = ours.causal_conv1d_ref(x, weight, bias, state, True, None, "silu")
    torch.testing.assert_close(found, expected, **CLOSE)
    y = ours.causal_conv1d_update_ref(x, own := state.clone(), weight, bias, "silu")
    torch.testing.assert_close((y, own), expected, **CLOSE)
    assert not launches
    y = ours.causal_conv1d_update_function(x, state, weight, bias, True, None, None)
    torch.testing.assert_close((y, state), expected, **CLOSE)
    assert launches
