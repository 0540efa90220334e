"""`upsample_nearest`."""

import functools

import pytest
import torch
import torch.nn.functional as F

import hybridops
from parity import DEVICE, DTYPES, LAYOUTS, assert_ran, compare, each_candidate, lay_out, sample


def check(x, factors, gradient):
    ours = functools.partial(hybridops.upsample_nearest, scale_factor=factors)
    stock = functools.partial(F.interpolate, scale_factor=factors)
    incoming = lay_out(torch.randn_like(expected := stock(x)), gradient)
    y = compare(ours, lambda x: stock(x), {"x": x}, incoming)["y"]
    assert torch.equal(y, expected)
    return y


@pytest.mark.options(
    sizes=[
        ((2, 8, 16), 2),
        ((3, 3, 5), 11),
        ((2, 16, 3, 8), (2, 3)),
        ((2, 5, 1, 1), 2),
        ((1, 4, 2, 3, 4), (3, 1, 2)),
    ],
    dtype=DTYPES,
    layout=LAYOUTS,
    gradient=LAYOUTS,
)
def test_matches_torch(backend, launches, case):
    x = sample(case["sizes"][0], case["dtype"], case["layout"])
    y = check(x, case["sizes"][1], case["gradient"])
    assert y.is_contiguous() == x.is_contiguous()
    assert_ran(launches, backend)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_candidate(backend, launches, monkeypatch, layout):
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        check(sample((3, 24, 9, 16), torch.bfloat16, layout), 2, layout)


@pytest.mark.gpu
@pytest.mark.full
def test_a_result_of_more_than_two_to_the_31_elements(backend):
    x = sample((9, 64, 1024, 1024), torch.bfloat16, "channels_last")
    assert torch.equal(hybridops.upsample_nearest(x, 2)[-1, :, 1::2, 1::2], x[-1])


@pytest.mark.parametrize(
    ("shape", "factor", "error", "message"),
    [
        *(
            ((2, 3, 4), each, ValueError, "scale_factor is")
            for each in (1.5, 0, (2, 2), "2", 2**31)
        ),
        ((2, 3), 2, RuntimeError, "1 to 3 spatial"),
        ((2, 3, 0), 2, RuntimeError, "only N may be 0"),
    ],
)
def test_bad_arguments(backend, launches, shape, factor, error, message):
    with pytest.raises(error, match=message):
        hybridops.upsample_nearest(torch.ones(shape, device=DEVICE), factor)
    assert not launches
