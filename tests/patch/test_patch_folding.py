"""How `patch` folds a BatchNorm in evaluation into the dense convolution before it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from hybridops._base.family import family_of
from hybridops._dispatch import dispatcher
from hybridops._ops.convolution import normalized, rules
from hybridops._ops.convolution.problem import ConvolutionProblem
from parity import DEVICE, WARM, assert_accurate, sample
from patching import Block, load, runs_as, stirred

pytestmark = pytest.mark.usefixtures("full_precision")
MAIN, SHORTCUT = "self.bn(self.conv(x))", "self.other(self.projection(x))"
# Statements on x, and the families of the kernels that they launch.
FOUND = {
    f"y = {MAIN}.relu()": "fold",
    f"y = F.relu({MAIN} + x, inplace=True)": "fold",
    f"y = {MAIN}; s = {SHORTCUT}; y += s; y = y.relu()": "fold fold",
    f"y = ({SHORTCUT} + {MAIN}).relu()": "fold fold",
    f"y = ({MAIN} + {SHORTCUT}.relu()).relu()": "fold fold",
    "y = self.bn(self.strided(x)).relu()": "fold",
    "h = self.conv(x); n = h.shape[1]; y = self.bn(h).relu() - n": "fold",
}
NEAR_MISSES = {
    "y = self.conv(x)": "",
    "y = self.conv(x).relu()": "",
    f"y = {MAIN}": "norm",
    f"y = F.silu({MAIN})": "norm",
    f"y = {MAIN} + {SHORTCUT}": "norm norm",
    f"y = F.max_pool2d({MAIN}.relu(), 2)": "pool",
    f"y = F.max_pool2d({MAIN} + {SHORTCUT}, 2)": "norm norm",
    f"y = ({MAIN} + x.contiguous().cos()).relu()": "norm",
    "h = self.conv(x); y = self.bn(h).relu() - h": "norm",
    "h = x.cos(); c = self.conv(h); h.add_(1); y = self.bn(c).relu()": "norm",
    "y = self.bn(self.conv(x.contiguous())).relu()": "norm",
    "y = self.bn(self.biased(x)).relu()": "norm",
    "y = self.bn(self.grouped(x)).relu()": "norm",
    "y = self.bn(self.reflecting(x)).relu()": "norm",
    "y = self.untracked(self.conv(x)).relu()": "norm",
}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.projection = (nn.Conv2d(8, 8, n, 1, n // 2, bias=False) for n in (3, 1))
        self.strided = nn.Conv2d(8, 8, (2, 3), (1, 2), (0, 3), (2, 1), bias=False)
        self.biased, self.grouped = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, groups=2, bias=False)
        self.reflecting = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect", bias=False)
        self.bn, self.other = nn.BatchNorm2d(8), nn.BatchNorm2d(8, eps=0.1)
        self.untracked = nn.BatchNorm2d(8, track_running_stats=False)


@pytest.fixture(autouse=True)
def _small_inference(monkeypatch):
    monkeypatch.setattr(rules, "_LEAST", 1)
    with torch.no_grad():
        yield


@pytest.fixture
def folding(monkeypatch):
    """Every route that can fold does. Without a GPU, other ops stand in for cuDNN's two."""

    def with_add(x, weight, residual, alpha, bias, *options):
        return (F.conv2d(x, weight, bias, *options) + alpha * residual).relu()

    monkeypatch.setattr(normalized, "_folds", lambda *_: True)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *e: F.conv2d(*e).relu())
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_add)


def trained(model):
    for each in stirred(model).modules():
        if getattr(each, "running_mean", None) is not None:
            each.running_mean.normal_(0, 0.3)
            each.running_var.uniform_(0.5, 2)
    return model.to(DEVICE).eval()


def pair_of(folder, text):
    body = "".join(f"    {line}\n" for line in (*text.split("; "), "return y"))
    source = f"import torch.nn.functional as F\ndef forward(self, x):\n{body}"
    model = trained(type("Model", (Layers,), {"forward": load(folder / "m.py", source).forward})())
    return hybridops.patch(copy.deepcopy(model)), model


def image(dtype=torch.float32):
    return sample((2, 8, 6, 6), dtype, "channels_last")


def families(launches):
    return " ".join(family_of(each.problem) for each in launches)


