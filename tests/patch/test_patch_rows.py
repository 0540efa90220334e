"""What `patch` finds around the norms of rows, gates and `Linear`, and the near misses."""

import copy
import gc
import weakref

import pytest
import torch

import hybridops
from hybridops._ops.gemm import rules as products
from hybridops._ops.scale_shift import fork
from parity import DEVICE, LAYOUTS, WARM, assert_accurate, assert_ran, sample
from patching import Rows, assert_compiles_whole, assert_patch_keeps, load, ops_of, runs_as, step
from small_transformers import dit, llama, vit

pytestmark = pytest.mark.usefixtures("full_precision")
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
BY_HAND = "{0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + 1e-6)"

# Statements on x, which is (N, L, C), and the calls of kernels that they become. t is (N, 1, C).
FOUND = {
    "y = self.ln(x)": "layer_norm",
    "y = F.silu(F.rms_norm(x, x.shape[1:]))": "rms_norm silu",
    "y = self.ln(x) * (1 + t) + t": "layer_norm scale shift",
    "y = self.rms(x + x.cos())": "add rms_norm",
    "h = x + self.linear(x); y = h * self.plain(self.ln(h))": "bias add layer_norm",
    "h = x + x.cos(); r = h; h = self.llama(h); y = r * h": "add rms_norm scale",
    "y = self.ln(self.linear(x))": "bias layer_norm",
    "y = self.ln(x.cos() * 0.5 + x)": "add layer_norm",
    "h = self.linear(x) / 4 + x; y = h * self.plain(self.rms(h))": "bias add rms_norm",
    "y = F.layer_norm(x.permute(0, 2, 1), [4]).permute((0, 2, 1)).relu()": "layer_norm relu",
    "y = F.gelu(self.ln(x).transpose(-1, 1))": "layer_norm gelu",
    "y = self.llama(x.view(3, 2, 2, 6).transpose(1, 2))": "rms_norm scale",
    "y = F.normalize(x.view(3, 2, 2, 6).permute(0, 3, 2, 1), 2, 2, 0.1).relu()": "normalize relu",
    "y = [0]; h = x + x.cos(); y[0] = t; y = self.ln(h)": "add layer_norm",
    "y = self.gemma(x)": "rms_norm scale",
    "y = F.silu(F.normalize(x, dim=1) * 2.0 * self.column + 0.0)": "normalize mul scale silu",
    "y = F.gelu(self.linear(x))": "linear gelu",
    "y = x + t * self.linear(x)": "linear scale add",
    "y = F.silu(self.plain(x)) * self.plain(x)": "gated silu mul",
    "y = self.act(self.linear(x)) * self.linear(x)": "linear gelu mul",
    "a, b = self.plain(x).chunk(2, dim=-1); y = a * self.act(b)": "gated gelu mul",
    "a, b = torch.chunk(x, 2, 1); y = a.sigmoid() * b": "gated sigmoid mul",
    "y = self.glu(x)": "glu",
}
NEAR_MISSES = {
    "y = self.linear(x)": "",
    "y = self.ln(x.mT.contiguous().mT)": "layer_norm",
    "y = self.ln(x.transpose(0, 1))": "layer_norm",
    "y = self.ln(x).transpose(1, 2) * self.column[:, 0]": "layer_norm",
    "y = self.ln(x).permute(2, 0, 1); y = y.new_ones(y.shape[0]), y": "layer_norm",
    "y = self.ln(x) + x": "layer_norm",
    "y = self.ln((x.cos() + x) * 0.5)": "layer_norm, scale_shift add mul",
    "y = (self.ln(x) + t) * t": "layer_norm shift",
    "y = self.ln(x).relu() * t": "layer_norm relu",
    "y = self.ln(x) * t[..., :1]": "layer_norm",
    "y = self.ln(x * t + x)": "layer_norm, scale_shift scale add",
    "h = x + x.cos(); y = self.ln(h), h": "layer_norm",
    "h = self.linear(x).to(x.dtype); y = self.ln(h) + h": "layer_norm",
    "y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + t.abs())": "",
    "y = x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6)": "",
    "y = x * torch.rsqrt(x.pow(2).mean((0, 2), keepdim=True) + 1e-6)": "",
    "y = (x * x) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)": "",
    "v = x.pow(2).mean(-1, keepdim=True); y = x * (v + 1e-6).rsqrt(), v": "",
    "v = x.square().mean(-1, True); x = x.clone().add_(1); y = x * v.rsqrt()": "",
    "y = self.gemma(x.view(3, 2, 2, 6).transpose(1, 2))": "",
    "y = self.llama(x.transpose(0, 1))": "",
    "h = x * 1; y = [h]; h = h + x; y[0] += 1; y = self.ln(h)": "layer_norm",
    "y = F.normalize(x, p=1, dim=-1)": "",
    "y = F.silu(x) * t": "",
    "y = F.silu(x * 1, inplace=True) * x": "",
    "y = x.add(x, alpha=2).to(x.device, copy=True)": "",
}


