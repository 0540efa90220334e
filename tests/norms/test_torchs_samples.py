"""The samples on which PyTorch tests its own norms."""

import pytest
import torch
import torch.nn.functional as F

import hybridops
from parity import DEVICE


@pytest.mark.long
@pytest.mark.xdist_group("samples")
@pytest.mark.parametrize("name", ["instance_norm", "layer_norm", "rms_norm"])
def test_torchs_own_samples(kernels, monkeypatch, name):
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)  # the import calls it
    from torch.testing._internal import common_methods_invocations as table

    def results(op, each):
        kwargs = {
            n: v.detach().clone() if "running" in n and v is not None else v
            for n, v in each.kwargs.items()
        }
        y = op(each.input, *each.args, **kwargs)
        tensors = [v for v in (each.input, *each.args, *kwargs.values()) if torch.is_tensor(v)]
        leaves = [v for v in tensors if v.requires_grad]
        return y, torch.autograd.grad(y.sin().sum(), leaves), tensors

    for each in getattr(table, f"sample_inputs_{name}")(None, DEVICE, torch.float32, True):
        found = (results(getattr(space, name), each) for space in (hybridops, F))
        torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)
