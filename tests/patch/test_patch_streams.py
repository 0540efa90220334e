"""Under autocast, a residual stream in float32 is cast once, and its gradients meet in one pass."""

import copy

import pytest
import torch
from torch import nn

import hybridops
from hybridops._ops.scale_shift import fork
from parity import DEVICE, sample
from patching import Between, assert_routines_keep, load, step
from test_patch_purity import data, model_of
from test_patch_routines import InTurn


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(fork, "_LEAST", 1)


def autocast(enabled=True):
    """Triton's interpreter rounds bfloat16 towards zero, which doubles its error."""
    return torch.autocast(DEVICE, torch.float16, enabled=enabled, cache_enabled=False)


def stream(*blocks):
    for each in blocks:
        each.frozen.mean.fill_(-8)  # so that no rounding flips a ReLU
    return nn.Sequential(*blocks).to(DEVICE)


def assert_no_worse(results, plain):
    """`results(model)` of a patched copy are as near to those in float32 as PyTorch's are."""
    with autocast():
        found, stock = results(hybridops.patch(copy.deepcopy(plain))), results(plain)
    for ours, theirs, exact in zip(found, stock, results(plain), strict=True):
        assert ours.dtype == torch.float32
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + 1e-3 * exact.norm()


def copying(launches, direction):
    problems = (each.problem for each in launches)
    return sum(getattr(each, "copies", 0) and each.direction == direction for each in problems)


class Residual(Between):
    def forward(self, x):
        skip = x
        return self.relu_(self.frozen(self.conv(x) + self.tail[0](x)) + skip)


def test_one_cast_serves_a_residual_stream(backend, launches):
    """Whoever looks at the stream still sees float32, and its whole gradient."""

    def results(model, narrows=True):
        with autocast(narrows):
            outputs, _, gradient, *_ = step(model, x)
            middle = model[0](x)
            last = model[1](middle)
        return *outputs, gradient, *torch.autograd.grad(last.sum(), middle)

    plain, x = stream(Residual(), Residual()), sample((2, 4, 4, 4))
    patched = hybridops.patch(copy.deepcopy(plain))
    for ours, stock, exact in zip(
        results(patched), results(plain), results(plain, False), strict=True
    ):
        assert ours.dtype == torch.float32
        assert (ours - exact).norm() <= 2 * (stock - exact).norm()
    problems = [each.problem for each in launches]
    assert sum(each.copies for each in problems) == 1
    assert sum(each.residual is not None and not each.factors for each in problems) == 3


@pytest.mark.parametrize("change", ["x.mul_(2)", "x.data.mul_(2)", "[self.conv(x), x.data.neg_()]"])
def test_a_cast_is_not_kept_past_a_change(fusing_anywhere, tmp_path, change):
    lines = "y = self.conv(a)", change.replace("x", "a"), "return y, self.conv(a)"
    plain, x = model_of(tmp_path, lines)[0].float(), data().float()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        found = hybridops.patch(copy.deepcopy(plain))(x.clone())
        torch.testing.assert_close(found, plain(x), atol=0.05, rtol=0.02)


def test_a_stage_that_is_stored_is_not_cast_again(backend, launches):
    class Stages(nn.ModuleDict):
        def forward(self, x):
            found = {}
            for name, stage in self.items():
                x = stage(x)
                found[name] = x
            return found

    def results(model):
        found = [*model(x).values()]
        return *found, *torch.autograd.grad(found[-1].square().mean(), found)

    x = sample((2, 4, 4, 4))
    assert_no_worse(results, Stages(zip("ab", stream(Residual(), Residual()), strict=True)))
    assert copying(launches, "forward") == 2


class Showing(nn.Module):
    """It reads its input as a convolution does, and then shows that to `seen`."""

    def __init__(self, seen):
        super().__init__()
        self.conv, self.see = nn.Conv2d(4, 4, 1), seen.append

    def forward(self, x):
        y = self.conv(x)
        self.see(x)
        return y


