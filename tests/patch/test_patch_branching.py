"""A pointwise convolution's backward adds the gradient of the branch that goes round it."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._ops.convolution import branching
from hybridops._ops.scale_shift import fork
from parity import DEVICE, WARM, sample
from patching import assert_routines_keep, load, step, stirred

pytestmark = pytest.mark.usefixtures("kernels")
SHAPE = 3, 16, 4, 6
# Smooth layers keep a rounding from flipping a slope.
INNER = "h = self.widen(self.act(self.first(self.narrow(x))))"
RESIDUAL = f"{INNER}; y = self.last(h) + x"
# Statements on x, and how many of autograd's adds each is spared.
PROGRAMS = {
    RESIDUAL: 1,
    "skip = x; x = self.first(self.narrow(x)); x = self.last(self.widen(x)); x += skip; y = x": 1,
    f"x = self.before(x); {INNER}; y = x + self.last(h)": 1,
    f"{INNER}; y = self.last(h) + self.before(self.wide(x))": 1,
    f"{INNER}; y = self.last(h) + self.before(self.same(x))": 1,
    f"{INNER}; y = self.last(h) + x, x.cos()": 1,
    f"{INNER}; y = self.last(h)": 0,
    f"{INNER}; y = self.last(h) * x": 0,
    f"{INNER}; y = h, x.cos()": 0,
    f"{INNER}; unknown(x); y = self.last(h) + x": 0,
    "h = self.narrow(x).detach(); y = self.last(self.widen(h)) + x": 0,
    "y = self.last(self.wide(x)) + x": 0,
    "y = self.last(self.biased(x)) + x": 0,
}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.widen, self.same = (
            nn.Conv2d(*widths, 1, bias=False) for widths in ((16, 8), (8, 16), (16, 16))
        )
        self.wide, self.biased = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.Conv2d(16, 16, 1)
        self.before, self.first, self.last = map(nn.BatchNorm2d, (16, 8, 16))
        self.act = nn.SiLU()


@pytest.fixture(autouse=True)
def _small_branches(monkeypatch):
    monkeypatch.setattr(branching, "_LEAST", 1)


@pytest.fixture
def model_of(tmp_path):
    def build(text=RESIDUAL):
        body = "".join(f"    {line}\n" for line in (*text.split("; "), "return y"))
        source = f"unknown = id\ndef forward(self, x):\n{body}"
        forward = load(tmp_path / "branches.py", source).forward
        model = stirred(type("Model", (Layers,), {"forward": forward})())
        return model.to(DEVICE, memory_format=torch.channels_last)

    return build


@pytest.fixture
def x():
    """All that follows runs under autocast."""
    with torch.autocast(DEVICE, torch.float16, cache_enabled=False):
        yield sample(SHAPE, torch.float16, "channels_last")


def assert_close(found, due):
    for each, other in zip(*map(torch.utils._pytree.tree_leaves, (found, due)), strict=True):
        size = 1.0 if other is None else max(float(other.detach().abs().max()), 1.0)
        torch.testing.assert_close(each, other, atol=0.02 * size, rtol=0)


def assert_keeps(run, model, calls=1):
    patched = hybridops.patch(copy.deepcopy(model))
    for _ in range(calls):
        assert_close(run(patched), run(model))


def adds_of(model, x):
    """Those that autograd makes by itself, of tensors like x."""
    loss = sum(each.sum() for each in torch.utils._pytree.tree_leaves(model(x.requires_grad_())))
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
        torch.autograd.grad(loss, x)
    adds = [each for each in seen.events() if each.name in ("aten::add", "aten::add_")]
    own = [each for each in adds if each.cpu_parent.name.startswith("autograd::engine")]
    return sum(tuple(each.input_shapes[0]) == SHAPE for each in own)


@pytest.mark.parametrize("text", PROGRAMS)
def test_the_gradients_meet_in_the_product(model_of, x, text):
    model = model_of(text)
    assert_keeps(lambda each: step(each, x), model)
    patched = hybridops.patch(copy.deepcopy(model))
    assert adds_of(model, x) - adds_of(patched, x) == PROGRAMS[text]


def test_a_change_in_place_ends_the_fork(model_of, x):
    model = model_of("h = self.narrow(x).detach(); x.mul_(3); y = self.last(self.widen(h)) + x")
    assert_keeps(lambda each: step(each, x), model)


def test_a_wide_input_keeps_the_fork_that_casts_it(model_of, x, monkeypatch):
    monkeypatch.setattr(fork, "_LEAST", 1)
    model = model_of("h = self.widen(self.narrow(x)); y = h * self.last.weight[:, None, None] + x")
    patched = hybridops.patch(copy.deepcopy(model))
    assert (adds_of(model, x.float()), adds_of(patched, x.float())) == (1, 0)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_no_add_is_left_in_a_stage_of_bottlenecks(x, library):
    name = "timm.models.resnet" if library == "timm" else "torchvision.models.resnet"
    block = pytest.importorskip(name).Bottleneck
    projection = nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    stage = nn.Sequential(block(16, 8, 2, projection), block(32, 8))
    patched = hybridops.patch(stage.to(DEVICE, memory_format=torch.channels_last))
    loss = patched(x.requires_grad_()).sum()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU]) as seen:
        torch.autograd.grad(loss, x)
    adds = [each.cpu_parent.name for each in seen.events() if each.name.startswith("aten::add")]
    assert not [each for each in adds if each.startswith("autograd::engine")]


def test_the_inputs_gradient_stays_whole_for_any_observer(model_of, x):
    def run(model):
        y, inner = model(x.clone().requires_grad_())
        seen = []
        inner.register_hook(seen.append)
        return torch.autograd.grad(y.sin().sum(), inner), seen

    assert_keeps(run, model_of(f"x = self.before(x); {INNER}; y = self.last(h) + x, x"))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_branch_can_have_a_backward_of_its_own(model_of, x, order):
    def run(model):
        outputs = model(leaf := x.clone().requires_grad_())
        for place in order:
            outputs[place].sin().sum().backward()
        return leaf.grad, model.narrow.weight.grad

    assert_keeps(run, model_of("h = self.narrow(x); y = h, self.last(x.detach().cos()) + x"))


def test_second_derivatives(model_of, x):
    def run(model):
        inputs = x.clone().requires_grad_(), model.narrow.weight
        first = torch.autograd.grad(model(inputs[0]).sin().mean(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first) * 64, inputs)

    assert_keeps(run, model_of())


def test_a_frozen_weight_and_a_checkpoint(model_of, x):
    def run(model):
        return step(model, x, call=lambda x: checkpoint(model, x, use_reentrant=False))[2:4]

    model = model_of()
    model.narrow.requires_grad_(False)
    assert_keeps(run, model, calls=WARM)


def test_routines_and_tapes_repeat_it(model_of, x, followed, monkeypatch):
    block = model_of(f"{INNER}; y = self.act(self.last(h) + x)")
    patched = assert_routines_keep(nn.Sequential(block, copy.deepcopy(block)), x)
    assert followed
    for name in ("_branch", "_convolve", "matmul"):
        monkeypatch.setattr(branching, name, None)
    step(patched, x)
