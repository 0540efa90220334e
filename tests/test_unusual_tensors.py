"""Tensors whose values are not what lies at their address: in Python, and beside a replay."""

import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import hybridops
from parity import DEVICE, run_python, sample, vector
from test_shortcut import CASES, SETTING, _kernels, leaf, warm  # noqa: F401

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
each_op = pytest.mark.parametrize("name", [each for each in CASES if each != "strided statistics"])


def negated(tensor):
    return torch._neg_view(-tensor)


def gradients_of(name, backward):
    """On the kernels at a first call and at a replayed one, and then on PyTorch's ops."""
    function, make = CASES[name]
    for setting, replays in ((SETTING, False), (SETTING, True), ("torch", False)):
        if replays:
            warm(function, make)
        torch.manual_seed(0)
        arguments = make()
        with hybridops.use_backend(setting):
            outputs = tree_leaves(function(*arguments))
        leaves = [each for each in arguments if each is not None and each.requires_grad]
        yield [each.clone() for each in backward(outputs, leaves)]


def drawn(outputs, *batch):
    return [torch.randn(*batch, *each.shape, device=DEVICE) for each in outputs]


def without_storage(outputs, leaves):
    return torch.autograd.grad(sum(each.sgn().sum() for each in outputs), leaves)


def lazily_negated(outputs, leaves):
    return torch.autograd.grad(outputs, leaves, [*map(negated, drawn(outputs))])


def batched(outputs, leaves):
    return torch.autograd.grad(outputs, leaves, drawn(outputs, 2), is_grads_batched=True)


def under_vmap(outputs, leaves):
    return torch.vmap(lambda *v: torch.autograd.grad(outputs, leaves, v))(*drawn(outputs, 2))


def dual(outputs, leaves):
    with forward_ad.dual_level():
        incoming = [*map(forward_ad.make_dual, drawn(outputs), drawn(outputs))]
        found = torch.autograd.grad(outputs, leaves, incoming)
        return [forward_ad.unpack_dual(each).tangent for each in found]


@each_op
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("backward", [lazily_negated, batched, under_vmap])
def test_gradients(full_precision, name, backward):
    *ours, stock = gradients_of(name, backward)
    torch.testing.assert_close(ours, [stock] * 2, **CLOSE)


@each_op
def test_a_gradient_without_storage(name):
    ours = list(itertools.islice(gradients_of(name, without_storage), 2))
    assert not any(each.any() for each in tree_leaves(ours))


@pytest.mark.parametrize("name", ["batch_norm", "pointwise", "bernoulli", "vae"])
def test_a_gradient_with_a_tangent(full_precision, name):
    """Of the other ops' gradients, torch has no forward-mode derivative either."""
    *ours, stock = gradients_of(name, dual)
    torch.testing.assert_close(ours, [stock] * 2, **CLOSE)


def test_a_sparse_gradient(full_precision):
    x, weight, rows = leaf(5, 4), leaf(3, 4), torch.tensor([3, 0, 3], device=DEVICE)
    for _ in range(4):
        ours = F.embedding(rows, hybridops.linear(x, weight), sparse=True)
        both = (
            torch.autograd.grad(y.sum(), (x, weight)) for y in (ours, F.linear(x, weight)[rows])
        )
        torch.testing.assert_close(*both, **CLOSE)


@each_op
@pytest.mark.parametrize("kind", ["negated", "zeros"])
def test_inputs(full_precision, name, kind):
    """Each argument in turn."""

    def results(place, lazily):
        torch.manual_seed(0)
        arguments = list(make())
        leaves = [each for each in arguments if each is not None and each.requires_grad]
        if kind == "negated":
            arguments[place] = negated(arguments[place]) if lazily else arguments[place] * 1
        else:
            zeros = torch._efficientzerotensor if lazily else torch.zeros
            arguments[place] = zeros(arguments[place].shape, device=DEVICE)
        outputs = tree_leaves(function(*arguments))
        loss = sum(each.sin().sum() for each in outputs)
        found = torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.grad_fn else ()
        return [each.clone() for each in (*outputs, *found, *arguments) if each is not None]

    function, make = CASES[name]
    warm(function, make)
    for place, each in list(enumerate(make()))[:6]:
        if each is not None and (kind == "negated" or each.requires_grad):
            torch.testing.assert_close(results(place, True), results(place, False), **CLOSE)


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
