"""`layer_norm`, `rms_norm` and their forms with an add."""

import random

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops._base.plan import divide_up
from hybridops._ops.layer_norm import functions, schedule
from hybridops._ops.layer_norm.problem import LayerNormProblem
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

KINDS = ["layer", "rms"]
# The interpreter takes ten seconds and more over these.
LONG = [pytest.param(each, marks=pytest.mark.gpu) for each in ((2, 65_537), (1, 2**20))]


def as_one(y, total):
    """So that one gradient reaches both."""
    return y if total is None else torch.stack([y.to(total.dtype), total])


def ours(kind, x, shape, residual=None, **given):
    if residual is None:
        return getattr(hybridops, f"{kind}_norm")(x, shape, **given, eps=1e-5)
    return as_one(*getattr(hybridops, f"add_{kind}_norm")(x, residual, shape, **given, eps=1e-5))


def stock(kind, x, shape, residual=None, dim=-1, scale=None, shift=None, **given):
    activation, dtype = given.pop("activation", None), given.pop("out_dtype", None) or x.dtype
    total, end = x if residual is None else x + residual, dim % x.dim() + 1
    axes = tuple(range(end - len(shape), end)), tuple(range(-len(shape), 0))
    given = {name: each.to(total.dtype) for name, each in given.items()}
    y = getattr(F, f"{kind}_norm")(total.movedim(*axes), shape, **given, eps=1e-5)
    y = y.movedim(*axes[::-1])
    y = y if scale is None else y * scale
    y = STOCK_ACTIVATIONS[activation](y if shift is None else y + shift)
    return as_one(
        y if x.dtype == torch.float64 else y.to(dtype), residual if residual is None else total
    )


def check(kind, x, axes=1, dim=-1, factors=(), residual=None, affine=True, **options):
    """`factors` are the shapes of the scale and the shift, and `residual` is a dtype."""
    end = dim % x.dim() + 1
    shape = tuple(x.shape[end - axes : end])
    given = {"kind": kind, "x": x, "shape": shape, "dim": dim, **options}
    names = ("weight", "bias")[: affine * (1 + (kind == "layer"))]
    given |= {name: vector(shape, x.dtype) for name in names}
    given |= {
        n: vector(each, x.dtype) for n, each in zip(("scale", "shift"), factors, strict=False)
    }
    given |= {"residual": torch.randn_like(x, dtype=residual)} if residual else {}
    return compare(ours, stock, given, torch.randn_like(stock(**given)))


@pytest.mark.options(
    kind=KINDS,
    dtype=DTYPES,
    layout=LAYOUTS,
    axes=[(1, -1), (1, 1), (1, 2), (2, -1), (3, -1), (2, 2), (2, 1), (4, 3)],
    residual=[None, "same", torch.float32],
    activation=[None, "silu"],
    affine=[True, False],
)
def test_any_axes(backend, launches, case):
    x, options = sample((3, 12, 2, 8), case["dtype"], case["layout"]), dict(case)
    (axes, dim), residual = options.pop("axes"), options.pop("residual")
    del options["dtype"], options["layout"]
    found = check(
        x=x, axes=axes, dim=dim, residual=x.dtype if residual == "same" else residual, **options
    )
    assert residual or found["y"].stride() == x.stride()
    assert_ran(launches, backend)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(5, 1), (5, 3), (2, 9001), *LONG], ids=str)
def test_rows_of_any_length(backend, launches, kind, shape):
    check(kind, sample(shape) + 3)
    assert_ran(launches, backend)


def test_many_channels_of_a_contiguous_image(backend, launches):
    check("layer", sample((2, 1100, 3)), dim=1, factors=[(2, 1100, 1)], residual=torch.float32)
    assert_ran(launches, backend)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dim", "axes", "factors", "families"),
    [
        (-1, 1, [(3, 1, 8), (3, 1, 8)], 1),
        (-1, 1, [(8,), (3, 1, 8)], 1),
        (1, 1, [(3, 4, 1), (4, 1)], 1),
        (-1, 2, [(3, 4, 8), (3, 4, 8)], 1),
        (-1, 1, [(3, 4, 8), ()], 2),
        (-1, 1, [(3, 1, 1)], 2),
    ],
)
def test_a_scale_and_a_shift(backend, launches, layout, dim, axes, factors, families):
    check("layer", sample((3, 4, 8), layout=layout), axes, dim, factors, activation="tanh")
    assert {type(each.problem) for each in launches} >= {LayerNormProblem}
    assert families == 2 or not any("ScaleShift" in str(each.problem) for each in launches)


