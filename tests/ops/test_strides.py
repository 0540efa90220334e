"""Results have the strides that PyTorch gives, and a `view` works where it does in PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from parity import DEVICE, sample, vector
from patching import fuses, step, stirred, with_forward

pytestmark = pytest.mark.usefixtures("full_precision")
CLOSE = {"atol": 2e-4, "rtol": 2e-4}

# Each has four channels, and is neither contiguous nor channels-last.
IMAGES = {
    "sides swapped": lambda: sample((2, 4, 6, 8)).mT,
    "channels swapped with a side": lambda: sample((2, 6, 8, 4)).transpose(1, 3),
    "batch inside": lambda: sample((4, 2, 6, 8)).transpose(0, 1),
    "chunk": lambda: sample((2, 8, 6, 8)).chunk(2, 1)[1],
    "chunk of channels-last": lambda: sample((2, 8, 6, 8), layout="channels_last").chunk(2, 1)[1],
    "expanded": lambda: sample((1, 4, 6, 8)).expand(2, 4, 6, 8),
}
SEQUENCES = {
    "time first": lambda: sample((6, 2, 4)).permute(1, 2, 0),
    "chunk of channels-last": lambda: sample((2, 6, 8)).mT.chunk(2, 1)[1],
}
MATRICES = {"column-major": lambda: sample((4, 6)).t()}
ALL = {f"{m().dim()}-D {n}": m for each in (IMAGES, SEQUENCES, MATRICES) for n, m in each.items()}


def assert_as_stock(ours, stock):
    torch.testing.assert_close(ours, stock, check_stride=True, **CLOSE)


@pytest.mark.parametrize("view", ALL)
def test_the_ops(backend, launches, view):
    x, weight, taps, matrix = ALL[view](), vector(4), sample((4, 1, 3)), sample((4, 4, 1))
    for affine in ((weight, weight), (None, None)):
        norm = None, None, *affine, True
        assert_as_stock(hybridops.batch_norm(x, *norm), F.batch_norm(x, *norm))
        if x.dim() == 4:
            pooled = F.max_pool2d(F.batch_norm(x, *norm), 2)
            assert_as_stock(hybridops.batch_norm_max_pool2d(x, *norm), pooled)
            ours = hybridops.batch_norm_pool_group_norm(x, *norm, num_groups=2, activation=None)
            assert_as_stock(ours, F.group_norm(pooled, 2))
    assert_as_stock(hybridops.group_norm(x, 1), F.group_norm(x, 1))
    assert_as_stock(hybridops.reparameterize(x, x, x)[0], x + (x / 2).exp() * x)
    if x.dim() == 3:
        assert_as_stock(hybridops.depthwise_conv1d(x, taps), F.conv1d(x, taps, None, 1, 1, 1, 4))
        assert_as_stock(hybridops.pointwise_conv1d(x, matrix), F.conv1d(x, matrix))
        block = hybridops.nn.DepthwiseSeparableBlock1d(4, 8, 3).to(DEVICE)
        assert_as_stock(
            block(x), x + block.project_back(F.gelu(block.depthwise(block.pointwise(x))))
        )
    assert launches


@pytest.mark.parametrize("view", [*ALL, "3-D channels-last"])
def test_a_patched_model(backend, view):
    x = ALL[view]() if view in ALL else sample((2, 6, 4)).mT
    kind = nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d
    for norm in (kind(4), kind(4, affine=False), kind(4).eval(), nn.GroupNorm(1, 4)):
        model = nn.Sequential(norm, nn.ReLU()).to(DEVICE)
        patched = hybridops.patch(copy.deepcopy(model))
        assert_as_stock(patched(x), model(x))
        assert fuses(patched, x) == {"0": "relu"}


def test_a_sum_takes_the_layout_of_its_first_term(programs):
    def forward(self, x):
        return x.mT.contiguous().mT + self.bn(x)

    model, x = with_forward(forward).to(DEVICE), sample((2, 4, 3, 5), layout="channels_last")
    assert_as_stock(hybridops.patch(copy.deepcopy(model))(x), model(x))
    assert programs


@pytest.mark.parametrize("step", [2, 0], ids=["strided", "expanded"])
def test_vectors(backend, step):
    x = vector(12).as_strided((6,), (step,)).requires_grad_()
    target = x.detach().sigmoid().repeat_interleave(2)[::2]
    terms = F.binary_cross_entropy_with_logits(x, target, reduction="none")
    z = x + (x / 2).exp() * target
    results = hybridops.bernoulli_nll(x, target), hybridops.reparameterize(x, x, target)[0]
    for ours, stock in zip(results, (terms, z), strict=True):
        both = ((each, *torch.autograd.grad(each.sum(), x)) for each in (ours, stock))
        torch.testing.assert_close(*both, **CLOSE)


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(x.size(0), -1)


def direct(self, x):
    return self.gn(x).view(2, -1)


def after_a_convolution(self, x):
    y = self.conv(F.silu(self.gn(x))).view(2, 4, -1)
    return y.view(size=(8, -1)), y.view_as(y.reshape(-1))


def in_another_module(self, x):
    return self.flatten(self.gn(x) * 2)


def written_through(self, x):
    y = self.gn(x) * 2
    y.flatten(2).view(2, -1)[:, :5] = 0
    return y * 2, y


def changed_beneath(self, x):
    y = self.gn(x) * 2
    flat = y.view(-1)
    y += 1
    return flat * 2


@pytest.mark.parametrize(
    "forward", [direct, after_a_convolution, in_another_module, written_through, changed_beneath]
)
def test_a_view_after_a_group_norm(programs, full_precision, forward):
    model, x = with_forward(forward), sample((2, 4, 3, 5), layout="channels_last")
    model.flatten = Flatten()
    x = x if DEVICE == "cuda" else x.contiguous()  # the CPU's GroupNorm would allow no view
    patched = hybridops.patch(copy.deepcopy(stirred(model).to(DEVICE)))
    torch.testing.assert_close(step(patched, x), step(model, x), atol=1e-3, rtol=1e-3)
    assert programs


@pytest.mark.parametrize(
    ("forward", "layout"),
    [
        (lambda self, x: self.flatten(self.gn(x).mT), "contiguous"),
        (lambda self, x: self.flatten(self.bn(x)), "channels_last"),
    ],
    ids=["transposed", "no GroupNorm"],
)
def test_a_view_that_torch_refuses_stays_refused(kernels, forward, layout):
    model = with_forward(forward)
    model.flatten = Flatten()
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        hybridops.patch(model.to(DEVICE))(sample((2, 4, 3, 5), layout=layout))
