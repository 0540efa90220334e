"""The registry's samples and the blocks, as calls that a test can vary."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from hybridops._base.workload import COMMON_OPTIONS, Tensors
from hybridops._ops.registry import FAMILIES
from hybridops.tune import spec, workloads
from parity import DEVICE

OPS = [spec.parse_line(line)[0] for family in FAMILIES.values() for line in family.samples]
BLOCKS = [
    workloads.select(["convt-block"])[0].changed(shape=(2, 4, 4, 6)),
    workloads.select(["separable-fp32"])[0].changed(shape=(2, 4, 12)),
    workloads.select(["vae-small"])[0].changed(shape=(5, 12), hidden_dim=8),
]


def over(samples):
    return pytest.mark.parametrize("sample", samples, ids=lambda each: each.name)


each_op, each_sample = over(OPS), over(OPS + BLOCKS)


class _Passing(list):
    """Hands a builder each new leaf through `change`, and keeps the leaf."""

    def __init__(self, leaves, change):
        self.leaves, self.change = leaves, change

    def append(self, leaf):
        self.leaves.append(leaf.requires_grad_())
        super().append(self.change(leaf))

    def __iadd__(self, parameters):
        self.leaves += parameters
        return self


class Call:
    """A sample on the tensors that a seed gives. The op gets `change(leaf)` for each leaf, or only
    for the one in this `place`; a block, only for its input.
    """

    def __init__(self, sample, seed=0, change=None, place=None, **options):
        def changed(leaf):
            return change(leaf) if change and place in (None, len(self.leaves) - 1) else leaf

        torch.manual_seed(seed)
        sample = sample.changed(**options)
        make, self.leaves = Tensors(sample.options, DEVICE), []
        make.leaves = _Passing(self.leaves, changed)
        self.leaves.append(make.x)
        own = {name: value for name, value in sample.given if name not in COMMON_OPTIONS}
        self.ours, self.stock = sample.builder(make, **own)
        self.state = make.state
        make.x.requires_grad_()
        self.x = change(make.x) if change and place in (None, 0) else make.x

    @torch.no_grad()
    def copy_from(self, other):
        for ours, theirs in zip(self.leaves + self.state, other.leaves + other.state, strict=True):
            ours.copy_(theirs)
        return self

    def outputs(self, model=None):
        return tree_leaves((self.ours if model is None else model)(self.x))

    def step(self, model=None, arrange=lambda gradient: gradient, **options):
        """The outputs, the gradients, and the state afterwards."""
        outputs, gradients = self.outputs(model), ()
        if outputs[0].requires_grad:
            incoming = [arrange(gradient_for(each)) for each in outputs]
            gradients = torch.autograd.grad(outputs, self.leaves, incoming, **options)
        return [*outputs, *gradients, *self.state]


def gradient_for(output, *batch):
    """The same values in every dtype and layout."""
    shape = *batch, *output.shape
    steps = torch.arange(torch.Size(shape).numel(), device=output.device)
    return (steps * 2.4).sin().bfloat16().view(shape).to(output.dtype)
