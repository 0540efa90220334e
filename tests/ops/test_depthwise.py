"""Parity of depthwise_conv1d with float64, and its edge cases."""

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops import depthwise_conv1d
from hybridops._runtime import override
from norm_cases import STOCK_ACTIVATIONS, widened
from parity import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_ran,
    assert_values,
    clear_of_kinks,
    compare,
    each_candidate,
    lay_out,
    only_with_full,
    sample,
    tensor,
    vector,
)

pytestmark = [
    pytest.mark.usefixtures("full_precision"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def stock(x, weight, bias=None, padding="same", dilation=1, input_bias=None, activation=None):
    y = x.contiguous() if input_bias is None else x + input_bias.to(x.dtype)[:, None]
    if padding == "causal":
        y, padding = F.pad(y, (dilation * (weight.shape[-1] - 1), 0)), 0
    weight, bias = (
        weight.to(x.dtype).view(x.shape[1], 1, -1),
        bias if bias is None else bias.to(x.dtype),
    )
    y = F.conv1d(y.clone(), weight, bias, 1, padding, dilation, x.shape[1])
    return STOCK_ACTIVATIONS[activation](y)


def arguments_for(x, width, biases=("bias", "input_bias"), parameters="float32", **options):
    dtype = x.dtype if parameters == "same" else torch.float32
    weight = vector((x.shape[1], 1, width), dtype) / width**0.5
    return (
        {"x": x, "weight": weight} | {name: vector(x.shape[1], dtype) for name in biases} | options
    )


def check(shape, width, dtype=torch.float32, layout="contiguous", x=None, **options):
    arguments = arguments_for(sample(shape, dtype, layout) if x is None else x, width, **options)
    before = stock(**widened(arguments) | {"activation": None})
    gradient = clear_of_kinks(torch.randn_like(before), before, options.get("activation"))
    results = compare(depthwise_conv1d, stock, arguments, lay_out(gradient.to(dtype), layout))
    # PyTorch's own gradient has a layout of its choosing.
    for name in ("y",) if override.backend() == "torch" else ("y", "gradient of x"):
        assert lay_out(results[name], layout).data_ptr() == results[name].data_ptr()


@pytest.mark.options(
    activation=[None, "relu", "silu", "gelu", "hardswish"],
    dtype=DTYPES,
    layout=LAYOUTS,
    biases=[(), ("bias",), ("bias", "input_bias")],
    parameters=["float32", "same"],
)
def test_options(backend, launches, case):
    check((2, 8, 40), 3, **case)
    assert_ran(launches, backend)


@pytest.mark.options(
    taps=[(1, 1), (2, 1), (4, 3), (9, 1), (3, 16)],
    padding=["same", "valid", "causal", 2, 21],
    shape=[(2, 8, 48), (3, 3, 37)],
    dtype=DTYPES[:2],
    layout=LAYOUTS,
    activation=[None, "silu"],
)
def test_geometry(backend, launches, case):
    width, dilation = case["taps"]
    check(width=width, dilation=dilation, **{k: v for k, v in case.items() if k != "taps"})
    assert_ran(launches, backend)


@pytest.mark.parametrize(
    ("width", "layout", "options"),
    [
        (64, "contiguous", {}),
        (19, "channels_last", {"activation": "silu"}),
        (67, "contiguous", {"activation": "gelu"}),
        (66, "channels_last", {}),
        *((2, layout, {"dilation": 300, "padding": "causal"}) for layout in LAYOUTS),
    ],
)
def test_wide_windows(backend, layout, width, options):
    check((1, 4, 70 + options.get("dilation", 0)), width, layout=layout, **options)


@both_layouts
def test_rows_of_several_stretches(backend, layout):
    check((1, 8, 4500), 3, layout=layout, activation="silu", dilation=5, padding=12)


@pytest.mark.options(
    taps=[(31, "same"), (12, "causal"), (9, "valid"), (3, 5)],
    shape=[(2, 3, 64), (1, 4, 4400)],
    dtype=DTYPES[:2],
    activation=[None, "silu"],
)
def test_rows_of_whole_vectors(backend, case):
    width, padding = case["taps"]
    check(width=width, padding=padding, **{k: v for k, v in case.items() if k != "taps"})


LARGE_CASES = [
    ((37, 130, 2048), 4, {"dtype": torch.bfloat16, "padding": "causal", "activation": "silu"}),
    ((41, 150, 999), 31, {"dtype": torch.float16}),
    ((9, 70, 5000), 31, {"dtype": torch.bfloat16, "activation": "silu"}),
    ((2, 5, 300_001), 3, {"dilation": 64, "activation": "gelu", "padding": "valid"}),
    ((19, 264, 1500), 9, {"layout": "channels_last", "activation": "gelu", "dilation": 2}),
    ((70_000, 6, 5), 2, {"layout": "channels_last", "dtype": torch.bfloat16}),
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize(("shape", "width", "options"), only_with_full(LARGE_CASES, 3, 4), ids=str)
@pytest.mark.long
def test_every_candidate(monkeypatch, launches, name, shape, width, options):
    for _ in each_candidate(monkeypatch, launches, name):
        check(shape, width, **options)


def test_known_values(backend):
    x, ones = tensor([[[1, 2, 3]]]), torch.ones(1, 4, device=DEVICE)
    assert_values(depthwise_conv1d(x, ones, padding=2), [3, 6, 6, 5])
    assert_values(depthwise_conv1d(x[0], ones), [6, 6, 5])
    assert_values(depthwise_conv1d(0 * x, ones[:, :3], input_bias=tensor([1])), [2, 3, 2])
    y = depthwise_conv1d(tensor([[[-100, -2.7, 12, 100]]]), ones[:, :1], activation="gelu")
    assert_values(y, [0, -0.009361, 12, 100])


@both_layouts
def test_nan_stays_in_its_windows(backend, layout):
    x = sample((3, 3, 37), layout=layout)
    x[1, 1, [0, -1]] = torch.nan
    arguments = arguments_for(x, 3, activation="relu")
    assert torch.equal(depthwise_conv1d(**arguments).isnan(), stock(**widened(arguments)).isnan())


def test_a_kernel_longer_than_the_input(backend):
    check((2, 4, 2), 9)


def test_a_misaligned_input_of_16_bits(backend):
    check(None, 3, torch.float16, x=sample((1, 200), torch.float16)[0, 1:129].view(2, 4, 16))


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@both_layouts
def test_more_than_two_to_the_31_elements(backend, layout):
    """Every sample is the same, so one of them gives the expected result."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    one, results = sample((1, 32, 1024), torch.bfloat16, layout), []
    arguments = arguments_for(one, 3, activation="silu")
    for batch in (1, 70_000):
        x = one.new_empty_strided((batch, *one.shape[1:]), one.stride()).copy_(one).requires_grad_()
        y = depthwise_conv1d(**arguments | {"x": x})
        found = y.detach(), *torch.autograd.grad(y, x, x.detach())
        results.append([each(of, 0) for of in found for each in (torch.amin, torch.amax)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=2**-7)


@pytest.mark.parametrize("padding", ["same", "causal", 1])
def test_the_torch_backend(launches, padding):
    with hybridops.use_backend("torch"):
        check((2, 4, 9), 4, layout="channels_last", padding=padding, activation="gelu")
    assert not launches


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(3, 1, 3, device=DEVICE)}, RuntimeError, r"weight must be \(4, 1, K"),
        ({"weight": torch.ones(4, 2, 3, device=DEVICE)}, RuntimeError, "weight must be"),
        ({"input_bias": torch.ones(3, device=DEVICE)}, RuntimeError, "input_bias should contain"),
        ({"padding": "full"}, ValueError, "same, valid, causal"),
        ({"padding": -1}, RuntimeError, "padding is -1"),
        ({"padding": 2**40}, RuntimeError, "the limit is"),
        ({"padding": "valid", "dilation": 3}, RuntimeError, "weight spans 7 positions"),
        ({"dilation": 0}, RuntimeError, "dilation is 0"),
        ({"dilation": 1.5}, TypeError, "dilation"),
        ({"x": torch.ones(2, 4, 6, dtype=torch.int64)}, RuntimeError, "x must have a floating"),
    ],
)
def test_bad_arguments(launches, change, error, message):
    with hybridops.use_backend("triton"), pytest.raises(error, match=message):
        depthwise_conv1d(**arguments_for(sample((2, 4, 6)), 3) | change)
    assert not launches
