"""How `patch` is checked on other libraries' models, at a small size."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hybridops
from parity import DEVICE
from patching import step, stirred


def sampled(names, sample):
    """The default suite takes only the sample."""
    return [pytest.param(each, marks=[] if each in sample else pytest.mark.full) for each in names]


def _joined(part):
    tensors = [each.double().flatten() for each in tree_leaves(part) if torch.is_tensor(each)]
    return torch.cat([torch.zeros(1, device=DEVICE), *tensors])


def assert_stays_right(model, shape):
    """By norms, and against stock's own error: in a deep net, any rounding flips some ReLU."""
    x, model = torch.randn(shape, device=DEVICE), stirred(model).to(DEVICE)
    patched = hybridops.patch(copy.deepcopy(model))
    for training in (True, False):
        for each in (model, patched):
            each.train(training)
        hybridops.patch_report(
            patched, x.clone().requires_grad_().clone()
        )  # which captures at once
        nudged = x * (1 + 1e-6 * torch.randn_like(x))
        results = step(copy.deepcopy(model), nudged), step(model, x), step(patched, x)
        for near, stock, ours in (map(_joined, each) for each in zip(*results, strict=True)):
            assert (ours - stock).norm() <= 20 * (near - stock).norm() + 1e-3 * stock.norm()


def pretrained(name):
    """The name, if the hub or its cache has that model."""
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip("needs the hub")
    return name
