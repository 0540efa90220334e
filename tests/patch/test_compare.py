"""`hybridops.compare`."""

import copy
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import hybridops
from hybridops._compare import function, measure
from hybridops._compare.result import Measurement
from parity import DEVICE, run_python, sample


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(measure, "_SECONDS", 0)


class Net(nn.Module):
    def __init__(self, wrap=lambda y: y, dropout=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.dropout, self.wrap = nn.Dropout(dropout), wrap
        self.to(DEVICE)

    def forward(self, x, shift=0.0):
        return self.wrap(self.dropout(torch.relu(self.norm(self.conv(x)))) + shift)


def image():
    return sample((2, 4, 6, 6))


def test_it_measures_both_models(backend, launches):
    with torch.autocast(DEVICE, torch.bfloat16):
        found = hybridops.compare(Net(), image(), shift=1.0)
    assert {getattr(each.problem, "direction", "forward") for each in launches} == {
        "forward",
        "backward",
    }
    for each in (found.stock, found.patched):
        assert 1e-4 < each.output_error < 2e-2
        assert 1e-4 < each.gradient_error < 0.3
        assert each.wall_ms > 0
        assert all(
            e > 0 if DEVICE == "cuda" else e is None for e in (each.device_ms, each.peak_mib)
        )
    assert repr(found) == str(found)
    assert f"{found.speedup:.2f} times as fast" in str(found)
    assert "gradients" in str(found)
    assert not found.notes or DEVICE == "cuda"


def test_a_wrong_patch_would_show(monkeypatch):
    def spoil(model):
        model.norm.eps = 1.0
        return model

    monkeypatch.setattr(function, "patch", spoil)
    found = hybridops.compare(Net(), image())
    assert found.stock.output_error < 1e-2 < found.patched.output_error
    assert found.stock.gradient_error < 5e-2 < found.patched.gradient_error


@pytest.mark.parametrize("is_patched", [False, True])
def test_it_leaves_everything_as_it_was(kernels, is_patched):
    class Restless(Net):
        def forward(self, x, history):
            history.append(random.random() + np.random.rand())
            self.conv.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x.mul_(2))

    def state():
        gradients = [each.grad for each in model.parameters()]
        tensors = model.state_dict(), gradients, x, torch.get_rng_state()
        on_gpu = torch.cuda.get_rng_state_all() if DEVICE == "cuda" else []
        others = random.getstate(), np.random.get_state()[2], history, [*map(type, model.modules())]
        return copy.deepcopy((tensors, on_gpu)), copy.deepcopy(others)

    model, x, history = Restless(dropout=0.5), image(), []
    model = hybridops.patch(model) if is_patched else model
    model.norm.weight.grad = torch.ones_like(model.norm.weight)
    tensors, others = state()
    found = hybridops.compare(model, x, history)
    torch.testing.assert_close(state()[0], tensors, rtol=0, atol=0)
    assert state()[1] == others
    assert "draws random numbers" in found.notes[0]


@dataclasses.dataclass(slots=True)
class Output:
    sample: torch.Tensor
    label: str = "text"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (None, [y, y.argmax()]),
        lambda y: {"logits": y, "loss": y.square().mean()},
        Output,
        lambda y: types.SimpleNamespace(distribution=types.SimpleNamespace(mean=y)),
    ],
)
def test_it_finds_the_tensors_in_any_output(wrap):
    found = hybridops.compare(Net(wrap).bfloat16(), image().bfloat16())
    assert 0 < found.patched.output_error < 2e-2
    assert found.patched.gradient_error > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_is_no_backward(mode):
    model = Net().eval()
    with mode():
        found = hybridops.compare(model, image())
    assert found.patched.gradient_error is None
    assert "gradients" not in str(found)
    assert not any("backward" in each.name for each in found.remaining)


def test_outputs_that_cannot_be_compared_get_a_note():
    found = hybridops.compare(Net(lambda y: y.argmax()), image())
    assert found.patched.output_error is None
    assert "no floating tensors" in found.notes[0]


def test_a_float32_run_that_does_not_fit_costs_only_the_errors():
    def narrow_only(y):
        if y.dtype == torch.float32:
            raise torch.OutOfMemoryError
        return y

    found = hybridops.compare(Net(narrow_only).bfloat16(), image().bfloat16())
    assert found.stock.output_error is None
    assert "out of memory" in found.notes[0]


