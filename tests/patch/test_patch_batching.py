"""A routine does the arithmetic on its module's own small tensors first, in batches."""

import pytest
import torch
from torch import nn

from parity import DEVICE, sample
from patching import assert_routines_keep, load, ops_of

SOURCE = """\
import torch
import torch.nn.functional as F
from torch import nn
class Frozen(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.conv, self.bn, self.eps = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), eps
        for name in ("weight", "bias", "mean", "var"):
            self.register_buffer(name, torch.rand(4) + 0.5)
        self.table = nn.Embedding(2, 2, max_norm=0.5).requires_grad_(False)
        self.register_buffer("rows", torch.tensor([0, 1]))
    def forward(self, x):
        mean, var = self.mean.reshape(1, -1, 1, 1), self.var[None, :, None, None]
        {}
        scale = self.weight.view(1, -1, 1, 1) * (var + self.eps).rsqrt()
        shift = self.bias.view(1, -1, 1, 1) - mean * scale
        return (self.conv(x) * scale + shift).tanh()
"""


def layers_of(folder, statement="pass", eps=(0.1, 0.1, 0.1)):
    layer = load(folder / "frozen.py", SOURCE.format(statement)).Frozen
    return nn.Sequential(*map(layer, eps)).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("statement", ["pass", "mean = mean / var.sqrt() * 0.3 / 0.7"])
def test_like_steps_share_a_launch(fusing_anywhere, followed, tmp_path, statement, dtype):
    model, x = layers_of(tmp_path, statement).to(dtype), sample((2, 4, 3, 3), dtype)
    patched = assert_routines_keep(model, x)
    followed.clear()
    ops = ops_of(patched, x.requires_grad_().clone())
    assert followed == ["Sequential"]
    assert {"aten::_foreach_add", "aten::_foreach_rsqrt", "aten::_foreach_mul"} <= ops


def test_each_layer_keeps_its_number(fusing_anywhere, followed, tmp_path):
    assert_routines_keep(layers_of(tmp_path, eps=(0.1, 2, 0.1, 2.5)), sample((2, 4, 3, 3)))
    assert followed


@pytest.mark.parametrize(
    "change",
    [
        "self.var.mul_(1.5)",
        "z = self.var.detach()[:2]; z *= 1.5",
        "var = var * 2; var.add_(1)",
        "self.var.data.mul_(1.5)",
        "F.leaky_relu(self.mean.mul_(-1), 0.5, True)",
        "x = self.conv(self.bn(x)); mean = self.bn.running_mean.view(1, -1, 1, 1)",
        "x = self.conv(F.batch_norm(x, self.mean, self.var, None, None, True))",
        "x = self.conv(F.instance_norm(x, self.mean, self.var))",
        "z = self.table(self.rows); mean = self.table.weight.view(1, -1, 1, 1)",
    ],
)
def test_nothing_moves_ahead_of_a_change(fusing_anywhere, followed, tmp_path, change):
    model = layers_of(tmp_path, change).double()
    if "table" in change:
        for each in model:
            each.table.max_norm = -0.5  # so that each call changes the table
    assert_routines_keep(model, sample((2, 4, 3, 3)).double(), steps=6)
    assert followed


def test_a_factor_that_learns_gets_its_gradient(fusing_anywhere, followed, tmp_path):
    model = layers_of(tmp_path)
    model[1].weight = nn.Parameter(model[1].weight)
    assert assert_routines_keep(model, sample((2, 4, 3, 3)))[1].weight.grad.any()
    assert followed
