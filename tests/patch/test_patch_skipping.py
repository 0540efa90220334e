"""A routine leaves out the calls that change no value."""

import pytest
import torch
from torch import nn

from parity import DEVICE, sample
from patching import assert_routines_keep, load, ops_of

pytestmark = pytest.mark.usefixtures("fusing_anywhere")
SOURCE = """\
import torch
import torch.nn.functional as F
from torch import nn
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.by = nn.GroupNorm(2, 4), nn.Linear(3, 3), 1.0
        self.register_buffer("row", torch.rand(3))
    def forward(self, x):
        h = self.norm(x.flatten(2)).sum(2)[:, :3]
        {}
"""
# Statements, and whether a routine without gradients still divides.
PROGRAMS = {
    "return self.linear(h[None]) / self.by, h": False,
    "y = F.dropout(self.linear(h), 0.5, False).type_as(h); return y / 1": False,
    "return self.linear(h) / 2": True,
    "return h[0] / 1": True,
    "y = self.linear(h); z = y / 1; z.mul_(2); return y, z": True,
    "y = self.linear(h); w = y[0]; z = y / 1; z.mul_(2); return w, z": True,
    "y = self.row + 1; z = y / 1; w = y.view(-1); z.mul_(2); return w, z, h": True,
    "z = self.row / 1; z.mul_(2); return z, h": True,
    "return torch.arange(3, device=h.device) / 1, h": True,
    "y = F.dropout(self.linear(h), 0.5, True, True); return y / 2": True,
}


@pytest.fixture
def x():
    return sample((2, 4, 3, 3))


def layer_of(folder, statements):
    return load(folder / "skipping.py", SOURCE.format(statements)).Layer().to(DEVICE)


@pytest.mark.parametrize("statements", PROGRAMS)
@torch.no_grad()
def test_only_a_copy_that_no_code_could_miss(followed, tmp_path, x, statements):
    patched = assert_routines_keep(layer_of(tmp_path, statements), x)
    followed.clear()
    ops = ops_of(patched, x)
    assert followed == ["Layer"]
    assert ("aten::div" in ops) == PROGRAMS[statements]
    assert not {"aten::dropout", "aten::type_as"} & ops or PROGRAMS[statements]


def test_backward_may_need_the_original(followed, tmp_path, x):
    assert_routines_keep(layer_of(tmp_path, "y = h.exp() / 1; return y.mul_(2)"), x)
    assert followed


def test_the_result_can_be_changed_with_gradients(followed, tmp_path, x):
    with torch.no_grad():
        layer = layer_of(tmp_path, "return self.linear(h.clone()[None]) / 1, h")
        y, _ = assert_routines_keep(layer, x)(x)
    y += (bias := nn.Parameter(x.new_zeros(3)))
    y.sum().backward()
    assert bias.grad.tolist() == [2, 2, 2]


@torch.no_grad()
def test_another_number_takes_effect(followed, tmp_path, x):
    patched = assert_routines_keep(layer_of(tmp_path, "return self.linear(h) / self.by"), x)
    before, patched.by = patched(x), 2.0
    torch.testing.assert_close(patched(x), before / 2)