def test_it_tells_why_an_op_is_left_and_what_to_try(monkeypatch):
    def advice_for(part):
        found = hybridops.compare(model, image())
        return {f"{e.reason} {e.advice}" for e in found.remaining if part in e.name}.pop()

    monkeypatch.setattr(function, "_LISTED", 99)
    model = Net()
    assert "torch.autocast" in advice_for("conv")
    with hybridops.use_backend("torch"):
        assert "At norm, the backend is torch" in advice_for("batch_norm")


SWITCHES = """
import torch, hybridops
b = torch.backends
{setting}
b.cudnn.benchmark = b.cudnn.deterministic = True
seen, device = [], "cuda" if torch.cuda.is_available() else "cpu"

def state():
    leaves = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul
    return [each.fp32_precision for each in leaves], b.cudnn.benchmark, b.cudnn.deterministic

class Model(torch.nn.Sequential):
    def forward(self, x):
        {inside}
        seen.append(state())
        return super().forward(x)

model, before = Model(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).to(device), state()
found = hybridops.compare(model, torch.randn(2, 3, 8, 8, device=device))
assert found.stock.output_error < 0.01 and seen[0][0] == ["ieee"] * 4 and state() == before
b.fp32_precision = "ieee"
assert {later}
"""


@pytest.mark.parametrize(
    ("setting", "inside", "later"),
    [
        ("b.fp32_precision = 'tf32'", "pass", "b.cuda.matmul.fp32_precision == 'ieee'"),
        ("b.cudnn.conv.fp32_precision = 'ieee'", "pass", "b.cudnn.conv.fp32_precision == 'ieee'"),
        ("", "b.cudnn.allow_tf32", "b.cudnn.allow_tf32"),
    ],
)
def test_either_interface_to_tf32(kernels, setting, inside, later):
    run_python(SWITCHES.format(setting=setting, inside=inside, later=later))


def test_the_switches_of_tf32_are_put_back():
    torch.set_float32_matmul_precision("high")
    try:
        model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).to(DEVICE)
        found = hybridops.compare(model, sample((64, 64)))
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert DEVICE == "cpu" or found.stock.output_error > 1e-5


def test_a_librarys_model_with_its_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 8), device=DEVICE)
    found = hybridops.compare(model.to(DEVICE, torch.bfloat16), tokens, labels=tokens)
    assert 0 < found.patched.output_error < 0.05
    assert 0 < found.patched.gradient_error < 0.05


def test_the_pace_and_the_time_of_kernels_that_overlap():
    assert [Measurement(None, None, 10, ms, 0).pace for ms in (9, 5)] == ["GPU", "host"]
    assert measure._covered([(2, 6), (0, 3), (4, 5), (8, 9)]) == 7


def test_what_it_refuses():
    with pytest.raises(TypeError, match="pass one of its modules"):
        hybridops.compare(types.SimpleNamespace(unet=Net()), image())
    with pytest.raises(RuntimeError, match="lazy layers"):
        hybridops.compare(nn.LazyLinear(3), image())


@pytest.mark.parametrize("kind", ["closure", "arguments", "method"])
def test_a_training_step_of_the_users(programs, kind):
    def step(model, optimizer, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(x).float().sin().mean()
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        return loss

    class Trainer:
        def step(self, x):
            return step(self.model, self.optimizer, x)

    trainer = Trainer()
    model = trainer.model = Net()
    optimizer = trainer.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    before = copy.deepcopy(model.state_dict())
    found = {
        "closure": lambda: hybridops.compare(lambda x: step(model, optimizer, x), image()),
        "arguments": lambda: hybridops.compare(step, model, optimizer, image()),
        "method": lambda: hybridops.compare(trainer.step, image()),
    }[kind]()
    assert 1e-4 < found.stock.gradient_error < 0.5
    assert 1e-4 < found.patched.gradient_error < 3 * found.stock.gradient_error
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert programs
    assert not optimizer.state


def test_a_method_of_a_model_in_16_bits(programs):
    model = Net().bfloat16().eval()
    with torch.no_grad():
        found = hybridops.compare(model.forward, image().bfloat16())
    assert 0 < found.patched.output_error < 2e-2
    assert model.conv.weight.dtype == torch.bfloat16
    assert programs


def test_torch_compile_beside_them(programs, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    found = hybridops.compare(Net(), image(), with_compile=True)
    assert found.compiled.output_error < 1e-2
    assert found.compiled.first_ms > 0
    assert "compiled" in str(found)
    assert hybridops.compare(Net(), image()).compiled is None


def test_when_the_first_steps_have_paid_off():
    assert function._paid_off_after([1010, 10, 10], wall=6, stock=10) == 253
    assert function._paid_off_after([1010, 10, 10], wall=11, stock=10) is None
