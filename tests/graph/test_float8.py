"""Casts to float8 in a graph, and models that torchao has converted."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from compiling import FREE, assert_near, calls_in, compiled, shown, step
from parity import DEVICE

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.skipif(
        DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs float8"
    ),
]


def work_in(text):
    return [each for each in calls_in(text) if each not in FREE]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_bfloat16_gets_torchs_bits(dtype):
    def quantized(x):
        y = x.float().clamp(-most, most).to(dtype)
        return y, y.T.contiguous()

    most = torch.finfo(dtype).max
    x = torch.arange(1 << 16, device=DEVICE).short().view(torch.bfloat16).view(256, 256)
    with shown() as graphs:
        found = compiled(quantized)(x)
    for ours, due in zip(found, quantized(x), strict=True):
        assert ours.stride() == due.stride()
        torch.testing.assert_close(ours.float(), due.float(), atol=0, rtol=0, equal_nan=True)
    assert set(work_in(graphs["forward, fused"])) == {"fused", "reinterpret"}


def test_a_cast_that_may_overflow_stays_torchs():
    x = torch.tensor([1.0, 470, 1e9], device=DEVICE)
    found = compiled(lambda x: (x * 2).to(torch.float8_e4m3fn))(x)
    due = (x * 2).to(torch.float8_e4m3fn)
    assert torch.equal(found.view(torch.uint8), due.view(torch.uint8))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(32), nn.Linear(64, 32)
        self.gate, self.up = nn.Linear(32, 64, bias=False), nn.Linear(32, 64, bias=False)
        self.to(DEVICE, torch.bfloat16)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def tokens():
    return torch.randn(2, 16, 32, device=DEVICE, dtype=torch.bfloat16)


def test_torchaos_training():
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig(emulate=DEVICE == "cpu")
    model = float8.convert_to_float8_training(Block(), config=config)
    given, twin = [tokens().requires_grad_()], copy.deepcopy(model)
    with shown() as graphs:
        found = step(compiled(model), given, model)
    assert_near(found, step(twin, given, twin), 0.05)
    work = {*work_in(graphs["forward, fused"]), *work_in(graphs["backward, fused"])}
    assert not work & {"clamp", "reciprocal", "max"}
    assert DEVICE == "cpu" or work == {"fused", "reinterpret", "_scaled_mm"}


@torch.no_grad()
def test_torchaos_quantised_weights(programs, monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)
    scales = ao.PerRow() if DEVICE == "cuda" else ao.PerTensor()
    dynamic = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=scales, set_inductor_config=False
    )
    ao.quantize_(model := Block(), dynamic)
    for _ in range(2):
        due = hybridops.unpatch(model)(x := tokens())
        with shown() as graphs:
            assert_near(hybridops.patch(model)(x), due, 0.03)
        assert set(work_in(graphs["forward, fused"])) == {"fused", "reinterpret", "_scaled_mm"}
        model.up.weight.scale.mul_(2)
    assert len(programs) == 2
