"""`depthwise_conv2d` and its module."""

import random

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem, Window
from hybridops._runtime import backends
from norm_cases import STOCK_ACTIVATIONS
from parity import (
    DEVICE,
    DTYPES,
    GPUS,
    LAYOUTS,
    assert_ran,
    assert_values,
    compare,
    each_candidate,
    lay_out,
    sample,
    tensor,
    vector,
)
from problems import offered

pytestmark = pytest.mark.usefixtures("full_precision")


def stock(x, weight, bias=None, input_bias=None, padding=0, activation=None, **options):
    x = x if input_bias is None else x + input_bias.to(x.dtype)[:, None, None]
    if isinstance(padding, tuple) and len(padding) == 4:
        x, padding = F.pad(x, padding), 0
    parameters = weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
    y = F.conv2d(x, *parameters, padding=padding, groups=x.shape[1], **options)
    return STOCK_ACTIVATIONS[activation](y)


def check(x, taps, biases=("bias",), parameters=None, **options):
    channels, dtype = x.shape[1], parameters or x.dtype
    given = {"x": x, "weight": vector((channels, 1, *taps), dtype) / max(taps), **options}
    given |= {name: vector(channels, dtype) for name in biases}
    return compare(hybridops.depthwise_conv2d, stock, given, torch.randn_like(stock(**given)))


