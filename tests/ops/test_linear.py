"""Parity of linear and pointwise_conv1d with float64, and how they use cuBLASLt."""

import re

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops import linear, pointwise_conv1d
from hybridops._dispatch import dispatcher
from hybridops._ops.gemm import products
from hybridops.cuda.gemm import plans as gemm
from hybridops.cuda.host import runtime
from hybridops.tune import timing
from hybridops.tune.plan_search import PlanSearch
from norm_cases import STOCK_ACTIVATIONS, widened
from parity import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_accurate,
    clear_of_kinks,
    compare,
    lay_out,
    sample,
    vector,
)

pytestmark = pytest.mark.usefixtures("full_precision")


def stock_linear(x, weight, bias=None, activation=None):
    y = F.linear(x.clone(), weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    return STOCK_ACTIVATIONS[activation](y)


def stock_pointwise(x, weight, bias=None, residual=None):
    y = stock_linear(x.mT, weight.flatten(1), bias).mT
    return y if residual is None else y + residual


def parameters_for(inputs, outputs, dtype, parameters="same"):
    dtype = torch.float32 if parameters == "float32" else dtype
    found = {"weight": vector((outputs, inputs), dtype) / inputs**0.5}
    return found if parameters == "no bias" else found | {"bias": vector(outputs, dtype)}


def assert_on_cublas():
    assert DEVICE == "cpu" or "cublas" in {each.backend for each in dispatcher.winners().values()}


@pytest.mark.options(
    activation=ACTIVATIONS,
    dtype=DTYPES,
    sizes=[((2, 16, 64), 32), ((7, 13), 5), ((24,), 6), ((9, 24), 1)],
    parameters=["float32", "same", "no bias"],
)
def test_linear(backend, launches, case):
    (shape, outputs), dtype, activation = case["sizes"], case["dtype"], case["activation"]
    arguments = {"x": vector(shape, dtype), "activation": activation}
    arguments |= parameters_for(shape[-1], outputs, dtype, case["parameters"])
    before = stock_linear(**widened(arguments) | {"activation": None})
    gradient = clear_of_kinks(torch.randn_like(before), before, activation).to(dtype)
    compare(linear, stock_linear, arguments, gradient)
    assert backend == "auto" or {each.candidate.backend for each in launches} <= {backend}
    assert_on_cublas()
    exact = stock_linear(**widened(arguments))
    assert_accurate(linear(**arguments), stock_linear(**arguments), exact, "without gradients")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_single_output(backend, dtype):
    """Not with GELU and its kin: near their minimum, one rounding is all of the one slope."""
    arguments = {"x": vector(24, dtype), "activation": "leaky_relu"}
    compare(
        linear, stock_linear, arguments | parameters_for(24, 1, dtype, "same"), vector(1, dtype)
    )


@pytest.mark.options(
    sizes=[((3, 16, 64), 24), ((2, 5, 37), 3), ((9, 40, 3), 32), ((4, 8, 1), 8)],
    dtype=DTYPES,
    layout=LAYOUTS,
    residual=[None, *LAYOUTS],
    parameters=["float32", "same", "no bias"],
)
def test_pointwise(backend, case):
    (shape, outputs), dtype, layout = case["sizes"], case["dtype"], case["layout"]
    arguments = {"x": sample(shape, dtype, layout)}
    arguments |= parameters_for(shape[1], outputs, dtype, case["parameters"])
    arguments["weight"] = arguments["weight"][..., None]
    result = shape[0], outputs, shape[2]
    if case["residual"]:
        arguments["residual"] = sample(result, dtype, case["residual"])
    y = compare(pointwise_conv1d, stock_pointwise, arguments, vector(result, dtype))["y"]
    assert lay_out(y, layout).data_ptr() == y.data_ptr()
    assert_on_cublas()


def test_views_of_16_bits(backend):
    memory = vector(1000, torch.float16)
    arguments = {"weight": memory[3:131].view(8, 16), "bias": memory[201:209]}
    for x in (
        memory[1:65].view(4, 16),
        memory[:64].view(16, 4).T,
        memory[:128].view(4, 32)[:, 16:],
    ):
        compare(linear, stock_linear, arguments | {"x": x}, memory[0].expand(4, 8))


def force_algorithm(monkeypatch, rank):
    def guess(self):
        return self.load(self.offered[rank % len(self.offered)])

    monkeypatch.setattr(products._AlgorithmSearch, "guess", guess)
    dispatcher.forget()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("sizes", [(7, 13, 5), (64, 66, 18), (2048, 784, 400)], ids=str)
def test_no_algorithm_that_may_win_loses_nan(tuning, monkeypatch, sizes, dtype):
    """On an H100, cuBLASLt's ReLU drops NaN in some algorithm for each of these sizes."""
    (rows, inputs, outputs), timed = sizes, []
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", rows > 100)

    def record(self, found, level):
        timed.extend(map(self.load, found.times) if self.problem.activation else [])

    monkeypatch.setattr(products._AlgorithmSearch, "save", record)
    monkeypatch.setattr(PlanSearch, "tune", lambda *_, **__: None)
    x, (weight, bias) = (
        vector((rows, inputs), dtype),
        parameters_for(inputs, outputs, dtype).values(),
    )
    x[-1, 5] = torch.nan
    exact = stock_linear(x.double(), weight.double(), bias.double(), "relu")
    stock, results = (
        stock_linear(x, weight, bias, "relu"),
        [linear(x, weight, bias, activation="relu")],
    )
    for way in timed:
        results.append(torch.zeros_like(stock))
        way((x, weight, None, bias, results[-1]))
    assert len(results) > 1
    for y in results:
        assert_accurate(y, stock, exact)


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_nan_comes_out_without_tuning(backend, activation):
    x = vector((64, 66), torch.bfloat16)
    x[3, 5] = torch.nan
    y = linear(x, **parameters_for(66, 18, x.dtype), activation=activation)
    assert y[3].isnan().sum() == y.isnan().sum() == 18


@pytest.mark.gpu
@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("products", [False, True])
def test_each_op_follows_its_own_tf32_switch(monkeypatch, convolutions, products):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", convolutions)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", products)
    x, weight = vector((256, 256)), vector((256, 256))
    exact, before = x.double() @ weight.double().T, x @ weight.T
    for y, allowed in (
        (linear(x, weight), products),
        (pointwise_conv1d(x.T, weight).T, convolutions),
    ):
        error = (y - exact).norm() / exact.norm()
        assert 1e-5 < error < 1e-3 if allowed else error < 1e-6
    assert torch.equal(x @ weight.T, before)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_algorithm(monkeypatch, dtype, layout):
    arguments = {"x": sample((3, 136, 4000), dtype, layout)} | parameters_for(136, 72, dtype)
    arguments["residual"] = gradient = sample((3, 72, 4000), dtype, layout)
    for rank in (*range(8), 13, 19, -1):
        force_algorithm(monkeypatch, rank)
        first, second = (
            compare(pointwise_conv1d, stock_pointwise, arguments, gradient) for _ in "12"
        )
        assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.gpu
