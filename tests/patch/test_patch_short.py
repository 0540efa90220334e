"""Short calls: a transformer's blocks on a small input, without gradients."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import hybridops
from hybridops._patch.frame.calls import Frame
from hybridops._patch.short import limit
from parity import DEVICE, WARM, sample
from patching import CastingNorm, OffsetNorm, runs_as
from small_transformers import dit, llama, vit

pytestmark = pytest.mark.usefixtures("full_precision")
SETTINGS = {"eps": 1e-5}


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(limit, "_LEAST", (1000, 1000))
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), norm

    def forward(self, x):
        return self.norm(x + self.linear(x))


class Switching(nn.LayerNorm):
    """As timm's, it has a way that no frame knows."""

    is_fast = False

    def forward(self, x):
        if self.is_fast:
            return from_settings(x)
        return super().forward(x)


def from_settings(x):
    return F.layer_norm(x, [6], eps=SETTINGS["eps"])


class Global(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, [6], eps=SETTINGS["eps"])


class Counting(nn.LayerNorm):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Computed(nn.Module):
    @property
    def eps(self):
        return SETTINGS["eps"]

    def forward(self, x):
        return F.layer_norm(x, [6], eps=self.eps)


class Doubling(nn.Module):
    def forward(self, weight):
        return weight * 2


def pair(norm):
    plain = Block(norm).to(DEVICE)
    return hybridops.patch(copy.deepcopy(plain)), plain


def assert_alike(patched, plain):
    for _ in range(WARM + 1):
        x = sample((2, 1, 6))
        torch.testing.assert_close(patched(x), plain(x), atol=1e-4, rtol=1e-4)


REPLAYED = [CastingNorm, OffsetNorm, lambda: nn.LayerNorm(6), lambda: nn.RMSNorm(6)]


@pytest.mark.parametrize("make", [*REPLAYED, lambda: Switching(6)])
def test_a_norm_is_replayed_with_no_frame(dispatched, monkeypatch, make):
    patched, plain = pair(make())
    assert_alike(patched, plain)
    assert dispatched
    monkeypatch.setattr(Frame, "__init__", None)
    assert_alike(patched, plain)
    assert type(patched.norm) is type(plain.norm) or "torch" not in type(plain.norm).__module__


CHANGES = {
    "eps": lambda norm: setattr(norm, "eps", 0.5),
    "values": lambda norm: norm.weight.data.mul_(2),
    "parameter": lambda norm: setattr(norm, "weight", nn.Parameter(norm.weight * 3)),
    "no weight": lambda norm: setattr(norm, "weight", None),
    "switch": lambda norm: setattr(norm, "is_fast", True),
    "hook": lambda norm: norm.register_forward_hook(lambda *given: given[2] + 1),
    "parametrisation": lambda n: parametrize.register_parametrization(n, "weight", Doubling()),
}


@pytest.mark.parametrize("kind", [nn.LayerNorm, Switching])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_once(dispatched, monkeypatch, kind, name):
    models = pair(kind(6))
    for each in models:
        each.norm.weight.fill_(0.5)
    assert_alike(*models)
    for each in models:
        CHANGES[name](each.norm)
    assert_alike(*models)
    monkeypatch.setitem(SETTINGS, "eps", 2.0)
    assert_alike(*models)


@pytest.mark.parametrize("make", [Global, Computed, lambda: Counting(6)])
def test_other_state_is_read_at_every_call(dispatched, monkeypatch, make):
    assert_alike(*(models := pair(make())))
    monkeypatch.setitem(SETTINGS, "eps", 2.0)
    assert_alike(*models)


def test_a_replaced_method_takes_effect_at_once(dispatched, monkeypatch):
    assert_alike(*(models := pair(OffsetNorm())))
    monkeypatch.setattr(OffsetNorm, "unit", lambda self, h: h * 2)
    assert_alike(*models)


def test_the_torch_backend_runs_the_original(dispatched):
    assert_alike(*(models := pair(CastingNorm())))
    x = sample((2, 1, 6))
    with hybridops.use_backend("torch"):
        assert torch.equal(*(each(x) for each in models))


def test_which_calls_are_short(fusing_anywhere):
    (model, _), x = pair(nn.LayerNorm(6)), sample((2, 1, 6))
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    (site,) = hybridops.patch_report(model, x=x).sites
    assert (site.kernel, site.before) == (True, ())
    assert "small" in site.reason
    assert runs_as(model, sample((2, 100, 6))) == ["add layer_norm"]
    with torch.enable_grad():
        assert runs_as(model, x) == ["add layer_norm"]
    model.conv = nn.Conv1d(1, 1, 1, bias=False)
    assert runs_as(hybridops.patch(model), x) == ["add layer_norm"]


@pytest.mark.portable
@pytest.mark.xdist_group("models")
@pytest.mark.parametrize("make", [llama, vit, dit])
def test_every_norm_of_a_transformer_is_on_a_kernel(fusing_anywhere, monkeypatch, make):
    monkeypatch.setattr(limit, "_LEAST", (1 << 22,) * 2)
    plain, inputs, norms = make()
    patched = hybridops.patch(copy.deepcopy(plain.eval()))
    sites = hybridops.patch_report(patched, **inputs).sites
    assert [site.kernel for site in sites if site.op.endswith("_norm")] == [True] * norms
    torch.testing.assert_close(patched(**inputs), plain(**inputs))
