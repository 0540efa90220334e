"""What leaves a graph is as stock has it: layouts, dtypes, aliases, and what backward may need."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)
from torch.utils.flop_counter import FlopCounterMode

import hybridops
from parity import DEVICE
from routines import Small, Unit, assert_as_stock, gradients, image

pytestmark = pytest.mark.usefixtures("full_precision")


class Normed(nn.Module):
    """`ending(self, h)` gets the norm's result."""

    def __init__(self, norm, ending):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), norm, nn.Conv2d(8, 2, 1)
        self.ending = ending

    def forward(self, x):
        return self.ending(self, self.norm(self.conv(x)))


def _gram(_, h):
    rows = h.relu().view(-1, h.shape[2:].numel())
    return rows @ rows.t()


def _masked(_, h):
    h.flatten(1)[:, ::2] = 0
    return h


@pytest.mark.parametrize("ending", [_gram, _masked, lambda _, h: h + torch.randn_like(h)])
def test_photos_that_are_channels_last_by_chance(programs, ending):
    def on_photos(model):
        y = model(torch.rand(2, 6, 6, 3, device=DEVICE).permute(0, 3, 1, 2))
        yield y, y.stride()

    assert_as_stock(on_photos, lambda: Normed(nn.InstanceNorm2d(8), ending))
    assert programs


@contextlib.contextmanager
def group_norm_in_float32():
    """As under a GPU's autocast."""

    def widened(*arguments):
        with torch.autocast("cpu", enabled=False):
            return torch.group_norm(*(x.float() if torch.is_tensor(x) else x for x in arguments))

    with torch.library._scoped_library("aten", "IMPL") as library:
        if DEVICE == "cpu":
            library.impl("group_norm", widened, "AutocastCPU")
        yield


def _head_in_float32(self, h):
    with torch.autocast(DEVICE, enabled=False):
        return self.head(F.silu(h))


@pytest.mark.parametrize("ending", [_head_in_float32, lambda _, h: (300 * h).square().mean() / 9e4])
def test_a_group_norm_under_autocast_gives_float32(programs, ending):
    def under_autocast(model):
        with torch.autocast(DEVICE, torch.float16):
            yield model(torch.randn(2, 3, 6, 6, device=DEVICE))

    with group_norm_in_float32():
        assert_as_stock(under_autocast, lambda: Normed(nn.GroupNorm(2, 8), ending), 2e-2)
    assert programs


def test_a_call_that_does_nothing_gives_the_same_tensor(programs):
    def function(x):
        h = x.sin()
        return h, F.dropout(h, 0.5, training=False), h.float().contiguous()

    first, *others = hybridops.patch(function)(image().requires_grad_())
    assert all(each is first for each in others)
    assert programs


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        wide = x.float()
        normed = (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)
        x += self.last(normed)
        return x


def test_a_stream_that_is_changed_in_place_after_a_casting_norm(programs):
    def in_16_bits(model):
        model(image().bfloat16()).float().square().mean().backward()
        yield gradients(model)

    assert_as_stock(in_16_bits, lambda: Stream().bfloat16(), 5e-2)
    assert programs


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.place, self.norm = nn.Parameter(torch.randn(2, 4, 4, 4)), nn.LayerNorm(4)

    def forward(self, x):
        return 2 * (h := x + self.place), self.norm(h)


def test_two_losses_with_a_backward_each(programs):
    def twice(model):
        for each in model(image())[::-1]:
            each.sin().sum().backward()
        yield gradients(model)

    assert_as_stock(twice, TwoHeads)
    assert programs


class Checkpointed(Small):
    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        h = checkpoint(self.first, x, use_reentrant=self.reentrant)
        return checkpoint(lambda h: self.second(self.between(h)), h, use_reentrant=self.reentrant)


class CheckpointsItself(Small):
    def __init__(self, reentrant=False, **options):
        super().__init__()
        self.checkpoint = functools.partial(checkpoint, use_reentrant=reentrant, **options)

    def body(self, x, gain):
        return self.second(self.between(self.first(x))) * gain

    def forward(self, x):
        return self.checkpoint(functools.partial(self.body, gain=2), x)


def _calls_at_other_sizes(model):
    model.eval()(image(3, 5)), model(image(4, 6)), model.train()


BETWEEN = {
    "nothing": lambda model, hook: None,
    "the hook goes": lambda model, hook: hook.remove(),
    "a hook comes": lambda model, _: model.second.norm.register_forward_hook(lambda *_: None),
    "other captures": lambda model, _: _calls_at_other_sizes(model),
    "unpatch": lambda model, _: hybridops.unpatch(model),
}


@pytest.mark.parametrize("kind", [Checkpointed, CheckpointsItself])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("event", BETWEEN)
def test_a_recomputation_agrees_with_its_forward(programs, event, reentrant, kind):
    def stepping(model):
        model.between.p = 0.5
        hook = model.first.norm.register_forward_hook(lambda *_: None)
        y = model(image().requires_grad_())
        BETWEEN[event](model, hook)
        y.square().sum().backward()
        yield y, gradients(model)

    assert_as_stock(stepping, lambda: kind(reentrant))
    assert len(programs) >= 2


