"""cross_entropy beside float64: its options, its extreme values, its errors and its graphs."""

import functools

import pytest
import torch
import torch.nn.functional as F

import hybridops
from compiling import assert_as_eager, compiled, families, shown
from hybridops import cross_entropy
from hybridops._ops.entropy import patterns
from parity import DEVICE, DTYPES, assert_ran, compare, each_candidate, run_python

INF = torch.inf


def stock(input, target, weight=None, softcap=None, **options):
    input = input.to(torch.promote_types(input.dtype, torch.float32))
    input = torch.tanh(input / softcap) * softcap if softcap else input
    return F.cross_entropy(input, target, weight if weight is None else weight.to(input), **options)


def labelled(*shape, dtype=torch.float32):
    """Every third target is ignored."""
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)
    target.view(-1)[1::3] = -100
    return (3 * torch.randn(shape, device=DEVICE)).to(dtype), target


def check(logits, target, **options):
    gradient = torch.randn(
        target.shape if options.get("reduction") == "none" else (), device=DEVICE
    )
    functions = (functools.partial(each, **options) for each in (cross_entropy, stock))
    return compare(*functions, {"input": logits, "target": target}, gradient)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.options(
    dtype=DTYPES,
    shape=[(9, 2), (7, 5), (5, 64), (3, 1031), (2, 6, 3, 4)],
    reduction=["mean", "sum", "none"],
    weighted=[False, True],
    label_smoothing=[0.0, 0.2],
    softcap=[None, 3.0],
)
def test_options(backend, launches, case):
    shape, options = (
        case["shape"],
        {k: case[k] for k in ("reduction", "label_smoothing", "softcap")},
    )
    weight = torch.rand(shape[1], device=DEVICE) + 0.5 if case["weighted"] else None
    check(*labelled(*shape, dtype=case["dtype"]), weight=weight, **options)
    assert_ran(launches, backend)


@pytest.mark.gpu
@pytest.mark.triton_too
@pytest.mark.parametrize("shape", [(600, 50257), (40, 262144)])
def test_every_candidate(backend, launches, monkeypatch, shape):
    for _ in each_candidate(monkeypatch, launches, backend):
        check(*labelled(*shape, dtype=torch.bfloat16), reduction="none")


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_more_logits_than_32_bits_count(kernels):
    logits = torch.zeros(20_000, 262_144, device=DEVICE, dtype=torch.bfloat16)
    (logits[-4:], last), target = labelled(4, 262_144), torch.zeros(20_000, device=DEVICE).long()
    target[-4:], end = last, logits[-4:].double().requires_grad_()
    found = cross_entropy(logits.requires_grad_(), target, reduction="none")[-4:]
    due = F.cross_entropy(end, last, reduction="none")
    torch.testing.assert_close(found, due.float())
    ours, theirs = (torch.autograd.grad(y.sum(), x)[0] for y, x in ((found, logits), (due, end)))
    torch.testing.assert_close(ours[-4:], theirs.bfloat16(), atol=1e-8, rtol=1e-2)


def test_known_values(backend):
    logits = tensor([[0.0, -INF, 0.0]]).requires_grad_()
    (loss := cross_entropy(logits, tensor([0]))).backward()
    torch.testing.assert_close([loss, logits.grad], [tensor(2.0).log(), tensor([[-0.5, 0, 0.5]])])
    given = tensor([[1.0, 2, 3]] * 2), tensor([0, 2]), tensor([3.0, 1, 1])
    assert cross_entropy(*given, label_smoothing=0.1).item() == pytest.approx(1.8675, abs=1e-4)
    assert cross_entropy(tensor([1.0, 1.0]), tensor(1)).item() == pytest.approx(0.6931, abs=1e-4)


def test_every_target_is_ignored(backend):
    logits = torch.randn(3, 9, device=DEVICE, requires_grad=True)
    (loss := cross_entropy(logits, tensor([4, 4, 4]), ignore_index=4)).backward()
    assert loss.isnan()
    assert not logits.grad.any()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_nan_and_infinities_go_where_torchs_go(backend, smoothing):
    logits, target = torch.randn(6, 40, device=DEVICE), tensor([0, 0, 0, 5, -100, 0])
    logits[0, 17], logits[1, 9], logits[2], logits[3, 5] = torch.nan, INF, -INF, -INF
    logits[4, 2], logits[5] = torch.nan, logits[5] + 3000
    found = []
    for function in (cross_entropy, stock):
        x = logits.clone().requires_grad_()
        losses = function(x, target, reduction="none", label_smoothing=smoothing)
        found.append([losses, *torch.autograd.grad(losses.sum(), x)])
    torch.testing.assert_close(*found, equal_nan=True, atol=1e-3, rtol=1e-3)


