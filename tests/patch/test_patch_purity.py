"""While an op waits, no code runs that could tell. These are in float64, on PyTorch's ops."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import hybridops
from patching import Between, Rows, assert_patch_keeps, fuses, load, step, stirred

pytestmark = pytest.mark.usefixtures("fusing_anywhere")


class Counting(nn.Module):
    """A parametrisation whose result tells how often it has run, and draws a random number."""

    def __init__(self):
        super().__init__()
        self.register_buffer("runs", torch.zeros(()))

    def forward(self, weight):
        return weight * (self.runs.add_(1).cos() + 2 + torch.rand(()))


class Halving:
    """Whatever is done with it halves its tensor."""

    def __init__(self, tensor):
        self.tensor = tensor

    def _halve(self, *_):
        self.tensor.mul_(0.5)
        return 1

    __mul__ = __radd__ = __getitem__ = __len__ = __neg__ = __lt__ = __index__ = __hash__ = _halve
    __contains__ = __getattr__ = __setitem__ = append = _halve

    def __iter__(self):
        try:
            for _ in range(2):
                yield self._halve()
        finally:
            self._halve()

    def __format__(self, _):
        return str(self._halve())


class Meddling(Between):
    def __init__(self):
        super().__init__()
        self.wavering = nn.ModuleList([nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)])
        for each in self.wavering:
            parametrize.register_parametrization(each, "weight", Counting())
        self.linear, self.held, self.rows = nn.Linear(4, 4), None, Rows()

    @property
    def halved(self):
        return self.held.mul_(0.5)

    @property
    def spread(self):
        return self.bn.running_var.sqrt()[:, None, None]


HEAD = """\
import contextlib
import torch
import torch.nn.functional as F
from test_patch_purity import Halving
def forward(self, a):
"""


def model_of(folder, body, name="written"):
    text = HEAD + "".join(f"    {line}\n" for line in body)
    forward = load(folder / f"{name}.py", text).forward
    return stirred(type("Model", (Meddling,), {"forward": forward})()).double(), text


def data():
    return torch.randn(3, 4, 6, 6, dtype=torch.float64)


SETTING_UP = "self.held, h, var = a, Halving(a), self.bn.running_var.detach()[None]"
IMPURE = [
    *("z = self.halved", "z = self.spread", "z = getattr(self, 'halved')"),
    *("z = hasattr(self, 'halved')", "z = h.anything", "z = h * 2", "z = a + h", "z = -h"),
    *("z = h[0]", "z = [1, 2][h]", "z = [1, 2][:h]", "z = len(h)", "z = h < 1", "z = 1 in h"),
    *("z = not h", "z = h and 1", "z = 1 if h else 2", "if h: pass", "z = [*h]", "z = {h: 1}"),
    *("z = f'{h}'", "z = [1 for _ in h]", "for _ in h: pass", "for _, _ in [h]: pass"),
    *("z = self.bn.running_mean * 2", "z = var ** 0.5", "z = self.linear(var)", "z = var + var"),
    *("z = self.bn.num_batches_tracked + 0", "z = 1 if self.bn.num_batches_tracked else 2"),
    *("z = self.wavering[2](a)", "z = self.wavering[0].weight", "z = F.relu(*[a], h and False)"),
    *("z = a.mul_(0.5)", "z = a[0].floor_()", "z = torch.neg(a, out=a)", "z = var.rsqrt()"),
    *("z, _ = h", "z = self.relu_(a)", "z = max(h)", "z = {}; z[h] = 1", "z = []; z.insert(h, 1)"),
    *("h[0] = 1", "h.append(1)", "z = []; z.insert(*h)", "z = {0: h}; z[0] *= 2"),
    *("z = len(list(zip(self.layers, h)))", "for _, (_, _) in enumerate([h]): pass"),
]
PURE = [
    *("z = self.conv.weight * 2", "z = a[:, :2] / -a.shape[0]", "z = self.layers[0].eps < 1"),
    *("z = len(self.layers) > 1 and not self.training", "z = getattr(self, 'absent', 1)"),
    *("z = self.conv(a)", "z = self.other.running_var ** 0.5", "for z in self.layers: pass"),
    "for z, (_, _) in enumerate(list(zip(self.layers, self.tail))): pass",
    *("for z, _ in enumerate(self.layers): pass", "z, _ = torch.chunk(a, 2, dim=1)"),
    *("z = a.new_empty(y.shape).bernoulli_(0.5).div_(2)", "z = self.relu(a).reshape(-1).rsqrt()"),
    *(
        "assert y.ndim == 4, f'{a.ndim}'",
        "z = {}; z['a'] = a",
        "z = []; z.append(a); z.insert(0, a)",
    ),
]


@pytest.mark.parametrize("line", IMPURE + PURE)
@torch.no_grad()
def test_between_a_norm_and_its_activation(tmp_path, line):
    ending = "return self.relu(y), [each for each in [z] if torch.is_tensor(each)]"
    body = SETTING_UP, "z = 0", "y = self.bn(a)", line, ending
    if "1 if" in line:
        body = *body[:-1], "return self.relu(y) * z"
    patched = assert_patch_keeps(model_of(tmp_path, body)[0], data())
    assert fuses(patched, data())["bn"] == ("relu" if line in PURE else "")


@pytest.mark.parametrize("leaving", ["pass", "break", "continue", "return total"])
@pytest.mark.parametrize("loop", ["_ in Halving(a)", "_, _ in enumerate(Halving(a))"])
@torch.no_grad()
def test_an_iterator_that_changes_the_input(tmp_path, loop, leaving):
    body = "total = a * 0", f"for {loop}:", "    total = self.gn(a) + total", f"    {leaving}"
    assert_patch_keeps(model_of(tmp_path, (*body, "return total"))[0], data())


def test_an_error_loses_no_statistic(tmp_path):
    body = "y = self.bn(a)", "z = self.conv(a[:, :1])", "return self.relu(y)"
    model, x = model_of(tmp_path, body)[0], data()
    patched = hybridops.patch(copy.deepcopy(model))
    for each in (model, patched):
        with pytest.raises(RuntimeError, match="channels"):
            each(x)
    assert patched.bn.num_batches_tracked == 1
    torch.testing.assert_close(patched.state_dict(), model.state_dict())


@pytest.mark.parametrize("changed", ["input", "residual", "weight"])
@torch.no_grad()
def test_a_change_that_the_rule_misses_is_an_error(tmp_path, changed):
    def meddling(self, name):
        if name == "relu":
            {"input": x, "residual": self.held, "weight": self.bn.weight}[changed].mul_(2)
        return nn.Module.__getattr__(self, name)

    model, x = model_of(tmp_path, ("y = self.bn(a) + self.held", "return self.relu(y)"))[0], data()
    type(model).__getattr__, model.held = meddling, data()
    with pytest.raises(RuntimeError, match=r"batch_norm at written\.py:6 .* changed in place"):
        hybridops.patch(model)(x)


def test_a_convolution_with_arithmetic_of_its_own():
    class Doubling(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

    model, x = nn.Sequential(Doubling(4, 4, 3, groups=4), nn.SiLU()), torch.randn(2, 4, 6)
    assert fuses(assert_patch_keeps(model, x), x) == {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: parametrizations.spectral_norm(nn.Conv1d(4, 4, 3, groups=4)),
        lambda: parametrize.register_parametrization(
            nn.Conv1d(4, 4, 3, groups=4), "bias", Counting()
        ),
        lambda: parametrize.register_parametrization(nn.BatchNorm1d(4), "weight", Counting()),
        lambda: parametrize.register_parametrization(nn.GroupNorm(2, 4), "bias", Counting()),
    ],
)
@pytest.mark.parametrize("batch", [3, 0], ids=["fused", "declined"])
def test_a_parametrised_tensor_is_read_once(make, batch):
    x = torch.randn(batch, 4, 6, dtype=torch.float64)
    patched = assert_patch_keeps(nn.Sequential(make(), nn.SiLU()).double(), x, equal_nan=True)
    assert fuses(patched, x) == ({"0": "silu"} if batch else {})


def outcome(model, x):
    with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
        return step(model, x)
    return "refused"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.BatchNorm1d(4, momentum=torch.tensor(0.3)), (2, 4, 3)),
        (lambda: nn.BatchNorm1d(4, eps=torch.tensor(0.3)), (2, 4, 3)),
        (lambda: nn.BatchNorm1d(4, eps=0).eval(), (2, 4, 3)),
        (lambda: nn.BatchNorm1d(4).double(), (2, 4, 3)),
        (lambda: nn.BatchNorm1d(0), (2, 0, 3)),
        (lambda: nn.GroupNorm(2, 4, eps=torch.tensor(0.3)), (2, 4, 3)),
        (lambda: nn.GroupNorm(torch.tensor(2), 4), (2, 4, 3)),
        (lambda: nn.GroupNorm(1, 0, affine=False), (1, 0, 2)),
        (lambda: nn.GroupNorm(1, 2, affine=False), (1, 2, 0)),
        (lambda: nn.Conv1d(4, 4, 3, groups=4), (4, 5)),
        (lambda: nn.Conv1d(4, 4, 3, groups=4), (2, 4, 2)),
        (lambda: nn.Conv1d(4, 4, 3, groups=4).half(), (2, 4, 5)),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.MaxPool2d(1, 2**16)), (2, 4, 3, 3)),
    ],
)
def test_torch_decides_what_is_an_error(layer, shape):
    model, x = nn.Sequential(layer(), nn.ReLU()), torch.randn(shape)
    ours, stock = (outcome(each, x) for each in (hybridops.patch(copy.deepcopy(model)), model))
    assert (ours == "refused") == (stock == "refused")
    if stock != "refused":
        torch.testing.assert_close(ours, stock)


def test_a_function_that_another_library_replaces(monkeypatch):
    model, stock = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()).double(), F.silu
    monkeypatch.setattr(F, "silu", lambda x, inplace: 2 * stock(x))
    assert fuses(assert_patch_keeps(model, data()), data()) == {"0": ""}