WINDOWS = {
    "3x3": ((3, 3), {"padding": 1}),
    "3x3 by 2": ((3, 3), {"stride": 2, "padding": (0, 1, 0, 1)}),
    "1x7": ((1, 7), {"padding": (0, 3)}),
    "even": ((2, 4), {"padding": "same"}),
    "dilated": ((3, 2), {"dilation": (2, 3), "stride": (1, 2), "padding": (3, 0, 1, 4)}),
    "with gaps": ((1, 2), {"stride": (2, 3), "padding": "valid"}),
    "far beyond the edge": ((2, 2), {"padding": 3, "stride": (5, 1)}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.options(
    window=list(WINDOWS),
    layout=LAYOUTS,
    dtype=DTYPES,
    channels=[3, 8],
    biases=[(), ("bias", "input_bias")],
)
def test_options(backend, launches, case):
    taps, options = WINDOWS[case["window"]]
    x = sample((2, case["channels"], 6, 9), case["dtype"], case["layout"])
    y = check(x, taps, case["biases"], **options)["y"]
    assert y.stride() == lay_out(y, case["layout"]).stride()
    assert_ran(launches, backend)


# The interpreter takes a step for each tap.
@pytest.mark.parametrize(
    ("side", "stride"),
    [(5, 2), *(pytest.param(*e, marks=pytest.mark.gpu) for e in ((5, 1), (7, 1), (7, 2), (31, 1)))],
)
def test_large_windows(backend, side, stride):
    x = sample((2, 6, 11, 14), torch.bfloat16, "channels_last")
    check(x, (side, side), parameters=torch.float32, stride=stride, padding=side // 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_candidate(backend, launches, monkeypatch, layout):
    x = sample((9, 136, 57, 45) if DEVICE == "cuda" else (3, 6, 9, 21), torch.float16, layout)
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        check(x, (3, 2), ("bias", "input_bias"), padding=1)


@pytest.mark.gpu
@pytest.mark.options(side=[5, 7], stride=[1, 2], layout=LAYOUTS, padding=[(3, 3), (0, 4, 4, 0)])
def test_an_image_that_one_strip_covers(kernels, case):
    x, side = sample((3, 40, 9, 4), torch.bfloat16, case["layout"]), case["side"]
    padding = tuple(each + (side - 5) // 2 for each in case["padding"])
    check(x, (side, side), ("bias", "input_bias"), stride=case["stride"], padding=padding)


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.name)
def test_every_plan_fits_its_device(device):
    draw = random.Random(0).choice
    for _ in range(100):
        taps = draw([1, 3, 7, 31])
        window = Window(taps, draw([1, 2, 9]), draw([1, 3]), *[draw([2, 3]) * taps // 2] * 2)
        sizes = draw([1, 70_000]), draw([1, 3, 144, 4096]), draw([64, 999]), draw([64, 112])
        shared = *sizes, draw([False, True]), window, window, *(draw(DTYPES) for _ in range(4))
        for problem in (Depthwise2dProblem(each, *shared) for each in ("forward", "backward")):
            for candidate in offered(problem, device) if problem.operands()["x"][1] < 2**36 else ():
                launches = backends.plan(problem, candidate, device).launches
                assert all(0 < each.blocks < 2**31 for each in launches)


def test_known_values(backend):
    def of(side, padding):
        x = tensor(range(1, side * side + 1)).view(1, side, side)
        return hybridops.depthwise_conv2d(x, x.new_ones(1, 3, 3), stride=2, padding=padding)

    assert_values(of(3, 1), [[12, 16], [24, 28]])
    assert_values(of(4, (0, 1, 0, 1)), [[54, 45], [72, 54]])


def test_an_activation_is_fused_where_no_gradient_is_wanted(backend, launches):
    x, weight = sample((2, 4, 5, 6)), vector((4, 1, 2, 2))
    found = hybridops.depthwise_conv2d(x, weight, activation="silu")
    torch.testing.assert_close(found, stock(x, weight, activation="silu"))
    assert len(launches) == 1
    check(x, (2, 2), activation="silu")


def test_autocast_reads_float32_weights_as_they_are(backend, launches):
    with torch.autocast(DEVICE, torch.float16):
        y = hybridops.depthwise_conv2d(sample((2, 4, 5, 6)), vector((4, 1, 1, 2)))
    assert (y.dtype, launches[0].problem.weight) == (torch.float16, torch.float32)


def test_the_module_loads_torchs_state(backend):
    plain, x = torch.nn.Conv2d(4, 4, (1, 3), 2, 1, groups=4, device=DEVICE), sample((2, 4, 5, 6))
    module = hybridops.nn.DepthwiseConv2d(4, (1, 3), 2, 1, device=DEVICE, activation="relu")
    module.load_state_dict(plain.state_dict())
    torch.testing.assert_close(module(x), plain(x).relu())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.ones(4, 5, device=DEVICE)}, RuntimeError, "x must be"),
        ({"weight": torch.ones(4, 2, 3, 3, device=DEVICE)}, RuntimeError, "weight must be"),
        ({"weight": torch.ones(4, 1, 6, 3, device=DEVICE)}, RuntimeError, "a height of 6"),
        ({"weight": torch.ones(4, 200, 200, device=DEVICE)}, RuntimeError, "the limit is 16384"),
        ({"bias": torch.ones(3, device=DEVICE)}, RuntimeError, "bias"),
        ({"stride": 0}, RuntimeError, "stride is 0"),
        ({"stride": 2, "padding": "same"}, RuntimeError, "strided"),
        ({"dilation": 1.5}, TypeError, "dilation must be"),
        ({"padding": (1, 1, 1)}, TypeError, "padding must be"),
        ({"padding": (1, -1)}, RuntimeError, "padding is"),
        ({"padding": 2**28}, RuntimeError, "the limit is"),
        ({"padding": "causal"}, ValueError, "padding is 'causal'"),
    ],
)
def test_bad_arguments(backend, launches, options, error, message):
    given = {"x": sample((2, 4, 5, 6)), "weight": vector((4, 1, 3, 3))}
    with pytest.raises(error, match=message):
        hybridops.depthwise_conv2d(**given | options)
    assert not launches


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_two_to_the_31_elements(backend, layout):
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    one, weight, found = sample((1, 32, 32, 32), torch.bfloat16, layout), vector((32, 3, 3)), []
    for batch in (1, 70_000):
        x = one.new_empty_strided((batch, *one.shape[1:]), one.stride()).copy_(one)
        y = hybridops.depthwise_conv2d(x.requires_grad_(), weight, padding=1)
        found.append((y[-1].clone(), torch.autograd.grad(y, x, x.detach())[0][-1].clone()))
    torch.testing.assert_close(*found)