@pytest.fixture(autouse=True)
def _small_products(monkeypatch):
    monkeypatch.setattr(products, "_LEAST", 1)


def model_of(folder, text):
    body = "".join(
        f"    {line}\n" for line in ("t = x[:, :1].cos()", *text.split("; "), "return y")
    )
    source = f"import torch\nimport torch.nn.functional as F\ndef forward(self, x):\n{body}"
    return type("Model", (Rows,), {"forward": load(folder / "m.py", source).forward})()


def data(dtype=torch.float64):
    return torch.randn(3, 4, 6, dtype=dtype)


@pytest.mark.parametrize("text", FOUND | NEAR_MISSES)
def test_what_is_found(fusing_anywhere, tmp_path, text):
    model = model_of(tmp_path, text).double()
    patched = assert_patch_keeps(model, data())
    assert ", ".join(runs_as(patched, data())) == (FOUND | NEAR_MISSES)[text]
    with torch.inference_mode():
        torch.testing.assert_close(patched(x := data()), model(x))


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("text", FOUND | NEAR_MISSES)
def test_it_compiles_whole(kernels, tmp_path, text, dynamic):
    assert_compiles_whole(model_of(tmp_path, text).to(DEVICE), sample((3, 4, 6)), dynamic, **CLOSE)


@pytest.mark.parametrize("text", FOUND)
@pytest.mark.parametrize("casts", [False, True])
def test_on_the_kernels(backend, launches, tmp_path, text, casts):
    """In 16 bits. Under autocast, the parameters are float32."""
    exact, x = model_of(tmp_path, text).to(DEVICE).half().double(), sample((3, 4, 6), torch.float16)
    plain = copy.deepcopy(exact).to(torch.float32 if casts else torch.float16)
    with torch.autocast(DEVICE, torch.float16, enabled=casts):
        ours, stock = (step(each, x) for each in (hybridops.patch(copy.deepcopy(plain)), plain))
    due = step(exact, x.double())
    for found in zip(
        *((*each[0], each[2], *each[3].values()) for each in (ours, stock, due)), strict=True
    ):
        assert (found[0] is None) == (found[1] is None)
        if found[0] is not None:
            assert (found[0].dtype, found[0].stride()) == (found[1].dtype, found[1].stride())
            assert_accurate(*found)
    if not (casts and "normalize" in text):
        assert_ran(launches, backend)


def test_replayed_steps(dispatched, tmp_path):
    text = "h = x + self.linear(x); y = h + self.plain(F.silu(self.plain(x)) * self.llama(h))"
    plain = model_of(tmp_path, text).to(DEVICE)
    patched = hybridops.patch(copy.deepcopy(plain))
    for _ in range(WARM + 1):
        dispatched.clear()
        x = sample((3, 4, 6))
        torch.testing.assert_close(step(patched, x), step(plain, x), **CLOSE)
    assert not dispatched


def test_normalize_clamps_the_length(backend, launches, tmp_path):
    model = hybridops.patch(model_of(tmp_path, "y = self.ln(x), F.normalize(x[0, :1, :2])"))
    x = torch.tensor([3e-5, 4e-5] * 3, device=DEVICE).expand(1, 2, 6)
    torch.testing.assert_close(model.to(DEVICE)(x)[1].tolist(), [[0.6, 0.8]])
    assert "unit" in {each.problem.kind for each in launches}


@pytest.mark.parametrize(
    "text",
    [
        "h = x + x.cos(); y = self.ln(h) + h, h",
        "h = x + x.cos(); g = h; y = self.llama(h) + h; y = y, g",
        "h = x + x.cos(); g = self.same(h); y = self.ln(g) + h, g",
        "a, h = self.plain(x).chunk(2, -1); y = a * F.silu(h), h",
    ],
)
def test_a_value_that_gets_out_has_its_whole_gradient(fusing_anywhere, tmp_path, text):
    def gradient(model):
        y, inner = model(x)
        return torch.autograd.grad(y.sin().sum(), inner)

    plain, x = model_of(tmp_path, text).double(), data().requires_grad_()
    torch.testing.assert_close(gradient(hybridops.patch(copy.deepcopy(plain))), gradient(plain))


def test_a_cast_that_is_read_later_has_the_bias(fusing_anywhere, tmp_path):
    text = f"h = self.linear(x).float(); y = ({BY_HAND.format('h')}) * h"
    plain, x = model_of(tmp_path, text).half(), data(torch.float16)
    patched = hybridops.patch(copy.deepcopy(plain))
    assert runs_as(patched, x) == ["bias rms_norm"]
    torch.testing.assert_close(patched(x), plain(x), atol=0.01, rtol=0.01)