@pytest.mark.parametrize(("dtype", "result"), [DTYPES[:2], DTYPES[1::-1]])
def test_another_dtype_for_the_result(backend, dtype, result):
    assert check("layer", sample((6, 24), dtype), out_dtype=result)["y"].dtype == result


@pytest.mark.parametrize(("kind", "dim"), [("layer", -1), ("rms", 1)])
def test_every_candidate(backend, launches, monkeypatch, kind, dim):
    shape = (3, 328, 1000) if DEVICE == "cuda" else (2, 12, 24)
    factors = [(shape[0], 1, shape[2]) if dim < 0 else (*shape[:2], 1)] * 2
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        check(kind, sample(shape, torch.bfloat16), 1, dim, factors, torch.bfloat16)


def check_crossed(shape, dtype, result):
    """The registered op can give contiguous rows of a permuted image."""

    def fused(x, **given):
        given |= {"activation": "silu", "dtype": result, "crosses": True}
        return functions.normalize(x, (x.dim() - 1, x.dim()), "layer", 1e-5, **given)[0]

    def plain(x, **given):
        return stock("layer", x, shape[1:2], activation="silu", out_dtype=result, **given)

    x, length = sample(shape, dtype).movedim(1, -1), shape[1]
    given = {"x": x, "weight": vector(length, dtype), "bias": vector(length, dtype)}
    given["scale"] = vector((len(x), *[1] * (x.dim() - 2), length), dtype)
    assert compare(fused, plain, given, sample(x.shape, result))["y"].is_contiguous()


@pytest.mark.parametrize(
    ("shape", "dtype", "result"),
    [
        ((2, 24, 3, 8), torch.float16, torch.float32),
        ((3, 7, 5), torch.float32, torch.float32),
        ((1, 1100, 6), torch.float32, torch.float16),
    ],
)
def test_the_other_layout_needs_no_copy(backend, launches, shape, dtype, result):
    check_crossed(shape, dtype, result)
    assert all(each.problem.crossed for each in launches)
    assert_ran(launches, backend)


def test_every_crossed_candidate(backend, launches, monkeypatch):
    shape = (3, 88, 200) if DEVICE == "cuda" else (2, 12, 24)
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        check_crossed(shape, torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.name)
def test_every_plan_fits_its_device(device):
    draw = random.Random(0).choice
    for _ in range(200):
        inner, length = (
            draw([1, 1, 3, 8, 4096]),
            draw([1, 3, 96, 1000, 4096, 12_288, 65_537, 2**20]),
        )
        sizes = draw([1, 7]), inner * draw([1, 5, 70]), length, inner
        forward = LayerNormProblem("forward", "layer", *sizes, *(draw(DTYPES) for _ in range(6)))
        forward = forward._replace(crossed=inner > 1 and draw([False, True]))
        for problem in (forward, forward.backward()):
            for candidate in offered(problem, device):
                config, vectors = candidate.config, schedule.in_vectors(problem)["length"]
                launch = backends.plan(problem, candidate, device).launches[0]
                assert 0 < launch.blocks < 2**31
                assert launch.kernel.threads in range(32, 1025, 32)
                # A whole row reaches every vector of a thread but its last.
                assert problem.crossed or divide_up(vectors, config.lanes) >= config.held


def test_a_large_mean(backend):
    assert_values(hybridops.layer_norm(tensor([1000.125, 999.875]), 2), [0.99968, -0.99968])
    check("layer", sample((3, 500)) / 8 + 1000)