def block_of(folder, first="h = self.conv(x)", last="self.relu_(self.frozen(h) + skip)"):
    lines = "skip = x", first, "if self.project is not None:", "    skip = self.project(x)"
    text = "import torch.nn.functional as F\ndef forward(self, x):\n"
    text += "".join(f"    {each}\n" for each in (*lines, f"return {last}"))
    forward = load(folder / f"block{abs(hash(text))}.py", text).forward
    return type("Block", (Between,), {"forward": forward})


def blocks_of(folder, *parts):
    """The second reads the result of the first."""
    model = stream(block_of(folder)(), block_of(folder, *parts)())
    for each in model:
        each.project = None
    return model


class Looping(nn.ModuleList):
    """It is not pure, so each block has its own routine, which finds its input waiting."""

    def forward(self, x):
        self.is_pure = False
        for each in self:
            x = each(x)
        return x


class TestAStreamThatNoCodeSees:
    @pytest.mark.parametrize(
        "last",
        [
            "self.relu_(self.frozen(h) + skip)",
            "self.frozen(h) * skip + x",
            "self.frozen(h)",  # only the copy gets a gradient
            "skip * 2",  # and here only the result
        ],
    )
    def test_its_two_gradients_meet_in_the_op_that_made_it(self, backend, launches, tmp_path, last):
        def results(model):
            outputs, _, gradient, of_weights, _ = step(model, x)
            return *outputs, gradient, of_weights["0.conv.weight"], of_weights["0.conv.bias"]

        x = sample((2, 4, 4, 4))
        assert_no_worse(results, blocks_of(tmp_path, "h = self.conv(x)", last))
        assert copying(launches, "forward") == 1
        assert copying(launches, "backward") == ("skip" in last and "(h)" in last)

    def test_a_second_derivative(self, backend, tmp_path):
        def results(model):
            leaf = x.clone().requires_grad_()
            (first,) = torch.autograd.grad(model(leaf).square().mean(), leaf, create_graph=True)
            return first, *torch.autograd.grad(first.sum(), model[0].conv.weight)

        x = sample((2, 4, 4, 4))
        assert_no_worse(results, blocks_of(tmp_path))

    @pytest.mark.parametrize("outer", [nn.Sequential, Looping, InTurn])
    def test_routines_keep_it(self, backend, launches, followed, tmp_path, outer):
        model = blocks_of(tmp_path)
        model = model if outer is nn.Sequential else outer(model)
        with autocast():
            assert_routines_keep(model, sample((2, 4, 4, 4)), steps=7)
        assert followed
        assert copying(launches, "backward")

    def test_it_stays_wide_for_the_add_if_a_function_reads_it(self, kernels, followed, tmp_path):
        model = Looping(blocks_of(tmp_path, "h = F.conv2d(x, self.conv.weight, None, 1, 1)"))
        with autocast():
            assert_routines_keep(model, sample((2, 4, 4, 4)), steps=7)
        assert followed


@pytest.mark.parametrize(
    ("first", "child"),
    [
        ("h = self.conv(x)", "project"),
        ("h = self.conv(x); self.project = self.later", "later"),
        ("h = self.conv(x); self.seen.append(skip)", None),
        ("x = self.skip(x); h = self.conv(x); self.seen.append(x)", None),
        ("z = x.contiguous(); h = self.conv(z); self.seen.append(z)", None),
        ("z = [x]; h = self.conv(z[0]); self.seen.append(z[0])", None),
        ("h = self.conv(x); self.seen += [x]", None),
        ("h = self.inner(x)", "inner"),
        ("h = self.conv(x)", "hook"),
    ],
)
def test_a_stream_that_code_sees_has_its_whole_gradient(backend, tmp_path, first, child):
    def results(model):
        seen.clear()
        model[1].seen = seen
        return torch.autograd.grad(model(x).square().mean(), seen)

    model, x, seen = blocks_of(tmp_path, first), sample((2, 4, 4, 4)), []
    if child == "hook":
        model[1].conv.register_forward_pre_hook(lambda _, given: seen.extend(given))
    elif child:
        setattr(model[1], child, Showing(seen).to(DEVICE))
    assert_no_worse(results, model)