def test_the_algorithm_is_tuned_once_for_each_version(tuning, monkeypatch, request):
    x = vector((256, 256))
    expected, chosen = linear(x, x), dispatcher.winners()
    dispatcher.forget()
    monkeypatch.setattr(timing.Timer, "__init__", None)
    assert torch.equal(linear(x, x), expected)
    assert dispatcher.winners() == chosen
    dispatcher.forget()
    products._products.cache_clear()
    request.addfinalizer(products._products.cache_clear)
    monkeypatch.setattr(gemm, "version", lambda: 1)
    with pytest.raises(TypeError, match="NoneType"):
        linear(x, x)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_two_to_the_31_elements(layout):
    """Every sample is the same, and small integers make every sum exact."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    one, weight = (
        torch.randint(-2, 3, shape, device=DEVICE).half() for shape in ((1, 64, 512), (8, 64))
    )
    one = lay_out(one, layout)
    x = one.new_empty_strided((70_000, 64, 512), one.stride()).copy_(one).requires_grad_()
    y = pointwise_conv1d(x, weight, weight[:, 0])
    expected = stock_pointwise(one, weight, weight[:, 0])
    assert (y == expected).all()
    (grad_x,) = torch.autograd.grad(y, x, y.detach().sign())
    assert (grad_x == weight.T @ expected.sign()).all()


@pytest.mark.parametrize("op", [linear, pointwise_conv1d])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(backend, op, dtype):
    x, weight = vector((2, 8, 8), dtype).requires_grad_(), vector((4, 8), dtype).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        y = op(x, weight, weight[:, 0])
    bias = weight[:, 0] if dtype == torch.float32 else weight[:, 0].bfloat16()
    assert torch.equal(y, op(x.bfloat16(), weight.bfloat16(), bias))
    assert {each.dtype for each in torch.autograd.grad(y.sum(), (x, weight))} == {dtype}


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_autocast_with_a_float32_weight(backend, activation):
    def results(op):
        weight = start.clone().requires_grad_()
        with torch.autocast(DEVICE, torch.float16):
            loss = op(x, weight).float().square().sum()
        weight.detach().add_(1)  # which autocast's own copy does not see either
        first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        return *first, *torch.autograd.grad(again.float().square().sum(), (x, weight))

    x, start = sample((2, 3, 8), torch.float16).requires_grad_(), vector((4, 8)) / 4
    ours = results(lambda x, weight: hybridops.linear(x, weight, activation=activation))
    stock = results(lambda x, weight: STOCK_ACTIVATIONS[activation](F.linear(x, weight)))
    torch.testing.assert_close(ours, stock, atol=0.05, rtol=0.01)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (linear, {"weight": (4, 7)}, r"weight has shape \(4, 7\)"),
        (linear, {"weight": (4, 8, 1)}, "weight has shape"),
        (linear, {"bias": (5,)}, "bias should contain 4"),
        (pointwise_conv1d, {"weight": (4, 8, 3)}, "weight has shape"),
        (pointwise_conv1d, {"residual": (2, 8, 8)}, "residual has shape"),
        (pointwise_conv1d, {"x": (2, 8, 8, 1)}, r"x must be \(N, C, L\)"),
    ],
)
def test_bad_arguments(op, change, message):
    shapes = {"x": (2, 8, 8), "weight": (4, 8)} | change
    with hybridops.use_backend("triton"), pytest.raises(RuntimeError, match=message):
        op(**{name: vector(shape) for name, shape in shapes.items()})


def test_enumerations_are_those_of_the_headers():
    folder = runtime._driver_headers()
    names = "cublasLt.h", "cublas_api.h", "library_types.h"
    if not all((folder / name).is_file() for name in names):
        pytest.skip("needs cuBLAS's headers beside cuda.h, as in torch's CUDA 13 wheels")
    text = "".join((folder / name).read_text() for name in names)
    declared = {name: int(value) for name, value in re.findall(r"(\w+) *= *(\d+),", text)}
    assert gemm.ENUMERATIONS.items() <= declared.items()
    assert gemm.version() // 10_000 == int(torch.version.cuda.partition(".")[0])
