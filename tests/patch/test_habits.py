"""What people do with a model every day, and a captured graph could get wrong."""

import collections
import contextlib
import copy
import functools
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity import DEVICE
from routines import CALLS, Doing, Small, Unit, assert_as_stock, gradients, image, training

pytestmark = pytest.mark.usefixtures("full_precision")
ROUTINES = []


def routine(function):
    ROUTINES.append(function)
    return function


@routine
def results_and_gradients_are_kept(model):
    yield [grad(model(image()).square().sum(), model.first.conv.weight) for _ in range(CALLS)]
    with torch.no_grad():
        yield [model.eval()(image()) for _ in range(CALLS)]


@routine
def two_forwards_and_two_backwards(model):
    for _ in range(CALLS):
        product = model(image()) * model(image())
        product.sum().backward(retain_graph=True)
        product.square().sum().backward()
        yield gradients(model)


@routine
def a_penalty_on_the_gradient(model):
    for _ in range(CALLS):
        x = image().requires_grad_()
        grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
        yield model.first.conv.weight.grad.clone()


@routine
def the_gradient_of_a_hooked_feature(model):
    kept = []
    model.first.norm.register_forward_hook(lambda _, __, y: kept.append(y))
    for _ in range(CALLS):
        yield grad(model(image())[:, 0].sum(), kept.pop())


@routine
def the_gradient_of_a_returned_feature(model):
    for _ in range(CALLS):
        scores, early = model(image(), features=True)
        yield grad(scores.sum(), early, retain_graph=True)
        early.retain_grad()
        (scores.sum() + early.mean()).backward()
        yield early.grad, gradients(model)


@routine
def the_gradient_of_a_stored_feature(model):
    model.between = Doing(lambda x: kept.append(x.tanh()) or kept[-1] * 2)
    for _ in range(CALLS):
        kept = []
        yield grad(model(image()).sum(), kept)


@routine
def a_head_without_a_loss(model):
    for _ in range(CALLS):
        model.zero_grad()
        scores, early = model(image(), features=True)
        early.view(2, -1).square().sum().backward()
        yield gradients(model), scores.mul_(2)


def _descend(parameter):
    parameter.data.sub_(parameter.grad, alpha=0.1)
    parameter.grad = None


@routine
def an_optimizer_inside_backward(model):
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(_descend)
    for _ in range(CALLS):
        x = image().requires_grad_()
        model(x).square().mean().backward()
        yield x.grad


@routine
def a_number_that_changes_at_every_step(model):
    for number in range(2 * CALLS):
        model.first.gain = 1 + number / 7
        yield model(image())


@routine
def a_copy_for_an_average(model):
    yield from training(model)
    average = copy.deepcopy(model).eval()
    nn.init.zeros_(model.head.weight)
    yield average(image()), model(image())


@routine
def dropout(model):
    model.between.p = 0.5
    yield from training(model)