def test_squares_that_float16_cannot_hold(backend):
    assert_values(hybridops.rms_norm(tensor([300, -300], torch.float16), 2), [1, -1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_default_eps(backend, dtype):
    assert_values(hybridops.rms_norm(tensor([0.001, 0.001], dtype), 2), [0.945, 0.945], 2)


def test_a_row_of_zeros(backend):
    x = tensor([0, 0], grad=True)
    y = hybridops.rms_norm(x, 2, eps=1e-6)
    y.sum().backward()
    assert_values(torch.cat([y, x.grad]), [0, 0, 1000, 1000], 2)


def test_nan_stays_in_its_row(backend):
    x = sample((3, 8))
    x[1, 2] = torch.nan
    torch.testing.assert_close(hybridops.layer_norm(x, 8), F.layer_norm(x, [8]), equal_nan=True)


@pytest.mark.parametrize("name", ["weight", "scale"])
def test_a_factor_of_zero(backend, name):
    given = {"kind": "layer", "x": sample((3, 8)), "shape": (8,)}
    given |= {"weight": vector(8), "bias": vector(8), "scale": vector(8)} | {name: vector(8) * 0}
    compare(ours, stock, given, sample((3, 8)))


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_is_used(backend, used):
    def both(x, residual):
        return F.rms_norm(x + residual, [8]), x + residual

    given = {"x": sample((3, 8)), "residual": vector(8)}
    ops = (
        (lambda **t: hybridops.add_rms_norm(**t, normalized_shape=8)[used]),
        lambda **t: both(**t)[used],
    )
    compare(*ops, given, sample((3, 8)))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("eps", [1e-12, 3.0])
def test_unit_length_and_a_bias_before_it(backend, launches, adds, eps):
    """The registered op has these, though no public function does."""

    def fused(x, **given):
        return functions.normalize(x, (1, 2), "unit", eps, **given, dtype=x.dtype)[0]

    def plain(x, input_bias, residual=0):
        return F.normalize(x + input_bias[:, None] + residual, eps=eps)

    given = {"x": sample((2, 4, 8)), "input_bias": vector(4)}
    given |= {"residual": sample((2, 4, 8))} if adds else {}
    compare(fused, plain, given, lay_out(sample((2, 4, 8)), "channels_last"))
    assert_ran(launches, backend)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_the_modules_load_torchs_state(backend, name):
    plain, x = getattr(torch.nn, name)(6, device=DEVICE), sample((2, 6, 5))
    torch.nn.init.normal_(plain.weight)
    module = getattr(hybridops.nn, name)(6, device=DEVICE, dim=1, activation="relu")
    module.load_state_dict(plain.state_dict())
    torch.testing.assert_close(module(x), plain(x.mT).mT.relu())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"normalized_shape": 3}, RuntimeError, "normalized_shape"),
        ({"normalized_shape": (1, 2, 4)}, RuntimeError, "normalized_shape"),
        ({"normalized_shape": ()}, RuntimeError, "at least 1-dimensional"),
        ({"normalized_shape": 4.0}, TypeError, "normalized_shape"),
        ({"dim": 2}, IndexError, "dim is 2"),
        ({"weight": torch.ones(3, device=DEVICE)}, RuntimeError, "weight to be of same shape"),
        ({"bias": torch.ones(4, device="meta")}, RuntimeError, "bias is on meta"),
        ({"scale": torch.ones(3, 4, device=DEVICE)}, RuntimeError, "scale has shape"),
        ({"residual": None}, TypeError, "residual must be a tensor"),
        ({"residual": torch.ones(3, device=DEVICE)}, RuntimeError, "residual has shape"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
    ],
)
def test_bad_arguments(backend, launches, options, error, message):
    x = sample((2, 4))
    with pytest.raises(error, match=message):
        hybridops.add_layer_norm(x, **{"residual": x, "normalized_shape": 4} | options)
    assert not launches


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("dim", [-1, 1])
def test_past_two_to_the_31_elements(backend, dim):
    one = sample((1, 64, 512), torch.bfloat16).requires_grad_()
    found = []
    for x in (one, one.detach().repeat(70_000, 1, 1).requires_grad_()):
        y = hybridops.rms_norm(x, x.shape[dim], dim=dim)
        found.append((y[-1].clone(), torch.autograd.grad(y, x, y.detach().neg_().abs_())[0][-1]))
    torch.testing.assert_close(*found, atol=0.02, rtol=0.02)
