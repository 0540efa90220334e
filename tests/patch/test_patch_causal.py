"""`patch` on a convolution that a slice makes causal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parity import DEVICE, sample
from patching import assert_patch_keeps, runs_as

pytestmark = pytest.mark.usefixtures("full_precision")


def by_module(self, x):
    length = x.shape[-1]
    return self.act(self.conv(x)[..., :length])


def by_function(self, x):
    y = F.conv1d(x, weight=self.conv.weight, bias=self.conv.bias, padding=3, groups=6)
    y = y[:, :, : x.shape[2]]
    return F.silu(y)


def transposed(self, x):
    x = x.mT.contiguous()
    return F.silu(self.conv(x.transpose(1, 2))[:, :, : x.size(1)]).view(-1)


def from_the_end(self, x):
    return self.act(self.conv(x))[..., :-3]


def shorter(self, x):
    return self.act(self.conv(x)[..., :5])


def of_channels(self, x):
    return self.act(self.conv(x)[:, :9])


def to_no_end(self, x):
    end = None
    return self.act(self.conv(x)[..., :end])


def read_twice(self, x):
    y = self.conv(x)
    return self.act(y[..., :9]), y


def changed_through_the_slice(self, x):
    y = self.conv(x)
    part = y[..., :9]
    part *= 2
    return y


def cut_twice(self, x):
    return self.conv(x)[..., :-3][..., :-3]


def model_with(forward):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.conv, model.act = nn.Conv1d(6, 6, 4, padding=3, groups=6), nn.SiLU()
    return model.to(DEVICE)


@pytest.mark.parametrize(
    ("forward", "fused"),
    [
        *((each, " cut silu") for each in (by_module, by_function, transposed)),
        (from_the_end, " silu cut"),
        (cut_twice, " cut"),
        *((each, "") for each in (shorter, of_channels, to_no_end)),
        *((each, "") for each in (read_twice, changed_through_the_slice)),
    ],
)
def test_only_a_causal_cut_is_absorbed(backend, forward, fused):
    x = sample((2, 6, 9))
    patched = assert_patch_keeps(model_with(forward), x, rtol=1e-4, atol=1e-4)
    assert runs_as(patched, x) == [f"depthwise_conv1d{fused}"]


def test_it_compiles_whole(backend):
    model, x = model_with(by_module), sample((2, 6, 9))
    patched = assert_patch_keeps(model, x, rtol=1e-4, atol=1e-4)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), model(x))