@routine
def sizes_that_change(model):
    for count, side in ((2, 4), (3, 4), (1, 5), (4, 6), (2, 4), (0, 4)) * (CALLS // 3):
        yield model(image(count, side))


@routine
def a_bad_input_between_good_ones(model):
    for _ in range(2):
        with pytest.raises(RuntimeError, match="channels") as caught:
            model(image()[:, :3])
        assert caught.type is RuntimeError
        with pytest.raises(TypeError, match=r"Small.forward\(\) got an unexpected keyword"):
            model(image(), feature=True)
        yield from training(model)


@pytest.mark.parametrize("function", ROUTINES)
def test_a_routine(programs, function):
    assert_as_stock(function)
    assert len(programs) >= CALLS


def _negate(self, x):
    return -x


CHANGES = {
    "a hook": lambda m, _: m.second.norm.register_forward_hook(lambda _, __, y: -y),
    "a hook before": lambda m, _: m.second.conv.register_forward_pre_hook(lambda _, x: -x[0]),
    "a hook on itself": lambda m, _: m.register_forward_hook(lambda own, _, y: y * own.head.bias),
    "a hook on backward": lambda m, _: m.second.register_full_backward_hook(
        lambda _, given, __: (-given[0],)
    ),
    "a hook on a weight": lambda m, _: m.head.weight.register_hook(torch.neg),
    "a weight written": lambda m, _: m.first.conv.weight.data.mul_(-2),
    "a weight's data": lambda m, _: setattr(m.head.weight, "data", m.head.weight.data.flip(0)),
    "a new weight": lambda m, _: setattr(m.head, "weight", nn.Parameter(m.head.weight[:, :] * 2)),
    "a weight frozen": lambda m, _: m.first.requires_grad_(False),
    "a norm frozen": lambda m, _: m.first.norm.eval(),
    "a layer": lambda m, _: setattr(m, "head", nn.Linear(4, 5, device=DEVICE)),
    "a layout": lambda m, _: m.to(memory_format=torch.channels_last),
    "a parametrisation": lambda m, _: nn.utils.parametrizations.weight_norm(m.first.conv),
    "a rate of numpy's": lambda m, _: setattr(m.between, "p", np.array([0.5])[0]),
    "an instance's forward": lambda m, _: setattr(m.second, "forward", torch.neg),
    "a class's forward": lambda _, patch: patch.setattr(Unit, "forward", _negate),
    "torch's forward": lambda _, patch: patch.setattr(nn.Dropout, "forward", _negate),
    "its own forward": lambda _, patch: patch.setattr(Small, "forward", lambda m, x: m.first(x)),
    "a method's code": lambda _, patch: patch.setattr(Unit.forward, "__code__", _negate.__code__),
    "a helper method": lambda _, patch: patch.setattr(
        nn.Conv2d, "_conv_forward", lambda _, x, weight, bias: F.conv2d(x, -weight, bias, 1, 1)
    ),
    "a tensor's method": lambda _, patch: patch.setattr(torch.Tensor, "relu", lambda x: x.tanh()),
    "torch's function": lambda _, patch: patch.setattr(
        F, "linear", lambda x, weight, bias: x @ weight.t() - bias
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(programs, change):
    def changing(model):
        yield from training(model)
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[change](model, patch)
            yield from training(model)

    assert_as_stock(changing)
    assert len(programs) >= 2 * CALLS


def _shuffled(x):
    random.shuffle(order := [0, 1, 2, 3])
    return x[:, order]


def _catching(x):
    try:
        return x * torch.linalg.cholesky(-x[0, 0].abs() - 1).sum()
    except KeyError:
        return x
    except RuntimeError:
        return -x


def _suppressing(x):
    with contextlib.suppress(torch.linalg.LinAlgError):
        x = x * torch.linalg.inv(x[0, 0] * 0).sum()
    return x


def _island(x):
    with torch.autocast(DEVICE, enabled=False):
        return x.float() @ x[0, 0].float()


def _hooking(x):
    (y := x.tanh()).register_hook(torch.neg)
    return y * 2


def _through_data(x):
    y = x.tanh()
    y.data.clamp_(-0.3, 0.3)
    return y * x


def _new_data(x):
    y = x * 2
    y.data = y.data.sign()
    return y * x


def _logging(x):
    logging.getLogger("a model").debug("a step")
    return x


class _Cubing(torch.autograd.Function):
    """Its backward reads a variable, and draws numbers."""

    rate = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] ** 2 * (_Cubing.rate + torch.rand_like(gradient))


STEPS = {
    "a complex number": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 1j, s=x.shape[2:]) + x,
    "a write through data": _through_data,
    "new data": _new_data,
    "a message": _logging,
    "numpy's draw": lambda x: x * np.random.uniform(0.5, 1.5),
    "a dropped layer": lambda x: x if random.random() < 0.5 else x.tanh(),
    "a Gaussian": lambda x: x * random.gauss(1, 0.1),
    "a choice": lambda x: x * random.choice([1, 2, 3]),
    "a shuffle": _shuffled,
    "an unused draw": lambda x: (torch.rand_like(x), x)[1],
    "a draw on the CPU": lambda x: x if torch.rand(()) < 0.5 else x.tanh(),
    "a branch on a value": lambda x: x.sin() if x[0, 0, 0, 0] > 0.3 else x.cos(),
    "a size from values": lambda x: x * x[x > 0.5].mean(),
    "an item": lambda x: x / x.max().item(),
    "a caught error": _catching,
    "a suppressed error": _suppressing,
    "a tensor's hook": _hooking,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_inside_forward(programs, name, recwarn, capfd):
    assert_as_stock(lambda m: [*training(m), *training(m)], lambda: Small(STEPS[name]))
    assert len(programs) >= 2 * CALLS
    assert not [each for each in recwarn if "dynamo" in f"{each.filename} {each.message}".lower()]
    assert not capfd.readouterr().err


def test_a_backward_of_the_users_own(programs, monkeypatch):
    def penalised(model):
        for rate in range(CALLS):
            y = model(x := image().requires_grad_())
            monkeypatch.setattr(_Cubing, "rate", rate)
            grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
            yield gradients(model)

    assert_as_stock(penalised, lambda: Small(lambda x: _Cubing.apply(x.tanh())))
    assert len(programs) >= CALLS


def _with_a_cache():
    table = functools.lru_cache(lambda side: torch.randn(side, device=DEVICE))
    return Small(lambda x: x + table(x.shape[-1]))


def _with_a_queue():
    recent = collections.deque(maxlen=2)
    return Small(lambda x: (recent.append(x.detach()), x + sum(recent))[1])


def _with_a_bounded_embedding():
    model, rows = Small(), torch.tensor([1, 2, 2, 0], device=DEVICE)
    model.between = Doing(lambda x: x + model.table(rows))
    model.table = nn.Embedding(3, 4, max_norm=0.5)
    return model


@pytest.mark.parametrize("make", [_with_a_cache, _with_a_queue, _with_a_bounded_embedding])
def test_a_state_that_forward_keeps(programs, make):
    assert_as_stock(lambda m: [*training(m), *training(m)], make)
    assert len(programs) >= 2 * CALLS


def test_biases_change_between_forward_and_backward(programs):
    def make():
        depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)
        return nn.Sequential(*(e for layer in (depthwise, *norms) for e in (layer, nn.SiLU())))

    @torch.no_grad()
    def shift(model):
        for layer in model[::2]:
            layer.bias.add_(1)

    def shifting(model):
        for _ in range(CALLS):
            y = model(image())
            shift(model)
            y.square().sum().backward()
            yield gradients(model)

    assert_as_stock(shifting, make)
    assert len(programs) == CALLS


@pytest.mark.parametrize("way", [lambda w: w.data, torch.Tensor.detach, lambda w: w])
def test_a_weight_that_forward_clamps(programs, way):
    class Clamping(Small):
        def forward(self, x):
            with torch.no_grad():
                way(self.head.weight).clamp_(-0.1, 0.1)
            return super().forward(x)

    assert_as_stock(training, Clamping)
    assert len(programs) >= CALLS


def test_the_models_own_errors(programs):
    def checking(x):
        if x.shape[0] > 2:
            raise ValueError("too many")
        assert x.max() < 1e3
        return x

    def misusing(model):
        with pytest.raises(ValueError, match="too many"):
            model(image(3))
        yield model(image())
        with pytest.raises(AssertionError):
            model(image() * 1e6)

    assert_as_stock(misusing, lambda: Small(checking))
    assert programs


def test_a_warning_that_is_given_once_ends_no_graph(programs, monkeypatch):
    told, logger = [], logging.getLogger("a model")
    once = functools.cache(lambda _, text: told.append(text))
    monkeypatch.setattr(logging.Logger, "warning_once", once, raising=False)
    assert_as_stock(training, lambda: Small(lambda x: logger.warning_once("old") or x))
    assert (told, len(programs)) == (["old"], CALLS)


def test_an_island_of_float32_has_a_backward_in_float32(programs):
    def under_autocast(model):
        x = (image() * 30).requires_grad_()
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model(x)
        yield grad(y, x, torch.randn_like(y))

    assert_as_stock(under_autocast, lambda: Doing(_island))
    assert programs


def test_a_later_choice_of_attentions_kernel(programs):
    def choosing(model):
        yield model(x := image())
        with sdpa_kernel(SDPBackend.MATH):
            yield model(x)

    assert_as_stock(choosing, lambda: Doing(lambda x: F.scaled_dot_product_attention(x, x, x) * 2))
    assert ["dot_product" in each.source for each in programs] == [True, False]


def _dual(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(image(), image()))).tangent


def _counted(model):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(image())
    return counter.get_total_flops()


def _in_anomaly_mode(model):
    with torch.autograd.set_detect_anomaly(True):
        return model(image())


def _compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)(image())


WATCHERS = {
    "forward mode": _dual,
    "vmap": lambda model: torch.func.vmap(model)(image()[:, None]),
    "a dispatch mode": _counted,
    "anomaly mode": _in_anomaly_mode,
    "torch.compile": _compiled,
    "export": lambda model: torch.export.export(model, (image(),)).module()(image()),
    "strict export": lambda m: torch.export.export(m, (image(),), strict=True).module()(image()),
}
if hasattr(torch.jit, "trace"):
    WATCHERS["jit.trace"] = lambda model: torch.jit.trace(model, image())(image())


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", WATCHERS)
def test_the_stock_code_runs_under_a_watcher(programs, name):
    def watched(model):
        yield model.eval()(image())
        yield WATCHERS[name](model)
        yield model(image())

    assert_as_stock(watched)
    assert len(programs) == 2 + (name == "jit.trace")  # which calls the model to check the trace
