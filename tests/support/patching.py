"""Small models for the tests of `patch`, and how a patched model is compared with its original."""

import copy
import functools
import importlib.util
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from hybridops._patch.routine.repeating import Repeating

# An outermost module's routine first runs at this call. One inside an impure module's comes later.
ROUTINE = 4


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


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer(
            "scale", (torch.rand(4) + 0.5).mul(torch.tensor([1, -1, 1, 1]))[:, None, None]
        )
        self.register_buffer("mean", torch.randn(4))

    def forward(self, x):
        return x * self.scale + (-self.mean).reshape(1, -1, 1, 1)


def drop_samples(x, keep):
    return x * x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(keep).div_(keep)


class Dropping(nn.Module):
    def forward(self, x):
        return drop_samples(x, 0.6) if self.training else x


class Wrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = functools.partial(F.gelu, approximate="tanh")

    def forward(self, x):
        return self.act(x)


class Quick(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Between(Parts):
    """With all else that stands between two convolutions."""

    def __init__(self):
        super().__init__()
        self.conv, self.grow = nn.Conv2d(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 2, 2)
        self.instance = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
        self.up, self.gamma = nn.Upsample(scale_factor=2), nn.Parameter(torch.randn(4, 1, 1))
        self.frozen, self.drop, self.wrapped, self.quick = Frozen(), Dropping(), Wrapping(), Quick()


class CastingNorm(nn.Module):
    """With a cast to 32 bits at least, and one back."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6))

    def forward(self, h):
        dtype = h.dtype
        h = h.to(dtype if dtype.itemsize > 4 else torch.float32)
        power = h.pow(2).mean(-1, keepdim=True)
        h = h * torch.rsqrt(power + 1e-6)
        return self.weight * h.to(dtype)


class OffsetNorm(CastingNorm):
    """With a method of its own, and a weight that counts from 1."""

    def unit(self, h):
        return (h.square().mean(-1, True) + 1e-6).rsqrt() * h

    def forward(self, h):
        wide = self.unit(h.to(h.dtype if h.dtype.itemsize > 4 else torch.float32))
        return (wide * (1 + self.weight)).type_as(h)


class Rows(nn.Module):
    """The layers of a transformer, for rows of 6."""

    def __init__(self):
        super().__init__()
        self.ln, self.rms = nn.LayerNorm(6), nn.RMSNorm(6)
        self.llama, self.gemma = CastingNorm(), OffsetNorm()
        self.linear, self.plain = nn.Linear(6, 6), nn.Linear(6, 6, bias=False)
        self.act, self.glu, self.same = nn.GELU(), nn.GLU(), nn.Identity()
        self.column = nn.Parameter(torch.randn(4, 1))
        for each in (self.ln.weight, self.ln.bias, self.rms.weight):
            nn.init.normal_(each)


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
    sites = [s for s in hybridops.patch_report(model, *inputs).sites if s.op != "scale_shift"]
    return {site.name: " ".join(site.fused) for site in sites if site.kernel}


def runs_as(model, *inputs):
    """Each call of a kernel, with all that it absorbs."""
    sites = [site for site in hybridops.patch_report(model, *inputs).sites if site.kernel]
    return sorted(" ".join([*site.before, site.op, *site.fused]) for site in sites)


def ops_of(model, x):
    """The names of torch's own ops in one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return {each.name for each in profile.events()}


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


def assert_compiles_whole(model, x, dynamic, **tolerances):
    """Patched, in training and in inference."""
    patched = hybridops.patch(copy.deepcopy(model))
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for training in (True, False):
        with torch.set_grad_enabled(training):
            found = step(patched.train(training), x, call=compiled)
            torch.testing.assert_close(found, step(model.train(training), x), **tolerances)


def in_frames():
    """Inside this block, no routine is written or run."""
    return mock.patch.object(Repeating, "_may_repeat", return_value=False)


def assert_routines_keep(model, x, *others, steps=ROUTINE + 1, **options):
    """Each step gives the bits that it gives in frames. Returns the patched copy."""
    patched, framed = (hybridops.patch(copy.deepcopy(model)) for _ in range(2))
    for number in range(steps):
        given = x + number / 8
        with in_frames():
            due = step(framed, given, *others)
        found = step(patched, given, *others)
        torch.testing.assert_close(found, due, atol=0, rtol=0, equal_nan=True, **options)
    return patched


def load(path, text, **options):
    path.write_text(text, **options)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
