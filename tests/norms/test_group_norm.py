"""GroupNorm's own edge cases, its module and its errors."""

import pytest
import torch

import hybridops
from norm_cases import check_case
from parity import DEVICE, LAYOUTS, assert_values, lay_out, sample, tensor


def test_groups_of_three(backend):
    y = hybridops.group_norm(torch.arange(6.0, device=DEVICE).view(1, 6, 1), 2)
    assert_values(y, [-1.2247, 0, 1.2247] * 2, places=4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_largest_float16(backend, layout):
    signs = tensor([1, -1] * 32, torch.float16).view(2, 2, 4, 4)
    assert torch.equal(hybridops.group_norm(lay_out(60000 * signs, layout), 1), signs)


def test_a_group_of_one_value_gives_the_bias(backend):
    bias = tensor([1.0, 2.0, 3.0])
    assert_values(hybridops.group_norm(sample((2, 3)), 3, None, bias), [1, 2, 3] * 2)


def test_module_loads_torchs_state(backend):
    stock = torch.nn.GroupNorm(3, 30, 1e-3, device=DEVICE)
    torch.nn.init.normal_(stock.weight)
    ours = hybridops.nn.GroupNorm(3, 30, 1e-3, device=DEVICE, activation="gelu")
    ours.load_state_dict(stock.state_dict(), strict=True)
    x, residual = sample((2, 30, 4, 4)), sample((2, 30, 4, 4))
    assert isinstance(ours, torch.nn.GroupNorm)
    torch.testing.assert_close(ours(x, residual), torch.nn.functional.gelu(stock(x) + residual))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_composition_keeps_dtype_and_layout_too(layout):
    with hybridops.use_backend("torch"):
        x = sample((2, 8, 4, 4), torch.bfloat16, layout)
        y = hybridops.group_norm(x, 2, None, torch.ones(8, device=DEVICE))
    assert (y.dtype, y.stride()) == (x.dtype, x.stride())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_groups_of_two_million(backend, layout):
    check_case((1, 128, 512, 1024), torch.bfloat16, layout, mode=32, activation="silu")


@pytest.mark.parametrize(
    ("shape", "groups", "error", "message"),
    [
        ((2, 6, 4), 4, RuntimeError, "num_groups is 4"),
        ((2, 6, 4), 0, RuntimeError, "num_groups is 0"),
        ((2, 6, 4), 2.0, TypeError, "num_groups"),
        ((1, 6, 1), 6, ValueError, "more than 1 value"),
        ((6,), 2, RuntimeError, "x must be"),
    ],
)
def test_bad_arguments(backend, launches, shape, groups, error, message):
    with pytest.raises(error, match=message):
        hybridops.group_norm(torch.ones(shape, device=DEVICE), groups)
    assert not launches
