"""Parity of BatchNorm and GroupNorm with float64, over options, shapes and configurations."""

import pytest
import torch

import hybridops
from norm_cases import arguments_for, check_case, check_norm
from parity import ACTIVATIONS, DEVICE, DTYPES, LAYOUTS, assert_ran, each_candidate, sample


@pytest.mark.options(
    activation=ACTIVATIONS,
    dtype=DTYPES,
    layout=LAYOUTS,
    residual=[False, True],
    mode=["train", "eval", 3],
    parameters=["float32", "same", "none"],
)
def test_options(backend, launches, case):
    check_case((3, 24, 5, 8), **case)
    assert_ran(launches, backend)


@pytest.mark.options(
    shape=[
        (37, 5),
        (2, 3, 1031),
        (17, 8, 7, 7),
        (19, 24, 3, 5),
        (3, 20, 14, 14),
        (1, 130, 3, 2, 2),
        (5, 1, 9, 4),
    ],
    dtype=DTYPES,
    layout=LAYOUTS,
    mode=["train", "eval", "untracked"],
    residual=[False, True],
)
def test_batch_norm_shapes(backend, launches, case):
    check_case(**case, activation="relu")
    assert_ran(launches, backend)


@pytest.mark.options(
    geometry=[
        ((2, 48, 5, 7), 16),
        ((2, 320, 4, 4), 32),
        ((1, 120, 3, 11), 4),
        ((3, 120, 16), 2),
        ((2, 1100, 6), 1),
        ((3, 7, 3, 2, 4), 7),
        ((70, 12), 3),
    ],
    dtype=DTYPES,
    layout=LAYOUTS,
    residual=[False, True],
)
def test_group_norm_shapes(backend, launches, case):
    (shape, groups), residual = case["geometry"], case["residual"]
    activation = "relu" if residual else "silu"
    check_case(
        shape, case["dtype"], case["layout"], mode=groups, residual=residual, activation=activation
    )
    assert_ran(launches, backend)


@pytest.mark.parametrize("parameters", ["weight", "bias"])
@pytest.mark.parametrize("mode", ["train", 2])
def test_one_parameter_alone(backend, mode, parameters):
    check_case((4, 8, 4, 4), mode=mode, parameters=parameters)


@pytest.mark.parametrize("mode", ["train", 2])
def test_the_torch_backend_takes_what_the_kernels_take(mode):
    x = sample((1, 200), torch.float16)[0, 1:129].view(2, 4, 4, 4)
    with hybridops.use_backend("torch"):
        for parameters in ("bias", "float32"):
            check_norm(arguments_for(x, mode, parameters))


def check_every_candidate(monkeypatch, launches, backend, shape, **options):
    for _ in each_candidate(monkeypatch, launches, backend):
        check_case(shape, **options)


BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
ROWS = {"layout": "channels_last"}
MASKED = {"residual": True, "activation": "relu"}

# Between them these are offered every kind of configuration; test_plans.py holds them to it.
LARGE_CASES = [
    ((61, 200, 28, 30), MASKED),
    ((40, 6, 56, 56), {"activation": "hardswish"}),
    ((67, 264, 55, 55), BF16 | ROWS | {"activation": "relu"}),
    ((33, 24, 57, 57), ROWS | MASKED | {"activation": "leaky_relu"}),
    ((100, 600, 7, 7), BF16 | MASKED),
    ((21, 72, 45, 45), ROWS | {"mode": "eval", "residual": True, "activation": "gelu"}),
    ((11, 320, 48, 48), BF16 | {"mode": 32, "activation": "silu"}),
    ((11, 960, 20, 20), BF16 | ROWS | {"mode": 32, "activation": "silu"}),
    ((3000, 64, 2, 2), {"mode": 16}),
    ((1500, 64, 6, 6), ROWS | {"mode": 8}),
]
MORE_LARGE_CASES = [
    ((9, 3, 700, 500), FP16 | {"activation": "silu"}),
    ((50, 520, 7, 7), BF16 | ROWS | MASKED),
    ((3, 128, 300, 300), FP16 | ROWS | MASKED | {"mode": 32}),
    ((1, 128, 400, 400), {"mode": 32, "residual": True, "activation": "tanh"}),
]


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [*LARGE_CASES, *(pytest.param(*each, marks=pytest.mark.full) for each in MORE_LARGE_CASES)],
    ids=str,
)
def test_every_candidate(monkeypatch, launches, name, shape, options):
    check_every_candidate(monkeypatch, launches, name, shape, **options)


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, test_every_candidate covers this")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        pytest.param((9, 8, 32, 37), "train", marks=pytest.mark.full),
        ((2, 3, 48, 50), "train"),
        ((2, 3, 48, 50), "eval"),
        pytest.param((1, 12, 96, 97), 1, marks=pytest.mark.full),
    ],
)
def test_every_candidate_of_a_small_device(monkeypatch, launches, shape, mode, layout):
    """Large enough that the interpreter's two multiprocessors share a slab."""
    check_every_candidate(
        monkeypatch, launches, "triton", shape, mode=mode, layout=layout, **MASKED
    )
