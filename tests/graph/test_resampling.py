"""Pools, resizes and pads in a graph: each of torch's, in both layouts and both directions."""

import functools

import pytest
import torch
import torch.nn.functional as F

from compiling import assert_as_eager, assert_near, assert_same_layouts, compiled, families, step
from parity import DEVICE, LAYOUTS, each_candidate, lay_out

f = functools.partial
LINE, IMAGE, VOLUME = (2, 8, 19), (2, 8, 9, 12), (2, 5, 5, 6, 7)
CASES = {
    "average": (IMAGE, f(F.avg_pool2d, kernel_size=2)),
    "padded": (IMAGE, f(F.avg_pool2d, kernel_size=(3, 5), stride=(2, 1), padding=1)),
    "ceiled": (IMAGE, f(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)),
    "inside": (IMAGE, f(F.avg_pool2d, kernel_size=3, stride=1, padding=1, count_include_pad=False)),
    "divisor": (IMAGE, f(F.avg_pool2d, kernel_size=2, stride=3, divisor_override=3)),
    "average-1d": (LINE, f(F.avg_pool1d, kernel_size=4, stride=2, padding=2)),
    "average-3d": (VOLUME, f(F.avg_pool3d, kernel_size=(1, 2, 3), stride=2, ceil_mode=True)),
    "max": (IMAGE, f(F.max_pool2d, kernel_size=3, stride=2, ceil_mode=True)),
    "dilated": (IMAGE, f(F.max_pool2d, kernel_size=3, stride=(1, 2), padding=1, dilation=2)),
    "max-1d": (LINE, f(F.max_pool1d, kernel_size=3, stride=2, padding=1)),
    "max-3d": (VOLUME, f(F.max_pool3d, kernel_size=2)),
    "adaptive": (IMAGE, f(F.adaptive_avg_pool2d, output_size=(4, 5))),
    "growing": (IMAGE, f(F.adaptive_avg_pool2d, output_size=(11, None))),
    "adaptive-3d": (VOLUME, f(F.adaptive_avg_pool3d, output_size=(2, 4, 3))),
    "adaptive-max": (IMAGE, f(F.adaptive_max_pool2d, output_size=(2, 5))),
    "area": (LINE, f(F.interpolate, size=7, mode="area")),
    "nearest": (IMAGE, f(F.interpolate, size=(13, 7))),
    "exact": (LINE, f(F.interpolate, scale_factor=1.6, mode="nearest-exact")),
    "bilinear": (IMAGE, f(F.interpolate, scale_factor=2.0, mode="bilinear")),
    "shrinking": (IMAGE, f(F.interpolate, scale_factor=0.4, mode="bilinear")),
    "corners": (IMAGE, f(F.interpolate, size=(1, 29), mode="bilinear", align_corners=True)),
    "from-a-point": ((2, 8, 1, 1), f(F.interpolate, size=(6, 7), mode="bilinear")),
    "linear": (LINE, f(F.interpolate, scale_factor=3.3, mode="linear")),
    "trilinear": (VOLUME, f(F.interpolate, size=(7, 4, 9), mode="trilinear")),
    "reflect": (IMAGE, f(F.pad, pad=(3, 1, 8, 7), mode="reflect")),
    "reflect-1d": (LINE, f(F.pad, pad=(0, 5), mode="reflect")),
    "reflect-3d": (VOLUME, f(F.pad, pad=(1, 1, 2, 0, 0, 3), mode="reflect")),
    "replicate": ((2, 8, 1, 5), f(F.pad, pad=(7, 0, 2, 3), mode="replicate")),
    "replicate-1d": (LINE, f(F.pad, pad=(2, 1), mode="replicate")),
    "replicate-3d": (VOLUME, f(F.pad, pad=(1, 1, 1, 1, 2, 0), mode="replicate")),
}