def test_halves_get_one_gradient(backend, launches, tmp_path):
    text = "a, b = self.plain(x).chunk(2, dim=-1); y = self.act(a) * b"
    assert_patch_keeps(model_of(tmp_path, text).to(DEVICE), sample((3, 4, 6)), **CLOSE)
    assert {each.problem.halves for each in launches} == {-1}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_norm_between_permutations_makes_no_copy(backend, launches, layout):
    plain = pytest.importorskip("timm.layers").LayerNorm2d(8).to(DEVICE)
    x = sample((2, 8, 3, 4), layout=layout)
    patched = assert_patch_keeps(plain, x, **CLOSE)
    launches.clear()
    assert "aten::clone" not in ops_of(patched, x)
    assert [each.problem.crossed for each in launches] == [layout == "contiguous"]
    assert patched(x).stride() == plain(x).stride()


def test_a_result_without_gradients_can_be_changed_with_them(fusing_anywhere, tmp_path):
    text = "with torch.no_grad(): y = self.llama(x).to(x.dtype); y += x"
    assert_patch_keeps(model_of(tmp_path, text).double(), data())


def test_autocast_writes_16_bits_only_where_linear_alone_reads(backend, launches, tmp_path):
    text = "h = x + self.plain(x); y = self.plain(self.ln(h)) + h, self.ln(x)"
    plain, x = model_of(tmp_path, text).to(DEVICE), sample((3, 4, 6))
    with torch.autocast(DEVICE, torch.float16):
        found = hybridops.patch(copy.deepcopy(plain))(x)
        torch.testing.assert_close(found, plain(x), atol=0.01, rtol=0.01)
    norms = [
        (each.problem.result, each.problem.total)
        for each in launches
        if hasattr(each.problem, "kind")
    ]
    assert norms == [(torch.float16, torch.float32), (torch.float32, torch.float32)]


def test_layers_whose_results_are_viewed_share_one_cast(fusing_anywhere, tmp_path, monkeypatch):
    monkeypatch.setattr(fork, "_LEAST", 1)
    text = "q = self.plain(x).view(-1, 2).transpose(0, 1); y = q, self.plain(x).flatten()"
    plain, x = model_of(tmp_path, text), data(torch.float32)
    patched = hybridops.patch(copy.deepcopy(plain))
    with torch.autocast("cpu"):
        torch.testing.assert_close(patched(x), plain(x))
        with torch.profiler.profile(record_shapes=True) as profile:
            patched(x)
    casts = [each for each in profile.events() if each.name == "aten::_to_copy"]
    assert [each.input_shapes[0] for each in casts] == [[3, 4, 6]]


def test_upsampling_between_casts_makes_neither(backend, launches, tmp_path):
    text = "y = F.interpolate(x.float(), scale_factor=2).type_as(x), F.interpolate(x.float(), 12)"
    patched = assert_patch_keeps(model_of(tmp_path, text), x := sample((3, 4, 6), torch.float16))
    launches.clear()
    patched(x)
    assert [each.problem.dtype for each in launches] == [torch.float16, torch.float32]


def test_without_gradients_a_sum_that_gets_out_is_fused(fusing_anywhere, tmp_path):
    plain = model_of(tmp_path, "h = x + x.cos(); y = self.ln(h); y = y, h").double()
    with torch.no_grad():
        assert runs_as(assert_patch_keeps(plain, data()), data()) == ["add layer_norm"]


def test_nothing_waits_for_the_garbage_collector(fusing_anywhere, tmp_path):
    model = hybridops.patch(model_of(tmp_path, "h = x + self.linear(x); y = h * self.llama(h)"))
    x = data(torch.float32)
    watch = weakref.ref(x)
    gc.disable()
    try:
        model(x)
        del x
        assert watch() is None
    finally:
        gc.enable()


@pytest.mark.portable
@pytest.mark.xdist_group("models")
@pytest.mark.parametrize("make", [llama, vit, dit])
def test_a_transformer_has_every_norm_fused(fusing_anywhere, make):
    def results(model):
        torch.manual_seed(0)
        y = torch.utils._pytree.tree_leaves(model(**inputs))[0]
        return y, torch.autograd.grad(y.sin().sum(), [*model.parameters()], allow_unused=True)

    plain, inputs, norms = make()
    patched = hybridops.patch(copy.deepcopy(plain))
    sites = hybridops.patch_report(patched, **inputs).sites
    assert [site.kernel for site in sites if site.op.endswith("_norm")] == [True] * norms
    torch.testing.assert_close(results(patched), results(plain), **CLOSE)
