"""`glu` and `gated`."""

import pytest
import torch
import torch.nn.functional as F

import hybridops
from norm_cases import STOCK_ACTIVATIONS
from parity import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_ran,
    assert_values,
    compare,
    each_candidate,
    sample,
    tensor,
    vector,
)


def stock_gated(value, gate, activation):
    return value * STOCK_ACTIVATIONS[activation](gate)


def stock_glu(x, dim, activation):
    return stock_gated(*x.chunk(2, dim), activation)


def assert_two_launches(launches, backend):
    assert [len(each.problem.expression.results) for each in launches] == [1, 2]
    assert_ran(launches, backend, directions=())


def check(x, dim=-1, activation="sigmoid"):
    given = {"x": x, "dim": dim, "activation": activation}
    return compare(hybridops.glu, stock_glu, given, torch.randn_like(stock_glu(**given)))


@pytest.mark.options(
    dim=[0, 1, 2, -1], dtype=DTYPES, layout=LAYOUTS, shape=[(2, 16, 4, 16), (4, 6, 2, 10)]
)
def test_any_axis(backend, launches, case):
    check(sample(case["shape"], case["dtype"], case["layout"]), case["dim"])
    assert_two_launches(launches, backend)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, launches, activation):
    check(3 * sample((3, 16)), activation=activation)
    assert_two_launches(launches, backend)


def test_every_candidate(backend, launches, monkeypatch):
    name = "triton" if backend == "triton" else "cuda"
    for _ in each_candidate(monkeypatch, launches, name, directions=()):
        launches.clear()
        check(sample((3001, 656) if DEVICE == "cuda" else (9, 656), torch.bfloat16))
        assert_two_launches(launches, name)


def test_known_values(backend):
    assert_values(hybridops.glu(tensor([1, 2, 0, 100])), [0.5, 2])


@pytest.mark.parametrize("width", [16, 6])
def test_halves_are_read_in_place(backend, launches, width):
    def of_halves(op):
        return lambda x: op(*x.chunk(2, -1)[::-1], activation="silu")

    given = {"x": sample((3, 5, width), torch.float16)}
    gradient = sample((3, 5, width // 2), torch.float16)
    compare(of_halves(hybridops.gated), of_halves(stock_gated), given, gradient)
    assert [max(each.problem.strides[1]) for each in launches] == [width] * 2


@pytest.mark.parametrize(
    ("value", "gate"), [((3, 8), (8,)), ((3, 1), (2, 1, 8)), ((), (4,)), ((), ())], ids=str
)
def test_broadcasting_and_promotion(backend, value, gate):
    given = {"value": vector(value), "gate": vector(gate, torch.float16), "activation": "tanh"}
    compare(hybridops.gated, stock_gated, given, torch.randn_like(stock_gated(**given)))


@pytest.mark.parametrize(("shape", "dim"), [((2, 3), -1), ((), -1), ((2, 4), 2)])
def test_torchs_errors(backend, launches, shape, dim):
    x = torch.ones(shape, device=DEVICE)
    with pytest.raises((RuntimeError, IndexError)) as stock:
        F.glu(x, dim)
    with pytest.raises(stock.type, match=str(stock.value)[:22]):
        hybridops.glu(x, dim)
    assert not launches
