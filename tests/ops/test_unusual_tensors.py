"""Tensors whose values are not what lies at their address: in Python, and beside a replay."""

import itertools
import re

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import hybridops
from contract import OPS, Call, each_op, each_sample, gradient_for, over
from parity import DEVICE, WARM, run_python, sample, vector

pytestmark = pytest.mark.usefixtures("dispatched", "full_precision")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def leaf(*shape):
    return vector(shape).requires_grad_()


def negated(tensor):
    return torch._neg_view(-tensor)


def gradients_of(sample, backward):
    """At a first call, at a replayed one, and of the plain model."""
    for earlier_calls, is_ours in ((0, True), (WARM, True), (0, False)):
        for _ in range(earlier_calls):
            Call(sample).step()
        call = Call(sample)
        outputs = call.outputs(call.ours if is_ours else call.stock)
        yield [each.clone() for each in backward(outputs, call.leaves)]


def without_storage(outputs, leaves):
    return torch.autograd.grad(sum(each.sgn().sum() for each in outputs), leaves)


def lazily_negated(outputs, leaves):
    return torch.autograd.grad(outputs, leaves, [negated(gradient_for(y)) for y in outputs])


def batched(outputs, leaves):
    incoming = [gradient_for(each, 2) for each in outputs]
    return torch.autograd.grad(outputs, leaves, incoming, is_grads_batched=True)


def under_vmap(outputs, leaves):
    incoming = [gradient_for(each, 2) for each in outputs]
    return torch.vmap(lambda *v: torch.autograd.grad(outputs, leaves, v))(*incoming)


def dual(outputs, leaves):
    with forward_ad.dual_level():
        incoming = [forward_ad.make_dual(*gradient_for(y, 2).clone()) for y in outputs]
        found = torch.autograd.grad(outputs, leaves, incoming)
        return [forward_ad.unpack_dual(each).tangent for each in found]


@each_sample
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "backward", [lazily_negated, batched, pytest.param(under_vmap, marks=pytest.mark.full)]
)
def test_gradients(sample, backward):
    *ours, stock = gradients_of(sample, backward)
    torch.testing.assert_close(ours, [stock] * 2, **CLOSE)


@each_sample
def test_a_gradient_without_storage(sample):
    ours = list(itertools.islice(gradients_of(sample, without_storage), 2))
    assert not any(each.any() for each in tree_leaves(ours))


@over([each for each in OPS if re.match("batch_norm .*relu|pointwise|bernoulli|repara", each.name)])
def test_a_gradient_with_a_tangent(sample):
    """Of many other ops' gradients, torch has no forward-mode derivative either."""
    *ours, stock = gradients_of(sample, dual)
    torch.testing.assert_close(ours, [stock] * 2, **CLOSE)


def lazy_zeros(tensor):
    return tensor * torch._efficientzerotensor(tensor.shape, device=DEVICE)


@each_op
@pytest.mark.parametrize(
    ("lazily", "plainly"),
    [(negated, torch.clone), (lazy_zeros, lambda t: t * 0)],
    ids=["negated", "zeros"],
)
def test_each_input_in_turn(sample, lazily, plainly):
    for _ in range(WARM):
        Call(sample).step()
    for place in range(len(Call(sample).leaves)):
        found, expected = (
            [each.clone() for each in Call(sample, change=change, place=place).step()]
            for change in (lazily, plainly)
        )
        torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_negated_running_statistics(is_compiled):
    def norm(*tensors):
        return hybridops.batch_norm(*tensors, training=True)

    call = torch.compile(norm, fullgraph=True, backend="eager") if is_compiled else norm
    x, stock = sample((3, 4, 5)), vector((2, 4), positive=True)
    lazy = [negated(each) for each in stock]
    for _ in range(WARM + 1):
        call(x, *lazy)
        F.batch_norm(x, *stock, training=True)
    torch.testing.assert_close(torch.stack(lazy), stock)


@torch.no_grad()
def test_a_registered_op_without_gradients():
    """A plain tensor takes the short way to the kernel, and a negated one the usual way."""
    x = leaf(2, 3, 4)
    for each in [x, negated(x)] * (WARM + 1):
        y = torch.ops.hybridops.upsample(each, [2], "cuda" if x.is_cuda else "triton")
        assert torch.equal(y, x.repeat_interleave(2, 2))
        assert not y.requires_grad


