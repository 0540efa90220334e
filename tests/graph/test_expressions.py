"""Where a fused kernel could easily give other numbers than PyTorch's ops."""

import math

import pytest
import torch

from compiling import assert_as_eager, calls_in, compiled, families, shown, step, work_of
from parity import DEVICE

pytestmark = pytest.mark.usefixtures("backend")
NAN = math.nan


def tensor(*values, **options):
    return torch.tensor(values, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda x: x.bfloat16().float() * 3, [1.0005], [3.0]),
        (lambda x: x.half().float() - x, [1.0001, 1e5], [1 - 1.000100016593933, math.inf]),
        (lambda x: x % 2, [-7.0, 7.0], [1.0, 1.0]),
        (lambda x: x // 2, [-7, 7], [-4, 3]),
        (lambda x: x.round(), [2.5, 3.5, -0.5], [2.0, 4.0, -0.0]),
        (lambda x: x**3, [-2.0], [-8.0]),
        (lambda x: x**5.0, [-2.0], [-32.0]),
        (lambda x: x + 1, [2**24, 2**53], [2**24 + 1, 2**53 + 1]),
        (lambda x: x * (x > 2**24), [2**24, 2**24 + 1], [0, 2**24 + 1]),
        (lambda x: x.clamp(0, 1), [NAN, 2.0], [NAN, 1.0]),
        (lambda x: torch.maximum(x, x.flip(0)), [NAN, 2.0], [NAN, NAN]),
        (lambda x: x.amax(0, keepdim=True), [1.0, NAN, 2.0], [NAN]),
    ],
)
def test_an_exact_value(launches, function, given, expected):
    found = compiled(function)(tensor(*given))
    torch.testing.assert_close(found, tensor(*expected), atol=0, rtol=0, equal_nan=True)
    assert "pointwise" in families(launches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_angle(launches, dtype):
    x = tensor(100_000.0, -31_416.0, 5e6, 1e-4, 3e9, -1e30, dtype=dtype)
    found = compiled(lambda x: (x.sin(), x.cos()))(x)
    torch.testing.assert_close(found, (x.double().sin().to(dtype), x.double().cos().to(dtype)))
    assert launches


def test_a_branch_that_is_not_taken():
    def function(x):
        return torch.where(x > 0, x.log(), 0)

    x = tensor(-1.0, 0.0, 2.0, requires_grad=True)
    found, expected = step(compiled(function), [x]), step(function, [x])
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert expected[1][0][1].isnan()


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_a_tensor_without_dimensions(launches, device):
    x = torch.randn(4, 8, device=DEVICE).bfloat16().requires_grad_()
    factor = torch.tensor(1.7, device=device, requires_grad=True)
    assert_as_eager(lambda x, s: (s * x).relu() + 1, x, factor, tolerance=0.02)
    assert launches


def test_many_layouts_in_one_kernel(launches):
    whole = torch.randn(4, 5, 6, 40, device=DEVICE)
    terms = [whole[..., : 8 + i].clone()[:3, :4, :5, :8] for i in range(19)]
    ours = compiled(lambda *given: sum(given))
    for _ in range(4):  # also as a replay
        torch.testing.assert_close(ours(*terms), sum(terms))
    assert len(launches[0].plan.launches[0].arguments) > 64


def test_many_operands_take_several_kernels():
    terms = list(torch.randn(200, 3, 8, device=DEVICE).clone())
    terms = [each.clone() for each in terms]
    with shown() as graphs:
        assert_as_eager(lambda *given: sum(given), *terms)
    calls = calls_in(graphs["forward, fused"])
    assert set(calls) == {"fused"}
    assert 1 < len(calls) < 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x * 2)[1:] + y[:-1],
        lambda x: (y := x.exp()) - y.mT,
        lambda x: (y := x + 1) * y.roll(1, 0),
        lambda x: x.add_(x.mT.clone()),
        lambda x: x[1:].copy_(x[:-1] * 2),
    ],
)
def test_a_result_that_is_read_shifted(launches, function):
    assert_as_eager(function, torch.randn(96, 96, device=DEVICE))
    assert launches


def test_an_input_that_changes_and_a_view_of_it():
    def function(x, part):
        x.mul_(2)
        return part + 1

    ours = compiled(function, fullgraph=False)
    for is_view in (False, True, False):
        x = torch.arange(8.0, device=DEVICE)
        part = x[2:6] if is_view else x[2:6].clone()
        assert ours(x, part).tolist() == [i * (1 + is_view) + 1 for i in range(2, 6)]
        assert x.tolist() == list(range(0, 16, 2))


def test_a_softmax_with_masked_rows():
    x = torch.randn(3, 40, device=DEVICE) * 50
    x[0], x[1, :30] = -math.inf, -math.inf
    assert_as_eager(lambda x: (x.softmax(-1), x.log_softmax(-1)), x.requires_grad_())


@pytest.mark.options(reduction=["none", "mean", "sum"], weights=[(), ("weight", "pos_weight")])
def test_binary_cross_entropy_with_logits(case):
    def loss(x, target, factor):
        options = dict.fromkeys(case["weights"], factor) | {"reduction": case["reduction"]}
        return torch.nn.functional.binary_cross_entropy_with_logits(x, target, **options)

    x, target, factor = (torch.rand(e, device=DEVICE) for e in ((5, 24), (5, 24), 24))
    x[0, :2] = tensor(-200, 200)
    calls = work_of(loss, (x - 0.5).requires_grad_(), target, factor)
    assert {*calls[0].split()} == {"fused"}


def test_a_norm_of_a_large_mean():
    x = torch.randn(6, 512, device=DEVICE) + 3000
    found = compiled(lambda x: torch.layer_norm(x, (512,)))(x)
    torch.testing.assert_close(
        found, torch.layer_norm(x.double(), (512,)).float(), atol=2e-3, rtol=0
    )
