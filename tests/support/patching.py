"""Small models for the tests of `patch`, and how a patched model is compared with its original."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import hybridops


class Block(nn.Module):
    """As in a ResNet: one ReLU for all, and a shortcut between the last norm and its add."""

    def __init__(self, projects=False):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)) if projects else None

    def forward(self, x):
        skip = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.conv2(out)
        out = self.bn2(out)
        if self.shortcut is not None:
            skip = self.shortcut(x)
        out += skip
        return self.relu(out)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.blocks = nn.Sequential(Block(), Block(projects=True))
        self.gn = nn.GroupNorm(2, 8)
        self.depthwise = nn.Conv1d(8, 8, 3, padding=1, groups=8)

    def forward(self, x):
        x = F.silu(self.gn(self.blocks(self.stem(x))))
        return F.gelu(self.depthwise(x.view(x.size(0), 8, -1)))


NET_FUSES = {
    "stem.1": "relu max_pool2d",
    "blocks.0.bn1": "relu",
    "blocks.0.bn2": "add relu",
    "blocks.1.bn1": "relu",
    "blocks.1.bn2": "",
    "blocks.1.shortcut.1": "add relu",
    "gn": "silu",
    "depthwise": "gelu",
}


class Parts(nn.Module):
    """A test gives it a forward."""

    def __init__(self):
        super().__init__()
        self.bn, self.other, self.gn = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.conv, self.skip = nn.Conv2d(4, 4, 1), nn.Identity()
        self.relu, self.relu_ = nn.ReLU(), nn.ReLU(inplace=True)
        self.layers = nn.ModuleList([nn.BatchNorm2d(4), nn.Dropout(0), nn.ReLU6()])
        self.tail = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))


def with_forward(forward):
    return type("Model", (Parts,), {"forward": forward})()


def stirred(model):
    """No norm stays the identity, and none is zero."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.GroupNorm | nn.modules.batchnorm._BatchNorm) and module.affine:
                module.weight.uniform_(0.5, 1.5)
                if module.bias is not None:
                    module.bias.normal_(0, 0.2)
    return model


def fuses(model, *inputs):
    """For each norm that is called on a kernel, what its last call absorbs after it."""
    sites = [s for s in hybridops.patch_report(model, *inputs).sites if s.op != "expression"]
    return {site.name: " ".join(site.fused) for site in sites if site.kernel}


def step(model, x, *others, call=None):
    """All that a training step gives or changes. The model may change its input."""
    torch.manual_seed(1)
    leaf = x.detach().clone().requires_grad_()
    given = leaf.clone()
    model.zero_grad()
    outputs = torch.utils._pytree.tree_leaves((model if call is None else call)(given, *others))
    if (loss := sum(each.sin().sum() for each in outputs)).requires_grad:
        loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return outputs, given, leaf.grad, gradients, copy.deepcopy(model.state_dict())


def assert_patch_keeps(model, *inputs, **tolerances):
    """Returns a patched copy."""
    patched = hybridops.patch(copy.deepcopy(model))
    for training in (False, True):
        results = (step(each.train(training), *inputs) for each in (patched, model))
        torch.testing.assert_close(*results, **tolerances)
    return patched