def test_a_loss_scale_comes_before_the_rounding(backend):
    logits, target = labelled(64, 3000, dtype=torch.float16)
    ours, due = (each.requires_grad_() for each in (logits.clone(), logits.double()))
    (cross_entropy(ours, target) * 65536).backward()
    (stock(due, target) * 65536).backward()
    torch.testing.assert_close(ours.grad, due.grad.half(), atol=1e-7, rtol=2e-3)
    assert torch.equal(ours, logits)


@pytest.mark.parametrize("wrong", [9, -1])
def test_a_target_outside_the_classes_raises(wrong, kernels):
    code = f"""
import torch, hybridops
x = torch.randn(2, 9, device={DEVICE!r})
try:
    print(hybridops.cross_entropy(x, torch.tensor([0, {wrong}], device=x.device)).item())
except RuntimeError as error:
    print(error)
"""
    assert ("out of bounds", "assert")[DEVICE == "cuda"] in run_python(code)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": torch.zeros(2)}, "class indices"),
        ({"target": torch.zeros(3).long()}, "target has shape"),
        ({"weight": torch.ones(4)}, "for 5 classes"),
        ({"weight": torch.ones(5, requires_grad=True)}, "wants a gradient"),
        ({"input": torch.zeros(2, 0)}, "no classes"),
        ({"reduction": "max"}, "reduction must be"),
        ({"label_smoothing": 1.5}, "between 0 and 1"),
        ({"softcap": 0.0}, "positive"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        cross_entropy(**{"input": torch.zeros(2, 5), "target": torch.zeros(2).long()} | options)


def test_the_module_shares_torchs_state(backend):
    weight, options = torch.rand(7, device=DEVICE), {"label_smoothing": 0.1, "ignore_index": -100}
    ours = hybridops.nn.CrossEntropyLoss(torch.ones_like(weight), softcap=2.0, **options)
    ours.load_state_dict(torch.nn.CrossEntropyLoss(weight).state_dict())
    given = labelled(6, 7)
    torch.testing.assert_close(ours(*given), stock(*given, weight, 2.0, **options))


def language_loss(hidden, head, labels):
    logits = F.linear(hidden, head)
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, len(head)), shifted.view(-1)), logits


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_never_holds_the_logits_in_float32(kernels, launches, monkeypatch, dynamic):
    monkeypatch.setattr(patterns, "_LEAST", 0)
    hidden, head = (torch.randn(e, device=DEVICE).bfloat16() for e in ((2, 5, 16), (77, 16)))
    inputs = (
        hidden.requires_grad_(),
        head.requires_grad_(),
        torch.randint(77, (2, 5), device=DEVICE),
    )
    with shown() as graphs:
        assert_as_eager(lambda *x: language_loss(*x)[0], *inputs, tolerance=0.02, dynamic=dynamic)
    ours = [each.problem for each in launches if families([each]) == ["entropy"]]
    assert [each.dtype for each in ours] == [torch.bfloat16] * 2
    assert dynamic or "float32[10, 77]" not in graphs["forward"] + graphs["backward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_returned_logits_may_change_before_backward(kernels, launches, monkeypatch, dtype):
    monkeypatch.setattr(patterns, "_LEAST", 0)
    hidden, head = (torch.randn(e, device=DEVICE).to(dtype) for e in ((2, 5, 16), (77, 16)))
    labels, found = torch.randint(77, (2, 5), device=DEVICE), []
    for function in (compiled(language_loss), language_loss):
        loss, logits = function(hidden.requires_grad_(), head, labels)
        logits.detach().zero_()
        found.append(torch.autograd.grad(loss, hidden))
    torch.testing.assert_close(*found, atol=0.01, rtol=0.02)
    assert families(launches).count("entropy") == 2


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_graph_takes_torchs_options(kernels, launches, monkeypatch, autocasts):
    monkeypatch.setattr(patterns, "_LEAST", 0)
    loss = torch.nn.CrossEntropyLoss(torch.rand(9), label_smoothing=0.1, reduction="none")
    logits, target = labelled(3, 9, 4)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
        assert_as_eager(loss.to(DEVICE), logits.mT.contiguous().mT.requires_grad_(), target)
    assert families(launches).count("entropy") == 2
