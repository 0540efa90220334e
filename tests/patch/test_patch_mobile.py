"""What `patch` finds around a depthwise Conv2d, and in squeeze-and-excitation."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity

import hybridops
from hybridops._base.family import family_of
from hybridops._ops.gemm import rules as products
from hybridops._ops.scale_shift import fork, squeezing
from parity import (
    DEVICE,
    LAYOUTS,
    WARM,
    assert_accurate,
    assert_ran,
    lay_out,
    sample,
)
from patching import assert_compiles_whole, assert_patch_keeps, load, ops_of, runs_as, step, stirred

pytestmark = pytest.mark.usefixtures("full_precision")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
DEPTHWISE = "y = F.conv2d({}, self.dw.weight, self.dw.bias, {}, groups=4)"
SQUEEZED = "self.gate(self.fc(x.mean((2, 3), keepdim=True)))"

# Statements on x, which is (N, 4, H, W), and the calls of kernels that they become.
FOUND = {
    "y = self.dw(x)": "depthwise_conv2d",
    "y = F.hardswish(self.dw(x))": "depthwise_conv2d hardswish",
    DEPTHWISE.format("x", "(1, 2), [0, 1], 2"): "depthwise_conv2d",
    DEPTHWISE.format("x", "padding='same', dilation=2"): "depthwise_conv2d",
    DEPTHWISE.format("F.pad(x.cos(), [0, 1, 1, 0])", "2"): "pad depthwise_conv2d",
    "y = self.dw(self.pad(x.cos())).relu()": "pad depthwise_conv2d relu",
    "y = self.bn(self.dw(x)).relu()": "batch_norm relu, depthwise_conv2d",
    f"y = x * {SQUEEZED}": "mean, scale_shift scale",
    "y = self.gate(self.fc(self.pool(x))) * x": "mean, scale_shift scale",
    f"r = x.cos(); y = (x * {SQUEEZED} + r).relu()": "mean, scale_shift scale add relu",
    "s = x.mean([-1, -2]).sqrt(); y = x * s[..., None, None]": "mean, scale_shift scale",
}
NEAR_MISSES = {
    "y = self.twice(x)": "bias scale_shift",
    "y = self.dw(F.pad(x.cos(), [1, 1], value=1.0))": "depthwise_conv2d",
    "y = self.dw(F.pad(x.cos(), [0, 3]))": "depthwise_conv2d",
    "h = x.cos(); y = self.dw(F.pad(h, [0, 1])); h.add_(1)": "depthwise_conv2d",
    DEPTHWISE.format("x", "1, 3"): "",
    "y = self.pool(x.cos())": "",
    "y = x * x.mean((1, 2), keepdim=True)": "",
    "y = x + self.pool(x)": "mean",
    f"s = {SQUEEZED}; y = x * s, x * s.cos()": "mean, scale_shift scale",
    f"s = {SQUEEZED}; y = F.silu(x * s)": "mean, scale_shift scale silu",
    f"y = x * {SQUEEZED} * 2": "mean, scale_shift scale mul",
    f"x = x.cos(); s = {SQUEEZED}; x.add_(1); y = x * s": "mean",
    "s = self.pool(x); y = x * self.fc.bias[:, None, None], s": "mean, scale_shift scale",
}


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.dw, self.twice = (nn.Conv2d(4, n, (2, 3), padding=(0, 1), groups=4) for n in (4, 8))
        self.bn, self.pad = nn.BatchNorm2d(4), nn.ZeroPad2d((0, 1, 1, 0))
        self.pool, self.fc, self.gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Sigmoid()
        self.bn.running_mean.normal_()
        self.bn.running_var.uniform_(0.5, 2)


@pytest.fixture(autouse=True)
def _small_squeezes(monkeypatch):
    monkeypatch.setattr(squeezing, "_LEAST", 1)


def model_of(folder, text):
    body = "".join(f"    {line}\n" for line in (*text.split("; "), "return y"))
    source = f"import torch\nimport torch.nn.functional as F\ndef forward(self, x):\n{body}"
    return stirred(type("Model", (Mobile,), {"forward": load(folder / "m.py", source).forward})())


def pair_of(folder, text):
    model = model_of(folder, text).to(DEVICE)
    return hybridops.patch(copy.deepcopy(model)), model


def image(dtype=torch.float32, layout="channels_last"):
    """Its means are positive."""
    return sample((2, 4, 4, 6), dtype, layout).abs()


@pytest.mark.parametrize("text", FOUND | NEAR_MISSES)
def test_what_is_found(backend, tmp_path, text):
    (patched, model), x = pair_of(tmp_path, text), image()
    torch.testing.assert_close(step(patched, x), step(model, x), **CLOSE)
    assert ", ".join(runs_as(patched, x.requires_grad_())) == (FOUND | NEAR_MISSES)[text]


@pytest.mark.parametrize("text", FOUND | NEAR_MISSES)
def test_the_compositions(fusing_anywhere, tmp_path, text):
    model, x = model_of(tmp_path, text).double(), image(torch.float64).cpu()
    patched = assert_patch_keeps(model, x)
    with torch.inference_mode():
        torch.testing.assert_close(patched.eval()(x), model.eval()(x))


COMPILED = [
    pytest.param(each, marks=[] if ".relu()" in each else pytest.mark.full)
    for each in FOUND | NEAR_MISSES
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("text", COMPILED)
def test_it_compiles_whole(kernels, tmp_path, text, dynamic):
    assert_compiles_whole(model_of(tmp_path, text).to(DEVICE), image(), dynamic, **CLOSE)


@pytest.mark.options(text=list(FOUND), layout=LAYOUTS, casts=[False, True])
def test_in_16_bits(backend, launches, tmp_path, case):
    exact = model_of(tmp_path, case["text"]).to(DEVICE).half().double()
    plain = copy.deepcopy(exact).to(torch.float32 if case["casts"] else torch.float16)
    x = image(torch.float16, case["layout"])
    with torch.autocast(DEVICE, torch.float16, enabled=case["casts"]):
        ours, stock = (step(each, x) for each in (hybridops.patch(copy.deepcopy(plain)), plain))
    assert (ours[0][0].dtype, ours[0][0].stride()) == (stock[0][0].dtype, stock[0][0].stride())
    results = ((*each[0], each[2]) for each in (ours, stock, step(exact, x.double())))
    for found in zip(*results, strict=True):
        assert_accurate(*found)
    assert_ran(launches, backend)


def test_a_channels_last_weight_makes_the_result_channels_last(backend, tmp_path):
    patched, _ = pair_of(tmp_path, "y = self.dw(x)")
    y = patched.to(memory_format=torch.channels_last)(image(layout="contiguous"))
    assert y.stride() == lay_out(y, "channels_last").stride()
    (gradient,) = torch.autograd.grad(y.sum(), patched.dw.weight)
    assert gradient.stride() == patched.dw.weight.stride()


@pytest.mark.parametrize("norm", ["b(h)", "F.batch_norm(h, *state, b.weight, b.bias, b.training)"])
def test_in_evaluation_the_norm_costs_no_pass(backend, launches, tmp_path, norm):
    text = f"h = self.dw(x); b = self.bn; state = b.running_mean, b.running_var; y = F.silu({norm})"
    (patched, model), x = pair_of(tmp_path, text), image()
    with torch.no_grad():
        torch.testing.assert_close(patched.eval()(x), model.eval()(x))
        assert [family_of(each.problem) for each in launches] == ["depthwise2d"]
        assert runs_as(patched, x) == ["depthwise_conv2d", "depthwise_conv2d batch_norm silu"]
        torch.testing.assert_close(patched.train()(x), model.train()(x))
    torch.testing.assert_close(patched.state_dict(), model.state_dict())


@pytest.mark.parametrize("text", [each for each in FOUND if "mean" in FOUND[each]])
def test_the_gate_has_a_second_derivative_and_a_whole_gradient(backend, tmp_path, text):
    def results(model):
        leaf, seen = x.clone().requires_grad_(), []
        (given := leaf.tanh()).register_hook(seen.append)
        (first,) = torch.autograd.grad(model(given).square().sum(), leaf, create_graph=True)
        return seen, torch.autograd.grad(first.square().sum(), leaf)

    x = image()
    torch.testing.assert_close(*map(results, pair_of(tmp_path, text)), **CLOSE)


def test_the_means_gradient_is_never_spread_or_added(backend, tmp_path):
    (patched, _), x = pair_of(tmp_path, f"y = x * {SQUEEZED}"), image().requires_grad_()
    y = patched(x)
    ops = ops_of(functools.partial(torch.autograd.grad, y, x), y.detach())
    assert ops.isdisjoint({"aten::add", "aten::add_", "aten::div", "aten::mul"})


def test_replayed_steps(dispatched, tmp_path):
    text = f"r = x.cos(); x = self.dw(x); y = (x * {SQUEEZED} + r[:, :, 1:].clone()).relu()"
    (patched, model), x = pair_of(tmp_path, text), image()
    for _ in range(WARM):
        step(patched, x)
    dispatched.clear()
    torch.testing.assert_close(step(patched, x), step(model, x), **CLOSE)
    assert not dispatched


@pytest.mark.parametrize("arguments", ["padding=(1, 1, 1, 1)", "dilation=4", "2, 'same'", "1, -1"])
def test_torch_raises_its_own_errors(backend, tmp_path, arguments):
    for model in pair_of(tmp_path, DEPTHWISE.format("x", arguments)):
        with pytest.raises(RuntimeError, match=r"padding|Kernel size"):
            model(image())


def convnext_block(library):
    """With a window of 3, because the interpreter takes a step for each tap."""
    if library == "timm":
        block = pytest.importorskip("timm.models.convnext").ConvNeXtBlock
        return block(8, kernel_size=3, drop_path=0.1, ls_init_value=0.5)
    block = pytest.importorskip("torchvision.models.convnext").CNBlock(8, 0.5, 0.1)
    block.block[0] = nn.Conv2d(8, 8, 3, padding=1, groups=8)
    return block


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_no_image_is_copied_or_cast_inside_convnext(backend, monkeypatch, library):
    monkeypatch.setattr(fork, "_LEAST", 1)
    monkeypatch.setattr(products, "_LEAST", 1)
    model = nn.Sequential(convnext_block(library), convnext_block(library))
    patched = hybridops.patch(copy.deepcopy(model.to(DEVICE, memory_format=torch.channels_last)))
    x = sample((3, 8, 5, 6), torch.float16, "channels_last")
    with torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(step(patched, x), step(model, x), atol=0.1, rtol=0.05)
        with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
            patched(x)
    copied = [each.input_shapes[0] for each in seen.events() if each.name == "aten::_to_copy"]
    copied += [each.input_shapes[0] for each in seen.events() if each.name == "aten::clone"]
    assert copied, "autocast casts the weights"
    assert not [shape for shape in copied if math.prod(shape) >= x.numel()]
