"""What training loops do to a model between and during its steps, by the public interface."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import hybridops
from parity import DEVICE, sample
from routines import CALLS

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
def test_an_attribute_that_is_scheduled(programs, schedule):
    def run(model):
        torch.manual_seed(1)
        found = []
        for value in [0.0] * CALLS + [0.5] * 2:
            SCHEDULES[schedule](model, value)
            found.append(model(sample((2, 4, 4, 4))).detach())
        return found, model.state_dict()

    model = Dropping().to(DEVICE)
    patched = hybridops.patch(copy.deepcopy(model))
    torch.testing.assert_close(run(patched), run(model), atol=1e-3, rtol=1e-3)
    assert programs


@pytest.mark.parametrize("patched_first", [True, False])
def test_the_checkpointing_of_transformers_stays_on(programs, patched_first):
    transformers = pytest.importorskip("transformers")

    def kept(model):
        ids, sizes = torch.arange(12, device=DEVICE).view(2, 6), []
        noting = torch.autograd.graph.saved_tensors_hooks
        with noting(lambda each: sizes.append(each.numel()) or each, lambda each: each):
            loss = model(input_ids=ids, use_cache=False).logits.mean()
        return sum(sizes), torch.autograd.grad(loss, list(model.parameters()))

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=64, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    (hybridops.patch(twin) if patched_first else twin).gradient_checkpointing_enable()
    (found, gradients), (due, expected) = kept(hybridops.patch(twin)), kept(model)
    assert found <= 1.1 * due
    assert programs
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)
