"""Trains a patched model and a stock one under the same tool, and holds them to each other.

`training.py BACKEND` is what each of two gloo ranks runs.
"""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hybridops
from parity import DEVICE, WARM, end_rank
from patching import Block, stirred


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(16, 8)

    def forward(self, x):
        values, gates = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(values * F.gelu(gates))


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, 8, 3), Block()
        self.mixers, self.norm = nn.Sequential(Mixer(), Mixer()), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.mixers(self.block(self.stem(x)).flatten(2).mT))


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for each in (model.block, *model.mixers, model):
        fully_shard(each, mesh=mesh)
    return model


def batches(seed, device=DEVICE):
    """Enough of them that the last is replayed."""
    return torch.randn(WARM + 1, 2, 3, 4, 4, generator=torch.manual_seed(seed)).to(device)


def optimizer_of(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)


def train(model, data):
    """The losses, and the state at the end."""
    optimizer, losses = optimizer_of(model), []
    for x in data:
        optimizer.zero_grad()
        (loss := model(x).sin().mean()).backward()
        optimizer.step()
        losses.append(loss.detach())
    state = model.state_dict()
    return losses, {
        n: e.full_tensor() if hasattr(e, "full_tensor") else e for n, e in state.items()
    }


def assert_trains_alike(wrap, patches_first, seed=0, device=DEVICE):
    """Returns the patched model."""
    torch.manual_seed(0)
    stock = stirred(Hybrid()).to(device)

    def wrapped(model):
        torch.manual_seed(1)
        return wrap(model)

    ours = copy.deepcopy(stock)
    ours = wrapped(hybridops.patch(ours)) if patches_first else hybridops.patch(wrapped(ours))
    data = batches(seed, device)
    torch.testing.assert_close(train(ours, data), train(wrapped(stock), data), rtol=1e-4, atol=1e-5)
    norms = [
        each for each in hybridops.patch_report(ours, data[0]).sites if each.op.endswith("norm")
    ]
    assert [each.kernel for each in norms] == [True] * 5
    assert norms[1].fused == ("add", "relu")
    return ours


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
    with hybridops.use_backend(sys.argv[1]):
        for tool in (replicated, sharded):
            for patches_first in (True, False):
                model = hybridops.unpatch(assert_trains_alike(tool, patches_first, dist.get_rank()))
                assert not any(e.kernel for e in hybridops.patch_report(model, batches(0)[0]).sites)
                print("passed", flush=True)
    end_rank()