def test_a_sparse_gradient():
    x, weight, rows = leaf(5, 4), leaf(3, 4), torch.tensor([3, 0, 3], device=DEVICE)
    for _ in range(4):
        ours = F.embedding(rows, hybridops.linear(x, weight), sparse=True)
        both = (
            torch.autograd.grad(y.sum(), (x, weight)) for y in (ours, F.linear(x, weight)[rows])
        )
        torch.testing.assert_close(*both, **CLOSE)


def test_a_gradient_penalty_on_an_l1_loss():
    def penalty(norm):
        (gradient,) = torch.autograd.grad(norm(x, 2, weight).abs().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (x, weight))

    x, weight = leaf(2, 4, 6), leaf(4)
    for _ in range(4):
        torch.testing.assert_close(penalty(hybridops.group_norm), penalty(F.group_norm), **CLOSE)


def test_sparse_and_nested_tensors():
    x, weight = sample((3, 4)), sample((5, 4))
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    with hybridops.use_backend("auto"):
        torch.testing.assert_close(hybridops.linear(x.to_sparse(), weight), x @ weight.T, **CLOSE)
        assert hybridops.linear(nested, weight, activation="relu").is_nested
    with pytest.raises(RuntimeError, match="x is sparse or nested"):
        hybridops.linear(x.to_sparse(), weight)
    ours = hybridops.group_norm(x, 1, residual=x.to_sparse())
    torch.testing.assert_close(ours, F.group_norm(x, 1) + x)


def test_a_tensor_in_the_place_of_a_number():
    x, number = sample((2, 4, 6)), torch.tensor(0.1, device=DEVICE)
    ours, stock = ((vector(4) * 0, vector(4) * 0 + 1) for _ in range(2))
    for _ in range(4):
        options = None, None, True, number.add_(0.1), number
        found = (
            hybridops.batch_norm(x, *ours, *options),
            hybridops.group_norm(x, 2, eps=number),
            ours,
        )
        expected = F.batch_norm(x, *stock, *options), F.group_norm(x, 2, eps=number), stock
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(1, 0, 2), (1, 2, 0), (0, 2, 2)])
def test_an_empty_input_is_refused_if_torch_refuses_it(shape):
    def outcome(norm):
        try:
            return norm(torch.ones(shape, device=DEVICE), 1).shape
        except RuntimeError as error:
            return str(error)

    assert outcome(hybridops.group_norm) == outcome(F.group_norm)


COUNTED = {
    "depthwise": (hybridops.depthwise_conv1d, lambda *a: F.conv1d(*a, 1, 1, 1, 4), (4, 1, 3)),
    "pointwise": (hybridops.pointwise_conv1d, F.conv1d, (4, 4, 1)),
    "linear": (hybridops.linear, F.linear, (4, 6)),
}


def flops(function, *tensors):
    with FlopCounterMode(display=False) as counter:
        y = tree_leaves(function(*tensors))[0]
        forward = counter.get_total_flops()
        y.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_flops_are_counted_as_torchs_are(name, frozen):
    ours, stock, shape = COUNTED[name]
    tensors = leaf(2, 4, 6), leaf(*shape), leaf(4)
    tensors[frozen].requires_grad_(False)
    assert flops(ours, *tensors) == flops(stock, *tensors) > (0, 0)


def test_flops_of_the_blocks():
    for block, shape in (
        (hybridops.nn.DepthwiseSeparableBlock1d(4, 8, 3), (2, 4, 6)),
        (hybridops.nn.ConvTransposeNormPool2d(4, 4, 3, num_groups=2), (2, 4, 6, 6)),
        (hybridops.nn.VAE(12, 8, 4), (2, 12)),
    ):
        x = torch.rand(shape, device=DEVICE)
        ours = flops(block.to(DEVICE), x)
        with hybridops.use_backend("torch"):
            assert ours == flops(block, x) > (0, 0)


@pytest.mark.portable
def test_a_counter_that_is_imported_later():
    code = """
import torch, hybridops
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    hybridops.linear(torch.ones(2, 3), torch.ones(5, 3))
print(counter.get_flop_counts()["Global"])
"""
    assert "hybridops.project')>: 60" in run_python(
        code, TRITON_INTERPRET=1, HYBRIDOPS_BACKEND="triton"
    )