def _one_step(model, call=None, watching=contextlib.nullcontext):
    y = (call or model)(image().requires_grad_())
    with watching():
        y.square().sum().backward()
    yield y, gradients(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_method_that_is_checkpointed_is_one_graph(programs, reentrant):
    assert_as_stock(_one_step, lambda: CheckpointsItself(reentrant))
    assert len(programs) == 2
    assert reentrant or programs[0] is programs[1]


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_gradient_that_needs_nothing_saved_starts_no_recomputation(programs, is_cut, keeps):
    class Forking(nn.BatchNorm2d):
        def forward(self, x):
            y = x + 1
            return super().forward(y if is_cut else x), y

    def stepping(model):
        x = torch.randn(2, 4, 3, 3, device=DEVICE, requires_grad=True)
        normal, plain = checkpoint(model, x, use_reentrant=False)
        for each in (plain, plain, normal):
            each.sin().sum().backward(retain_graph=keeps)
            yield x.grad.clone(), model.running_mean.clone()

    assert_as_stock(stepping, lambda: Forking(4))
    assert len(programs) == 2 * (1 + is_cut)


def test_each_backward_through_a_checkpoint_recomputes_as_stock_does(programs):
    class Forking(nn.BatchNorm2d):
        def forward(self, x, y):
            return super().forward(x), y.sin()

    def stepping(model):
        given = [torch.randn(2, 4, 3, 3, device=DEVICE, requires_grad=True) for _ in "xy"]
        outputs = checkpoint(model, *given, use_reentrant=False)
        for output, x in zip(outputs, given, strict=True):
            output.cos().sum().backward()
            yield x.grad, model.running_mean.clone()
        with pytest.raises(RuntimeError, match="a second time"):
            outputs[0].sum().backward()

    assert_as_stock(stepping, lambda: Forking(4))
    assert len(programs) == 3


class TwoProducts(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))


@pytest.mark.parametrize(
    ("ending", "stops_early", "products"),
    [(lambda y: y, True, 1), (torch.sin, True, 2), (lambda y: y, False, 2)],
)
def test_a_recomputation_skips_what_no_gradient_needs(programs, ending, stops_early, products):
    counts = []

    def stepping(model):
        x = torch.randn(5, 6, device=DEVICE)
        with set_checkpoint_early_stop(stops_early):
            y = checkpoint(lambda x: ending(model(x)), x, use_reentrant=False)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y.square().sum().backward()
        counts.append(sum(each.name == "aten::addmm" for each in profile.events()))
        yield y, gradients(model)

    assert_as_stock(stepping, TwoProducts)
    assert len(programs) == 2
    assert counts[0] == products


def test_a_checkpoint_that_calls_one_module_under_a_mode_and_without(programs):
    def both(model, x):
        with FlopCounterMode(display=False):
            early = model(x)
        return early + model(x)

    def stepping(model):
        return _one_step(model, lambda x: checkpoint(both, model, x, use_reentrant=False))

    assert_as_stock(stepping, lambda: Unit().eval())
    assert len(programs) == 2


def test_a_selective_checkpoint_sees_stocks_ops(programs):
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.relu.default])
    assert_as_stock(_one_step, lambda: CheckpointsItself(context_fn=saving))
    assert not programs


@pytest.mark.parametrize("kind", [Checkpointed, CheckpointsItself])
@pytest.mark.parametrize(
    "watching",
    [lambda: FlopCounterMode(display=False), lambda: torch.autograd.set_detect_anomaly(True)],
)
def test_a_recomputation_agrees_when_only_backward_is_watched(programs, kind, watching):
    assert_as_stock(functools.partial(_one_step, watching=watching), kind)
    assert programs


def test_a_block_that_returns_a_feature_is_captured_inside_a_checkpoint(programs):
    def stepping(model):
        scores, early = checkpoint(model, image(), True, use_reentrant=False)
        (scores.sum() + early.square().sum()).backward()
        yield scores, gradients(model)

    assert_as_stock(stepping)
    assert len(programs) == 4


def test_a_patch_between_forward_and_backward(programs):
    model = Checkpointed().to(DEVICE)
    y = model(image())
    hybridops.patch(model)
    y.sum().backward()
    assert not programs


def test_a_checkpoint_frees_what_a_block_saves(programs):
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            model(image())
        return sum(sizes)

    model = Checkpointed().to(DEVICE)
    assert kept(model) == kept(hybridops.patch(model))
    assert len(programs) >= 2


def test_norms_are_found_by_their_type_after_a_hook(programs):
    def freezing(model):
        with model.norm.register_forward_hook(lambda *_: None):
            model(image())
        assert [type(each) for each in model.modules()] == [Unit, nn.Conv2d, nn.BatchNorm2d]
        model.norm.eval()
        yield model(image() + 3)

    assert_as_stock(freezing, Unit)
    assert "frozen=True" in programs[-1].source
