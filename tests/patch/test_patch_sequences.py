"""A 1-D convolution's transposed input is made contiguous once, by one of our kernels."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._ops.convolution import sequences
from hybridops._ops.layout import op as layout
from parity import DEVICE, WARM, sample
from patching import assert_compiles_whole, assert_routines_keep, load, step

pytestmark = pytest.mark.usefixtures("kernels")
BATCH, LENGTH, CHANNELS = 3, 11, 6
# Each reads h, which is (N, C, L).
CONVOLUTIONS = [
    "self.plain(h)",
    "self.biased(h)",
    "self.growing(h)",
    "self.depthwise(h)",
    "F.conv1d(h, self.biased.weight, self.biased.bias)",
    "F.conv1d(h, self.depthwise.weight, groups=6)",
]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(CHANNELS)
        self.plain = nn.Conv1d(CHANNELS, 4, 1, bias=False)
        self.reflecting = nn.Conv1d(CHANNELS, 4, 3, padding=1, padding_mode="reflect", bias=False)
        self.biased, self.growing = nn.Conv1d(CHANNELS, 4, 3, 2), nn.ConvTranspose1d(CHANNELS, 4, 2)
        self.depthwise = nn.Conv1d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)
        self.image = nn.Conv2d(BATCH, 4, 1)


@pytest.fixture(autouse=True)
def _small_sequences(monkeypatch):
    monkeypatch.setattr(sequences, "_LEAST", 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def model_of(tmp_path):
    def build(result, start="self.norm(x).transpose(1, 2)"):
        body = f"def forward(self, x):\n    h = {start}\n    return {result}\n"
        forward = load(
            tmp_path / "sequences.py", f"import torch.nn.functional as F\n{body}"
        ).forward
        return type("Model", (Layers,), {"forward": forward})().to(DEVICE)

    return build


@pytest.fixture
def x():
    return sample((BATCH, LENGTH, CHANNELS), torch.float32)


def assert_keeps(run, model, calls=1, tolerance=1e-4):
    patched = hybridops.patch(copy.deepcopy(model))
    for _ in range(calls):
        torch.testing.assert_close(run(patched), run(model), atol=tolerance, rtol=tolerance)
    return patched


def copies_of(model, x):
    """Those that torch makes contiguous, of tensors like h."""
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
        model(x).sum().backward()
    copies = [each for each in seen.events() if each.name == "aten::contiguous"]
    return sum(each.input_shapes[0] == [BATCH, CHANNELS, LENGTH] for each in copies)


@pytest.mark.parametrize("result", CONVOLUTIONS)
def test_torch_copies_no_input(model_of, x, result):
    model = model_of(f"{result}.sin()")
    patched = assert_keeps(lambda each: step(each, x), model)
    assert patched(x).stride() == model(x).stride()
    assert copies_of(patched, x) == 0 < copies_of(model, x)


@pytest.mark.parametrize(
    ("start", "result"),
    [
        ("x.transpose(1, 2)", "self.reflecting(h)"),
        ("x.transpose(1, 2)[..., ::2]", "self.plain(h)"),
        ("x.transpose(1, 2)[0]", "self.plain(h)"),
        ("x.transpose(1, 2)[:0]", "self.plain(h)"),
        ("x.transpose(1, 2)", "self.image(h)"),
        ("x.transpose(1, 2)", "self.plain(h), h.sin(), self.biased(h)"),
    ],
)
def test_other_inputs_keep_their_results_and_strides(model_of, x, start, result):
    def run(model):
        found = step(model, x)
        return found, [each.stride() for each in found[0] if each.numel()]

    assert_keeps(run, model_of(result, start))


def test_a_wrong_input_gets_torchs_error(model_of, x):
    with pytest.raises(RuntimeError, match="to have 6 channels, but got 5"):
        hybridops.patch(model_of("self.plain(h)", "x.transpose(1, 2)"))(x[..., :5].contiguous())


def test_second_derivatives(model_of, x):
    def run(model):
        inputs = x.clone().requires_grad_(), model.plain.weight
        first = torch.autograd.grad(model(inputs[0]).sin().mean(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    assert_keeps(run, model_of("self.plain(h)"))


def test_autocast_inside_a_checkpoint(model_of, x):
    def run(model):
        with torch.autocast(DEVICE, torch.float16, cache_enabled=False):
            return step(model, x, call=lambda x: checkpoint(model, x, use_reentrant=False))

    assert_keeps(run, model_of("self.plain(h)"), calls=WARM, tolerance=0.02)


def test_a_compiler_makes_its_own_copy(model_of, x):
    assert_compiles_whole(model_of("self.plain(h), self.depthwise(h)"), x, None, atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_gradients", [True, False])
def test_routines_and_tapes_repeat_it(model_of, x, followed, monkeypatch, has_gradients):
    with torch.set_grad_enabled(has_gradients):
        model = model_of("self.plain(h), self.biased(h), self.depthwise(h)")
        patched = assert_routines_keep(model, x)
        assert followed
        monkeypatch.setattr(layout, "_transposed", None)
        step(patched, x)
