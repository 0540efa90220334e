"""Parity of bernoulli_nll with float64."""

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops import bernoulli_nll
from hybridops._ops.bernoulli.op import loss_and_elbo
from parity import (
    DEVICE,
    DTYPES,
    assert_ran,
    assert_values,
    compare,
    each_candidate,
    lay_out,
    tensor,
    vector,
)


def stock_nll(logits, target):
    wide = torch.promote_types(logits.dtype, torch.float32)
    terms = F.binary_cross_entropy_with_logits(logits.to(wide), target.to(wide), reduction="none")
    return terms.reshape(len(terms), -1).sum(1)


def check(logits, target=None):
    target = torch.rand_like(logits) if target is None else target
    arguments = {"logits": logits, "target": target}
    return compare(bernoulli_nll, stock_nll, arguments, vector(len(logits)))


@pytest.mark.options(
    shape=[(5,), (70, 10), (3, 784), (5, 3, 7, 7), (2, 9001), (2, 3, 2, 4, 4)],
    dtype=DTYPES,
    target=["same", torch.float32],
)
def test_parity(backend, launches, case):
    shape, dtype = case["shape"], case["dtype"]
    target = torch.rand(shape, device=DEVICE).to(
        dtype if case["target"] == "same" else case["target"]
    )
    check(4 * vector(shape, dtype), target)
    assert_ran(launches, backend)


@pytest.mark.parametrize("name", ["auto", "torch", "triton"])
def test_nothing_saturates(name):
    logits = tensor([[-50.0], [20.0], [-1e4], [30.0]], grad=True)
    with hybridops.use_backend(name):
        loss = bernoulli_nll(logits, tensor([[1.0], [0.0], [0.0], [1.0]]))
    assert_values(loss, [50, 20, 0, 0])
    assert_values(torch.autograd.grad(loss.sum(), logits)[0], [-1, 1, 0, 0])


def test_a_confident_model_keeps_its_digits(backend):
    logits = torch.linspace(8, 16, 784, device=DEVICE).expand(3, -1) * tensor([[1], [-1], [1]])
    target = (logits > 0).float()
    exact = stock_nll(logits.double(), target)
    torch.testing.assert_close(bernoulli_nll(logits, target).double(), exact, atol=0, rtol=2e-6)


@pytest.mark.parametrize("length", [784, 9001])
@pytest.mark.parametrize("loss_weight", [None, 3])
def test_the_elbo_comes_from_the_same_launch(backend, length, loss_weight):
    def combined(loss, elbo):
        return elbo if loss_weight is None else loss_weight * loss + elbo

    def stock(logits, target, kl):
        loss = stock_nll(logits, target)
        return combined(loss, -(loss + kl))

    arguments = {"logits": vector((3, length)), "target": vector((3, length)), "kl": vector(3)}
    compare(lambda **given: combined(*loss_and_elbo(**given)), stock, arguments, vector(3))


def test_nan_stays_in_its_row(backend):
    logits = vector((4, 131), torch.bfloat16)
    logits[1, 0] = logits[2, -1] = torch.nan
    assert check(logits)["y"].isnan().tolist() == [False, True, True, False]


def test_layouts_and_views(backend, launches):
    logits = lay_out(vector((2, 4, 4, 4), torch.float16), "channels_last")
    results = check(logits, torch.rand(logits.shape, device=DEVICE).half())
    assert results["gradient of logits"].stride() == logits.stride()
    memory = vector(512, torch.float16)
    for view in (
        memory[1:129].view(2, 64),
        memory.view(2, 256)[:, 64:128],
        memory[:128].view(64, 2).T,
    ):
        check(view)


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(backend, launches, wanted):
    inputs = [vector((3, 784)), torch.rand(3, 784, device=DEVICE)]
    leaf = inputs[wanted].requires_grad_()
    results = [torch.autograd.grad(op(*inputs).sum(), leaf) for op in (bernoulli_nll, stock_nll)]
    torch.testing.assert_close(*results)
    assert launches[-1].problem.gradients == (wanted == 0, wanted == 1)


def test_a_float64_target_and_autocast(backend):
    logits, target = vector((3, 784)), torch.rand(3, 784, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(bernoulli_nll(logits, target.double()), bernoulli_nll(logits, target))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty(backend, shape):
    logits = vector(shape, torch.float16).requires_grad_()
    loss = bernoulli_nll(logits, torch.rand_like(logits))
    assert (loss.dtype, loss.tolist()) == (torch.float32, [0] * shape[0])
    assert torch.autograd.grad(loss.sum(), logits)[0].shape == shape


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize("shape", [(2, 3_000_001), (70_000, 24), (600, 12288)], ids=str)
def test_every_candidate(monkeypatch, launches, name, shape):
    logits = 4 * vector(shape, torch.bfloat16)
    for _ in each_candidate(monkeypatch, launches, name):
        check(logits)
        assert all(each.plan.launches[0].blocks >= 132 for each in launches)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_more_than_two_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    row = vector((1, 32_768), torch.bfloat16)
    logits = row.repeat(70_000, 1).requires_grad_()
    with hybridops.use_backend(name):
        loss = bernoulli_nll(logits, logits.detach())
    torch.testing.assert_close(loss, stock_nll(row, row).expand(70_000), atol=0.05, rtol=1e-5)
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    torch.testing.assert_close(gradient[:1], (row.float().sigmoid() - row).bfloat16())
    assert (gradient == gradient[0]).all()


@pytest.mark.parametrize(
    ("logits", "target", "error", "message"),
    [
        (torch.ones(2, 3), torch.ones(3), ValueError, r"target has shape \(3,\)"),
        (torch.ones(2, 3), torch.ones(2, 3).long(), RuntimeError, "target must have a floating"),
        (torch.ones(2, 3).int(), torch.ones(2, 3), RuntimeError, "logits must have a floating"),
        (
            torch.ones(2),
            torch.ones(2, device="meta"),
            RuntimeError,
            "target is on meta, but logits",
        ),
        (torch.ones(()), torch.ones(()), RuntimeError, "logits must have a first dimension"),
        (torch.ones(2), None, TypeError, "target must be a tensor"),
    ],
)
def test_bad_arguments(logits, target, error, message):
    with pytest.raises(error, match=message):
        bernoulli_nll(logits, target)
