"""What training loops do to a model between and during its steps, by the public interface."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import hybridops
from parity import DEVICE, sample

pytestmark = pytest.mark.usefixtures("kernels", "full_precision")


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.act, self.drop, self.out = nn.LeakyReLU(), nn.Dropout(0.0), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.out(self.drop(self.act(self.norm(self.conv(x))))) + x


SCHEDULES = {
    "float64": lambda model, value: setattr(model.drop, "p", np.array([value])[0]),
    "float32": lambda model, value: setattr(model.drop, "p", np.float32(value)),
    "subclass": lambda model, value: setattr(model.drop, "p", Rate(value)),
    "momentum": lambda model, value: setattr(model.norm, "momentum", np.float64(value + 0.1)),
    "slope": lambda model, value: setattr(model.act, "negative_slope", np.float64(value)),
}


class Rate(float):
    pass


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_attribute_that_is_scheduled(host_runtime, schedule):
    def run(model):
        torch.manual_seed(1)
        found = []
        for value in [0.0] * 12 + [0.5] * 4:
            SCHEDULES[schedule](model, value)
            found.append(model(sample((2, 4, 4, 4))).detach())
        return found, model.state_dict()

    model = Dropping().to(DEVICE)
    patched = hybridops.patch(copy.deepcopy(model))
    torch.testing.assert_close(run(patched), run(model), atol=1e-3, rtol=1e-3)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.widen = (nn.Conv2d(*n, 1, bias=False) for n in ((256, 8), (8, 256)))
        self.first, self.last = nn.BatchNorm2d(8), nn.BatchNorm2d(256)

    def forward(self, x):
        return self.last(self.widen(self.first(self.narrow(x)).tanh())) + x


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.BatchNorm2d(256), nn.Parameter(torch.rand(32, 256, 1, 1))

    def forward(self, x):
        means = x.mean((2, 3), keepdim=True)
        return x * self.gate + self.norm(means)


@pytest.mark.parametrize("kind", [Bottleneck, Excited])
def test_an_optimizer_that_steps_inside_backward(fusing_anywhere, monkeypatch, kind):
    def step(parameter):
        parameter.detach().mul_(-3)

    def gradient(model):
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(step)
        y = model(leaf := x.detach().requires_grad_())
        y.backward(incoming)
        return leaf.grad.float()

    if DEVICE == "cpu":  # the interpreter would take minutes
        monkeypatch.setenv("HYBRIDOPS_BACKEND", "auto")
    x, incoming = (sample((32, 256, 32, 32), torch.bfloat16, "channels_last") for _ in range(2))
    model = kind().to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    found, due = gradient(hybridops.patch(copy.deepcopy(model))), gradient(model)
    assert (found - due).norm() < 0.01 * due.norm()


@pytest.mark.parametrize("patched_first", [True, False])
def test_the_checkpointing_of_transformers_stays_on(patched_first):
    transformers = pytest.importorskip("transformers")

    def kept(model):
        ids, sizes = torch.arange(12, device=DEVICE).view(2, 6), []
        noting = torch.autograd.graph.saved_tensors_hooks
        with noting(lambda each: sizes.append(each.numel()) or each, lambda each: each):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        return sum(sizes), torch.autograd.grad(loss, list(model.parameters()))

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=64, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    (hybridops.patch(twin) if patched_first else twin).gradient_checkpointing_enable()
    (found, gradients), (due, expected) = kept(hybridops.patch(twin)), kept(model)
    assert found <= 1.1 * due
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)
