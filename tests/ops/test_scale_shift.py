"""`scale_shift`: its broadcasts, its dtypes, and what it saves."""

import pytest
import torch

import hybridops
from norm_cases import STOCK_ACTIVATIONS
from parity import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_ran,
    assert_values,
    clear_of_kinks,
    compare,
    each_candidate,
    lay_out,
    sample,
    tensor,
)

AXES = {"channel": [1], "plane": [0, 1], "sample": [0], "last": [-1], "one": [], "token": [0, -1]}


def stock(x, scale=None, shift=None, residual=None, activation=None, out_dtype=None):
    y = x if scale is None else x * scale
    for each in (shift, residual):
        y = y if each is None else y + each
    y = STOCK_ACTIVATIONS[activation](y)
    return y if x.dtype == torch.float64 else y.to(out_dtype or x.dtype)


def factor(kind, x, dtype):
    if kind not in AXES:
        return kind
    kept = [axis % x.dim() for axis in AXES[kind]]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape)]
    return torch.randn(shape[min(kept, default=x.dim()) :], device=DEVICE).to(dtype)


def check(x, scale=None, shift=None, residual=None, activation=None, wide=False, gradient=None):
    """With `wide`, all but x is float32."""
    dtype = torch.float32 if wide else x.dtype
    given = {"x": x, "scale": factor(scale, x, dtype), "shift": factor(shift, x, dtype)}
    given |= {"residual": torch.randn_like(x, dtype=dtype) if residual else None}
    exact = {n: v.double() if torch.is_tensor(v) else v for n, v in given.items()}
    incoming = clear_of_kinks(torch.randn_like(x, dtype=dtype), stock(**exact), activation)
    incoming = lay_out(incoming, gradient) if gradient else incoming
    options = {"activation": activation, "out_dtype": dtype}
    results = compare(hybridops.scale_shift, stock, given | options, incoming)
    assert results["y"].stride() == x.stride()


@pytest.mark.options(
    scale=[None, "channel", "plane", "sample", -1.5],
    shift=["channel", "plane", "one", 0.25],
    residual=[False, True],
    activation=[None, "relu", "silu"],
    layout=LAYOUTS,
    dtype=DTYPES,
    wide=[False, True],
    shape=[(3, 8, 4, 6), (2, 5, 3, 3)],
)
def test_the_usual_broadcasts(backend, launches, case):
    options = dict(case)
    check(sample(*(options.pop(name) for name in ("shape", "dtype", "layout"))), **options)
    assert_ran(launches, backend)


@pytest.mark.parametrize(
    ("scale", "shift"), [("last", "last"), ("token", "token"), ("sample", "last")]
)
@pytest.mark.parametrize("shape", [(3, 5, 16), (2, 3, 4, 6), (7, 12)])
def test_along_the_last_axis(backend, launches, shape, scale, shift):
    check(sample(shape), scale, shift, residual=True)
    assert_ran(launches, backend)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, launches, activation):
    check(3 * sample((2, 8, 12)), shift="channel", activation=activation)
    assert_ran(launches, backend)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gradient", LAYOUTS)
def test_every_candidate(backend, launches, monkeypatch, layout, gradient):
    shape = (5, 72, 56, 60) if DEVICE == "cuda" else (2, 8, 12, 12)
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        x = sample(shape, torch.bfloat16, layout)
        check(x, "plane", "channel", True, "relu", gradient=gradient)


@pytest.mark.parametrize(
    ("shape", "scale", "residual"),
    [
        ((2, 3, 4, 5), (2, 1, 4, 1), (5,)),
        ((3, 1), (4,), (2, 1, 1)),
        ((), (), ()),
        ((6,), (6,), (1,)),
    ],
)
def test_any_other_broadcast(backend, shape, scale, residual):
    sizes = {"x": shape, "scale": scale, "shift": shape, "residual": residual}
    given = {name: torch.randn(each, device=DEVICE) for name, each in sizes.items()}
    compare(hybridops.scale_shift, stock, given, torch.randn_like(stock(**given)))


@pytest.mark.parametrize("name", ["residual", "scale", "shift"])
def test_an_operand_that_is_x_itself(backend, name):
    def twice(op):
        return lambda x: op(x, **{name: x}, activation="tanh")

    x = sample((3, 8))
    compare(twice(hybridops.scale_shift), twice(stock), {"x": x}, torch.randn_like(x))


def test_a_scale_of_zero(backend):
    scale = tensor([0.0, 0.0], grad=True)
    hybridops.scale_shift(tensor([[1, 2], [3, 4]]), scale).sum().backward()
    assert_values(scale.grad, [4, 6])


def test_mish_far_out(backend):
    x = tensor([-100, 100], grad=True)
    y = hybridops.scale_shift(x, activation="mish")
    y.sum().backward()
    assert_values(torch.cat([y, x.grad]), [0, 100, 0, 1])


def test_a_module_as_the_activation(backend):
    y = hybridops.scale_shift(tensor([-1, 1]), 2, activation=torch.nn.LeakyReLU(0.2))
    assert_values(y, [-0.4, 2])


def test_what_torch_would_not_save_may_be_changed(backend):
    leaf = sample((2, 8, 4)).requires_grad_()
    x, residual = leaf.clone(), leaf.clone()
    y = hybridops.scale_shift(x, 2, residual=residual, activation="relu")
    x.zero_(), residual.zero_()
    y.sum().backward()
    torch.testing.assert_close(leaf.grad, 3.0 * (leaf > 0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": "2"}, TypeError, "scale must be a number"),
        ({"shift": torch.ones(3, device=DEVICE)}, RuntimeError, "shift has shape"),
        ({"residual": 1.0}, TypeError, "residual must be a tensor"),
        ({"scale": torch.ones(4, device=DEVICE).long()}, RuntimeError, "scale must have a float"),
        ({"shift": torch.ones(4, device="meta")}, RuntimeError, "shift is on meta"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype"),
        ({"activation": torch.nn.ELU()}, ValueError, "activation is ELU"),
    ],
)
def test_bad_arguments(backend, launches, options, error, message):
    with pytest.raises(error, match=message):
        hybridops.scale_shift(sample((2, 4)), **options)
    assert not launches