def image(shape, layout="contiguous", dtype=torch.float32):
    return lay_out(torch.randn(shape, device=DEVICE).to(dtype), layout).requires_grad_()


def due(function, x):
    """On a GPU, torch 2.11 gets a padded average's gradient wrong if x is channels-last."""
    return step(lambda x: function(x.float().contiguous()), [x])


@pytest.mark.parametrize(("name", "layout"), [(n, each) for n in CASES for each in LAYOUTS])
def test_as_torchs(name, layout, backend, launches):
    shape, function = CASES[name]
    x = image(shape, layout)
    found = step(compiled(lambda x: function(x)), [x])
    if DEVICE == "cuda" or "pad" not in function.keywords:  # torch forecasts a pad's for a GPU
        assert_same_layouts(found[0], function(x))
    assert_near(found, due(function, x), 1e-5)
    assert families(launches).count("resample") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_candidate_at_a_large_size(name, backend, launches, monkeypatch):
    (_, _, *plane), function = CASES[name]
    x = image(
        (3, 40 - len(name) % 3, *(n * 7 + 1 for n in plane)), LAYOUTS[len(name) % 2], torch.bfloat16
    )
    ours, expected = compiled(lambda x: function(x.float())), due(function, x)
    for _ in each_candidate(monkeypatch, launches, backend):
        torch.testing.assert_close(step(ours, [x])[0], expected[0], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(step(ours, [x])[1], expected[1], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "name", ["padded", "dilated", "adaptive-max", "nearest", "bilinear", "reflect"]
)
def test_nan_and_infinities_go_where_torchs_go(name, backend):
    x = image(CASES[name][0]).detach()
    x[0, 0, 4, 5], x[0, 1, 0, 0], x[1, 2] = torch.nan, torch.inf, -torch.inf
    assert_as_eager(lambda x: CASES[name][1](x), x.requires_grad_())


def test_equal_values_give_the_gradient_to_the_first(backend):
    assert_as_eager(
        lambda x: CASES["max-3d"][1](x), torch.ones(VOLUME, device=DEVICE).requires_grad_()
    )


def test_casts_and_slices_take_no_pass_of_their_own(kernels, launches):
    def function(x):
        return F.interpolate(x[:, 8:].float(), (9, 9), mode="bilinear").bfloat16().contiguous()

    x = image((2, 16, 4, 5), "channels_last", torch.bfloat16).detach()
    assert_as_eager(function, x, tolerance=1e-2)
    assert families(launches) == ["resample"]


def test_a_norm_stays_in_16_bits_across_a_pad(kernels, launches):
    def function(x):
        return F.pad(F.silu(F.group_norm(x.float(), 2)), (1, 1, 2, 0), "replicate").bfloat16()

    assert_as_eager(function, image(IMAGE, dtype=torch.bfloat16), tolerance=2e-2)
    assert families(launches) == ["norm", "resample", "resample", "norm"]


def test_one_graph_serves_every_size(kernels, launches):
    def function(x):
        x = F.pad(x, (1, 2, 0, 1), "reflect")
        return F.avg_pool2d(F.interpolate(x, scale_factor=2, mode="bilinear"), 3, 2)

    ours = compiled(function, dynamic=True)
    for shape in ((2, 4, 5, 7), (3, 6, 9, 8)):
        x = image(shape)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(step(ours, [x])[:2], step(function, [x])[:2])
    assert families(launches).count("resample") == 12


@pytest.mark.parametrize(
    "function",
    [
        f(F.max_pool2d, kernel_size=3, ceil_mode=True, return_indices=True),
        f(F.interpolate, scale_factor=1.05),
        f(F.pad, pad=(-1, 2, 1, 1), mode="reflect"),
        lambda x: F.avg_pool2d(x[0], 2),
    ],
)
def test_what_stays_with_torch(function, kernels, launches):
    assert_as_eager(lambda x: function(x.tanh()), image(IMAGE))
    assert "resample" not in families(launches)
