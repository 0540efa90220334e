"""What `patch` finds between two convolutions, and the near misses that it must leave."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from hybridops._base import sources
from hybridops._base.activations import ACTIVATIONS
from hybridops._base.family import family_of
from hybridops._ops.registry import FAMILIES, OPS
from hybridops._ops.scale_shift import expression
from parity import DEVICE, LAYOUTS, WARM, assert_ran, lay_out, sample
from patching import (
    Between,
    assert_compiles_whole,
    assert_patch_keeps,
    load,
    ops_of,
    runs_as,
    step,
    stirred,
)

CLOSE = {"atol": 1e-3, "rtol": 1e-3}
pytestmark = pytest.mark.usefixtures("full_precision")

# An expression of x, and the calls of kernels that it becomes. t is (N, C, 1, 1).
FOUND = {
    "self.conv(x)": "bias scale_shift",
    "self.relu_(self.conv(x))": "bias scale_shift relu",
    "F.mish(self.grow(x))": "bias scale_shift mish",
    "F.silu(F.conv2d(x, self.conv.weight, self.conv.bias, padding=1))": "bias scale_shift silu",
    "self.bn(self.conv(x)).relu()": "bias batch_norm relu",
    "F.max_pool2d(self.bn(self.conv(x)), 2)": "bias batch_norm max_pool2d",
    "F.silu(self.gn(self.conv(x) + self.relu(t)))": "bias group_norm silu",
    "F.silu(self.gn(x) * (1 + t) + t)": "group_norm scale shift silu",
    "(x + self.conv(x)) / 2": "bias scale_shift add div",
    "(self.tail[0](x) + self.conv(x)) * 0.5": "bias scale_shift bias add mul",
    "self.conv(x) * 0.2 + x": "bias scale_shift mul add",
    "self.relu_(self.frozen(x) + x)": "scale_shift scale shift add relu",
    "self.frozen(x) + self.frozen(x * x)": "scale_shift scale shift scale shift add",
    "F.silu(self.frozen(self.conv(x)) + self.frozen(self.conv(x)))": (
        "bias scale_shift scale shift scale shift add silu"
    ),
    "F.leaky_relu(self.instance(self.conv(x)), 0.2)": "bias instance_norm leaky_relu(0.2)",
    "F.instance_norm(x).tanh()": "instance_norm tanh",
    "self.up(x)": "upsample_nearest",
    "F.interpolate(x, size=(x.shape[2], 3 * x.shape[3]), mode='nearest-exact')": "upsample_nearest",
    "x + self.drop(self.gamma * self.conv(x))": "bias scale_shift scale scale add",
    "self.wrapped(self.gn(x))": "group_norm gelu_tanh",
    "self.quick(self.conv(x))": "bias scale_shift quick_gelu",
    # Near misses
    "self.bn(self.conv(x) + t)": "batch_norm, bias scale_shift shift",
    "self.gn(self.conv(x) * t)": "bias scale_shift scale, group_norm",
    "self.gn(x).relu() * t + t": "group_norm relu, scale_shift scale shift",
    "(self.gn(x) + t) * t + x": "group_norm shift, scale_shift scale add",
    "(self.conv(x) + x) * t + x": "bias scale_shift add, scale_shift scale add",
    "(self.conv(x) + x) / 2 + t": "bias scale_shift add div",
    "self.gamma * x + self.gamma * x": "scale_shift scale add",
    "self.conv(x) + self.frozen(x).relu()": "bias scale_shift add, scale_shift scale shift relu",
    "2 / self.conv(x)": "bias scale_shift",
    "self.conv(x) * 0": "bias scale_shift",
    "self.conv(x) * x": "bias scale_shift",
    "self.conv(x) + x[:1]": "bias scale_shift",
    "torch.add(self.conv(x), x, alpha=2)": "bias scale_shift",
    "torch.div(self.conv(x), 0.01, rounding_mode='floor') * 0": "bias scale_shift",
    "self.conv(x[0])": "",
    "self.conv(t)": "",
    "self.grow(x, output_size=(12, 12))": "",
    "F.interpolate(x, scale_factor=1.5)": "",
    "F.interpolate(x, scale_factor=2, mode='bilinear')": "",
    "F.interpolate(x[:, :, :1], scale_factor=(1, 41))": "",
    "t * t + t": "",
}


def model_of(folder, *lines):
    body = "".join(f"    {line}\n" for line in ("t = x[:, :, :1, :1].cos()", *lines))
    text = f"import torch\nimport torch.nn.functional as F\ndef forward(self, x):\n{body}"
    return stirred(type("Model", (Between,), {"forward": load(folder / "m.py", text).forward})())


def data(layout="contiguous"):
    return lay_out(torch.randn(3, 4, 6, 6, dtype=torch.float64), layout)


@pytest.mark.parametrize("text", FOUND)
def test_what_is_found(fusing_anywhere, tmp_path, text):
    patched = assert_patch_keeps(model_of(tmp_path, f"return {text}").double(), data())
    assert ", ".join(runs_as(patched, data())) == FOUND[text]


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("text", FOUND)
def test_it_compiles_whole(kernels, tmp_path, text, dynamic):
    model = model_of(tmp_path, f"return {text}").to(DEVICE)
    assert_compiles_whole(model, sample((3, 4, 6, 6)), dynamic, **CLOSE)


# With whether the padded tensor is still made where gradients are off.
PADDED = {
    "self.conv(F.pad(x * 2, [1, 1, 2, 2]))": False,
    "self.gn(self.conv(F.pad(x.mT.cos(), (0, 0), value=0.0)))": False,
    "F.conv2d(F.pad(x * 2, (2, 2)), self.conv.weight, self.conv.bias, 2, 1)": False,
    "F.conv2d(F.pad(x * 2, (2, 2)), self.conv.weight, self.conv.bias, padding='same')": True,
    "self.conv(F.pad(x * 2, (1, 2, 1, 1)))": True,
    "self.conv(F.pad(x * 2, (-1, -1)))": True,
    "self.conv(F.pad(x * 2, (1, 1), value=1))": True,
    "self.conv(F.pad(x[:, :2], (0, 0, 0, 0, 1, 1)))": True,
    "self.conv(F.pad(x * 2, (1, 1, 1, 1), mode='reflect'))": True,
    "self.conv(F.pad(x, (1, 1))), x.mul_(2)": False,
    "self.grow(F.pad(x * 2, (1, 1)))": True,
    "F.layer_norm(F.pad(x * 2, (1, 1)), [8])": True,
}


@pytest.mark.parametrize("text", PADDED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_margins_of_zeros_become_padding(fusing_anywhere, tmp_path, text, layout):
    model, x = model_of(tmp_path, f"return {text}").double(), data(layout)
    patched = assert_patch_keeps(model, x)
    with torch.no_grad():
        assert_patch_keeps(model, x)
        assert ("aten::pad" in ops_of(patched, x)) == PADDED[text]


class Causal(nn.Conv2d):
    def forward(self, x):
        x = F.pad(x.cos(), (1, 1))
        return super().forward(x)


class AfterBlanks(nn.Conv3d):
    def forward(self, x):
        return super().forward(F.pad(x.cos(), (1, 1, 1, 1, 2, 0)))


def test_blank_frames_before_a_video_are_all_that_is_copied(fusing_anywhere):
    x = torch.randn(2, 4, 3, 4, 5, dtype=torch.float64)
    assert "aten::pad" not in ops_of(assert_patch_keeps(AfterBlanks(4, 4, 3).double(), x), x)


@torch.no_grad()
def test_a_subclass_that_pads_and_calls_its_base(fusing_anywhere):
    patched = assert_patch_keeps(Causal(4, 4, 3).double(), x := data())
    assert "aten::pad" not in ops_of(patched, x)


def test_a_copy_of_a_view_is_made_if_its_base_changes_later(fusing_anywhere, tmp_path):
    lines = "h = x.cos()", "y = self.conv(h.view_as(h).contiguous())", "h += 1", "return y, h"
    model = model_of(tmp_path, *lines).double().to(memory_format=torch.channels_last)
    assert_patch_keeps(model, data("channels_last"))


POOLED = {
    "F.max_pool2d(self.relu_(self.conv(x)), 2)": "bias scale_shift relu max_pool2d",
    "F.max_pool2d(self.frozen(x.sin()), 3, 2, 1).relu()": "scale_shift scale shift max_pool2d relu",
    "self.bn(F.max_pool2d(self.conv(x), 2))": "bias batch_norm",
    # Near misses
    "F.max_pool2d(F.silu(self.conv(x)), 2)": "bias scale_shift silu",
    "F.max_pool2d(self.conv(x) * -2, 2)": "bias scale_shift mul",
    "F.max_pool2d(self.conv(x) + x, 2)": "bias scale_shift add",
    "F.max_pool2d(self.conv(x) + x[0, 0, 0], 2)": "bias scale_shift shift",
    "F.max_pool2d(self.conv(x), 2, ceil_mode=True)": "bias scale_shift",
}


@pytest.mark.parametrize("text", POOLED)
def test_a_large_tensor_is_pooled_first(fusing_anywhere, tmp_path, monkeypatch, text):
    monkeypatch.setattr(expression, "_WORTH_A_KERNEL", 400)
    patched = assert_patch_keeps(model_of(tmp_path, f"return {text}").double(), data())
    assert ", ".join(runs_as(patched, data())) == POOLED[text]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pooling_first_on_the_kernels(backend, launches, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(expression, "_WORTH_A_KERNEL", 1)
    model = model_of(tmp_path, f"return {', '.join(list(POOLED)[:2])}").to(DEVICE)
    model.frozen.scale[2] = 0
    assert_patch_keeps(model, sample((2, 4, 4, 4), layout=layout), **CLOSE)
    assert_ran(launches, backend)
    assert "pool" in {family_of(each.problem) for each in launches}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_the_kernels(backend, launches, tmp_path, layout):
    found = list(FOUND)[: list(FOUND).index("self.bn(self.conv(x) + t)")]
    model, x = (
        model_of(tmp_path, f"return {', '.join(found)}").to(DEVICE),
        sample((2, 4, 4, 4), layout=layout),
    )
    assert_patch_keeps(model, x, **CLOSE)
    assert_ran(launches, backend)
    assert {family_of(each.problem) for each in launches} >= {"norm", "scale_shift", "upsample"}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_replayed_steps(dispatched, tmp_path, mode):
    plain = model_of(tmp_path, "return (x + self.conv(self.gn(self.conv(x) + t))) / 2").to(DEVICE)
    patched = hybridops.patch(copy.deepcopy(plain))
    for _ in range(WARM + 1):
        dispatched.clear()
        with mode():
            x = sample((2, 4, 4, 4))
            torch.testing.assert_close(step(patched, x), step(plain, x), **CLOSE)
    assert not dispatched


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Conv", {"padding": 1, "padding_mode": "circular"}),
        ("ConvTranspose", {"stride": 2, "output_padding": 1}),
    ],
)
def test_every_kind_of_convolution(fusing_anywhere, rank, kind, options):
    conv = nn.utils.parametrizations.weight_norm(
        getattr(nn, f"{kind}{rank}d")(4, 6, 3, groups=2, **options)
    )
    model, x = nn.Sequential(conv, nn.GELU()).double(), torch.randn(2, 4, *[3] * rank).double()
    assert runs_as(assert_patch_keeps(model, x), x) == ["bias scale_shift gelu"]


@pytest.mark.parametrize("text", ["self.frozen(self.conv(x))", "self.frozen(x) + self.gamma * x"])
def test_an_absorbed_layer_is_not_reported_as_pytorchs(fusing_anywhere, tmp_path, text):
    model = hybridops.patch(model_of(tmp_path, f"return {text}").double())
    others = dict(hybridops.patch_report(model, data()).others)
    assert "Conv2d" in others
    assert "Frozen" not in others


def test_a_size_that_is_no_multiple(fusing_anywhere):
    for mode, expected in (("nearest", [0, 0, 1, 1, 2]), ("nearest-exact", [0, 0, 1, 2, 2])):
        model = hybridops.patch(nn.Upsample(5, mode=mode))
        assert model(torch.arange(3.0)[None, None]).flatten().tolist() == expected


@pytest.mark.parametrize(
    "lines",
    [
        ("y = F.silu(x * self.frozen.scale + t)", "x += 1", "t += 1"),
        ("y = F.silu(self.frozen(x))", "x += 1"),
        ("y = self.gn(x + t)", "x += 1", "t += 1"),
        ("y = F.silu(self.gn(x * 1) + t)", "t += 1"),
        ("y = self.conv(x.contiguous())", "x += 1"),
        ("y = F.silu(self.frozen(x * 1) + self.frozen(x))", "x += 1"),
        ("y = F.max_pool2d(self.frozen(x), 2)", "x += 1"),
        ("y = (x * self.frozen.scale) * self.gamma", "x += 1"),
    ],
)
def test_what_torch_does_not_save_may_be_changed(fusing_anywhere, tmp_path, monkeypatch, lines):
    monkeypatch.setattr(expression, "_WORTH_A_KERNEL", 400)
    start = "x, t = x * 2, t * 2"
    model = model_of(tmp_path, start, *lines, "return x, t, y").double()
    assert_patch_keeps(model.to(memory_format=torch.channels_last), data("channels_last"))


def test_autocast_stays_in_16_bits_only_where_convolutions_alone_read(backend, launches, tmp_path):
    lines = "y = self.conv(self.frozen(self.conv(x)).relu())", "seen = self.frozen(y).relu()"
    plain = model_of(tmp_path, *lines, "return self.conv(seen), seen, self.up(y)").to(DEVICE)
    patched, x = hybridops.patch(copy.deepcopy(plain)), sample((2, 4, 4, 4))
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(patched(x), plain(x), atol=0.05, rtol=0.05)
    scaling = [each.problem for each in launches if getattr(each.problem, "scale", None)]
    assert [each.result for each in scaling] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_copy_is_made_that_a_convolution_would_turn_back(fusing_anywhere, tmp_path, layout):
    model = model_of(tmp_path, "return self.conv((x * x).contiguous())").double()
    model.conv.weight.data = lay_out(model.conv.weight.data, layout)
    patched, seen = assert_patch_keeps(model, data("channels_last")), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        patched(data("channels_last"))
    assert seen[0].is_contiguous() == (layout == "contiguous")


def test_a_view_after_instance_norm(fusing_anywhere, tmp_path):
    model = model_of(tmp_path, "return self.instance(x).relu().view(len(x), -1)").double()
    assert_patch_keeps(model, data("channels_last"))


def from_library(package, path, *arguments):
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(pytest.importorskip(module), name)(*arguments)


FROZEN, DROPPED = "scale shift add relu", "scale add relu"


@pytest.mark.portable
@pytest.mark.xdist_group("models")
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (("torchvision", "ops.FrozenBatchNorm2d", 4), FROZEN),
        (("timm", "layers.norm_act.FrozenBatchNormAct2d", 4, 1e-5, False), FROZEN),
        (("transformers", "models.detr.modeling_detr.DetrFrozenBatchNorm2d", 4), FROZEN),
        (("torchvision", "ops.StochasticDepth", 0.5, "row"), DROPPED),
        (("timm", "layers.DropPath", 0.5), DROPPED),
        (("transformers", "models.swin.modeling_swin.SwinDropPath", 0.5), f"div {DROPPED}"),
        (("timm", "layers.LayerScale2d", 4), DROPPED),
        (("timm", "layers.activations.Swish"), "silu"),
        (("transformers", "activations.GELUActivation"), "gelu"),
        (("transformers", "activations.GELUTanh"), "gelu_tanh"),
        (("transformers", "activations.QuickGELUActivation"), "quick_gelu"),
    ],
)
def test_the_libraries_own_layers(fusing_anywhere, tmp_path, layer, expected):
    model = model_of(tmp_path, "return self.relu(self.layer(self.conv(x)) + x)")
    model.layer = from_library(*layer)
    assert f"bias scale_shift {expected}" in runs_as(
        assert_patch_keeps(model.double(), data()), data()
    )


def test_the_frame_names_no_op():
    patterns = "frame/*.py", "expressions.py", "rewrite.py", "rules.py"
    text = "".join(
        f.read_text() for each in patterns for f in sources.PACKAGE.glob(f"_patch/{each}")
    )
    assert "class Frame" in text
    kinds = {rule.kind for each in FAMILIES.values() for rule in each.rules if rule.of_module}
    kinds -= ACTIVATIONS.keys()
    assert not {*OPS, *kinds} & set(re.findall(r"\w+", text))
