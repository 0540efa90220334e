"""What training loops do to a model between and during its steps, by the public interface."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import hybridops
from parity import DEVICE, sample
from routines import CALLS, Small, assert_as_stock, image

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
    assert max(each.source.count("product") + each.source.count("mm_(") for each in programs) >= 7
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


def test_a_whole_run_with_clipping_an_average_evaluation_and_a_resume(programs):
    def parts_for(model):
        ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=ema, use_buffers=True)
        return model, average.eval(), torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def epoch(model, average, optimizer):
        for count in (*[4] * CALLS, 3):
            optimizer.zero_grad()
            (loss := model(image(count)).sin().mean()).backward()
            yield loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            average.update_parameters(model)
        with torch.no_grad():
            yield [average(image(5)) for _ in range(CALLS)]

    def run(model):
        fresh = copy.deepcopy(model)
        yield from epoch(*(parts := parts_for(model)))
        torch.save([each.state_dict() for each in parts], file := io.BytesIO())
        states = torch.load(io.BytesIO(file.getvalue()))
        for part, state in zip(parts := parts_for(fresh), states, strict=True):
            part.load_state_dict(state)
        yield from epoch(*parts)
        yield [each.state_dict() for each in parts[:2]]

    assert_as_stock(run, lambda: Small(nn.functional.dropout))
    assert len(programs) >= 4 * CALLS


@pytest.mark.parametrize("name", ["mamba", "lfm2"])
def test_a_causal_convolution_of_transformers_runs_on_our_kernel(programs, name):
    def make():
        sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1}
        return transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(name, **sizes, **options, initializer_range=0.5)
        )

    def routine(model):
        tokens = torch.randint(20, (2, 6), device=DEVICE)
        model(tokens, use_cache=False).last_hidden_state.sin().sum().backward()
        reports.append(hybridops.patch_report(model, tokens, use_cache=False))
        yield [each.grad / each.grad.norm() for each in model.parameters()]

    transformers, reports = pytest.importorskip("transformers"), []
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
    options = {"state_size": 4} if name == "mamba" else heads | {"layer_types": ["conv"]}
    assert_as_stock(routine, make)
    assert "depthwise_conv1d" in {each.op for each in reports[0].sites}