@pytest.mark.parametrize("text", FOUND | NEAR_MISSES)
def test_what_is_folded(kernels, folding, launches, tmp_path, text):
    (patched, model), x = pair_of(tmp_path, text), image()
    torch.testing.assert_close(patched(x), model(x), atol=1e-4, rtol=1e-4, check_stride=True)
    assert families(launches) == (FOUND | NEAR_MISSES)[text]


@pytest.mark.parametrize("text", FOUND | NEAR_MISSES)
def test_the_compositions(fusing_anywhere, tmp_path, text):
    patched, model = (each.cpu().double() for each in pair_of(tmp_path, text))
    x = image(torch.float64).cpu()
    with torch.inference_mode():
        torch.testing.assert_close(patched(x), model(x), check_stride=True)


@pytest.mark.triton_too
@pytest.mark.options(
    text=list(FOUND)[:3], dtype=[torch.float16, torch.bfloat16], casts=[False, True]
)
def test_in_16_bits(backend, folding, launches, tmp_path, case):
    patched, model = (each.to(case["dtype"]) for each in pair_of(tmp_path, case["text"]))
    x = image(case["dtype"])
    exact = copy.deepcopy(model).double()(x.double())
    with torch.autocast(DEVICE, case["dtype"], enabled=case["casts"]):
        ours, stock = (each.float()(x) if case["casts"] else each(x) for each in (patched, model))
    assert (ours.dtype, families(launches)) == (stock.dtype, FOUND[case["text"]])
    assert_accurate(ours, stock, exact)


def test_no_change_to_a_tensor_is_missed(dispatched, folding, tmp_path):
    (patched, model), x = pair_of(tmp_path, f"y = ({MAIN} + {SHORTCUT}).relu()"), image()
    for _ in range(WARM):
        patched(x)
    for name, values in model.state_dict().items():
        if values.is_floating_point() and name.startswith(("conv", "bn", "projection", "other")):
            patched.state_dict()[name].data.copy_(values.mul_(1.5))
            torch.testing.assert_close(patched(x), model(x), atol=1e-4, rtol=1e-4)


def test_the_norm_waits_for_one_that_writes_its_statistics(kernels, folding, tmp_path):
    first = "b = self.bn; h = F.batch_norm(x, b.running_mean, b.running_var, training=True)"
    (patched, model), x = pair_of(tmp_path, f"{first}; y = {MAIN}.relu() - h"), image()
    torch.testing.assert_close(patched(x), model(x), atol=1e-4, rtol=1e-4)


def test_gradients_and_hooks_prevent_it(kernels, folding, launches, tmp_path):
    (patched, _), x = pair_of(tmp_path, f"y = {MAIN}.relu()"), image()
    with torch.enable_grad():
        assert patched(x).requires_grad
    patched.conv.register_forward_hook(lambda *_: None)
    patched(x)
    assert families(launches) == "norm norm"


def test_a_refused_call_raises_as_in_pytorch(kernels, tmp_path):
    patched, _ = pair_of(tmp_path, "self.conv(x); y = x")
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        patched(sample((2, 4, 6, 6), layout="channels_last"))


def test_the_report_has_the_norm_of_a_shortcut(kernels):
    block = Block(projects=True)
    block.shortcut[0].bias = None
    patched = hybridops.patch(trained(block))
    assert runs_as(patched, image()) == ["batch_norm", "batch_norm add relu", "batch_norm relu"]


def routes():
    winners = dispatcher.winners().items()
    return [each.config.folded for problem, each in winners if type(problem) is ConvolutionProblem]


@pytest.mark.gpu
@pytest.mark.parametrize("drops_nan", [False, True])
def test_folding_wins_only_by_a_trial_that_has_nan(kernels, tuning, monkeypatch, drops_nan):
    def relu(*arguments, fused=torch.cudnn_convolution_relu):
        return fused(*arguments).nan_to_num_(0) if drops_nan else fused(*arguments)

    def slowly(*arguments, apart=normalized.apart, **ending):
        torch.cuda._sleep(1_000_000)
        return apart(*arguments, **ending)

    monkeypatch.setattr(torch, "cudnn_convolution_relu", relu)
    monkeypatch.setattr(normalized, "apart", slowly)
    model = trained(Block()).half()
    patched, x = hybridops.patch(copy.deepcopy(model)), image(torch.float16)
    x[0, 0, 0, 0] = torch.nan
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "0")
    patched(x)
    assert routes() == [False, False]
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "wait")
    torch.testing.assert_close(patched(x), model(x), atol=1e-2, rtol=1e-2, equal_nan=True)
    assert routes() == [not drops_nan, True]
