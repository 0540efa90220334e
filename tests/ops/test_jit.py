"""The ops and the modules under torch.jit.trace, where a tensor's sizes are tensors."""

import io

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hybridops
from contract import BLOCKS, OPS, Call, gradient_for, over
from hybridops.compat import causal_conv1d
from parity import DEVICE, sample

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore:`torch.jit"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.usefixtures("kernels", "full_precision"),
]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def reloaded(traced):
    file = io.BytesIO()
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def step(model, x):
    torch.manual_seed(1)
    outputs = tree_leaves(model(x := x.detach().requires_grad_()))
    roots = [each for each in outputs if each.requires_grad]
    return outputs, torch.autograd.grad(roots, x, list(map(gradient_for, roots)))


@over(OPS + BLOCKS[:2])
@pytest.mark.parametrize(
    ("layout", "setting"), [("contiguous", None), ("channels_last", None), ("contiguous", "torch")]
)
def test_every_op_and_block(monkeypatch, sample, layout, setting):
    if setting:
        monkeypatch.setenv("HYBRIDOPS_BACKEND", setting)
    call, fresh = (Call(sample, change=torch.detach, layout=layout) for _ in range(2))
    model = call.ours if isinstance(call.ours, torch.nn.Module) else Calling(call.ours)
    traced = reloaded(torch.jit.trace(model, call.x.detach().requires_grad_()))
    x = torch.randn_like(call.x)
    torch.testing.assert_close(step(traced, x), step(fresh.ours, x), **CLOSE)
    assert ("hybridops::" in str(traced.inlined_graph)) == (setting != "torch")


def test_the_vae():
    model, inputs = hybridops.nn.VAE(12, 8, 4).to(DEVICE), (sample((5, 12)), sample((5, 4)))
    traced = torch.jit.trace(model, inputs)
    torch.testing.assert_close(traced(*inputs), model(*inputs), **CLOSE)
    assert "hybridops::bernoulli" in str(traced.inlined_graph)


WITH_SIZES = {
    "layer_norm": lambda x: hybridops.layer_norm(x, x.shape[-2:]),
    "rms_norm": lambda x: hybridops.rms_norm(x, x.size(-1)),
    "group_norm": lambda x: hybridops.group_norm(x, x.shape[1] // 4),
    "pool": lambda x: hybridops.batch_norm_max_pool2d(
        x, None, None, training=True, kernel_size=x.shape[2:], stride=x.shape[2] // 2
    ),
    "upsample": lambda x: hybridops.upsample_nearest(x, 8 // x.shape[2]),
    "depthwise2d": lambda x: hybridops.depthwise_conv2d(
        x, w := x[0, :, :3, :3], padding=w.shape[1] // 2
    ),
    "depthwise": lambda x: hybridops.depthwise_conv1d(
        x.flatten(2), w := x[0, :, 0, :3], padding=w.shape[1] // 2
    ),
    "scale_shift": lambda x: hybridops.scale_shift(x, x.shape[-1] ** -0.5, x.shape[0]),
}


@pytest.mark.parametrize("name", WITH_SIZES)
def test_a_size_as_an_argument(name):
    traced, x = torch.jit.trace(WITH_SIZES[name], sample((2, 8, 4, 6))), sample((2, 8, 4, 6))
    torch.testing.assert_close(step(traced, x), step(WITH_SIZES[name], x), **CLOSE)
    assert "hybridops::" in str(traced.graph)


MODULES = {
    "BatchNorm2d": (8,),
    "InstanceNorm2d": (8,),
    "SyncBatchNorm": (8,),
    "GroupNorm": (2, 8),
    "LayerNorm": (6,),
    "RMSNorm": (6,),
    "DepthwiseConv2d": (8, 3),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("training", [True, False])
def test_a_module_serves_another_batch(launches, name, training):
    module = getattr(hybridops.nn, name)(*MODULES[name], activation="relu")
    traced = torch.jit.trace(module.to(DEVICE).train(training), sample((2, 8, 4, 6)))
    x = sample((3, 8, 4, 6))
    expected = step(module, x)
    launches.clear()
    torch.testing.assert_close(step(traced, x), expected, **CLOSE)
    assert launches


CAUSAL = {
    "whole": lambda x, w: causal_conv1d.causal_conv1d_fn(x, w, activation="silu"),
    "states": lambda x, w: causal_conv1d.causal_conv1d_fn(x, w, None, None, x[..., :2], True),
    "update": lambda x, w: causal_conv1d.causal_conv1d_update(x[..., 0], x.detach().clone(), w),
    "varlen": lambda x, w: causal_conv1d.causal_conv1d_varlen_states(
        x[0], torch.tensor([0, 3, 8], device=DEVICE), w.shape[1] - 1
    ),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_the_causal_convolutions(launches, name):
    def inputs():
        return sample((2, 8, 6)).requires_grad_(), sample((8, 3)).requires_grad_()

    traced, given = torch.jit.trace(CAUSAL[name], inputs()), inputs()
    expected = CAUSAL[name](*given)
    launches.clear()
    torch.testing.assert_close(traced(*given), expected, **CLOSE)
    assert launches
