"""Random programs give the same results when patched. These are in float64, on PyTorch's ops."""

import collections
import copy
import itertools
import random

import pytest
import torch
from torch import nn

from hybridops._dispatch import dispatcher
from hybridops._ops.gemm import rules as products
from hybridops._ops.scale_shift import expression, fork
from parity import LAYOUTS, lay_out
from patching import assert_patch_keeps, assert_routines_keep, runs_as, step
from test_patch_purity import data, model_of

pytestmark = [pytest.mark.portable, pytest.mark.usefixtures("fusing_anywhere")]

USUAL = (
    *("self.bn({})", "self.other({})", "self.gn({})", "self.tail({})", "self.instance({})"),
    *("self.conv({})", "self.conv({})", "F.conv2d({}, self.conv.weight, self.bn.bias, 1, 1)"),
    *("self.relu({})", "self.relu_({})", "F.silu({})", "({}).tanh()", "self.skip({})"),
    *("({} + {})", "({} + {})", "({}).add_({})", "({} * 0.5)", "({} if flag else {})"),
    *("({} + t)", "({} * (1 + t) + t)", "(({} + {}) / 1.5)", "(self.gamma * {})", "({}).mul_(t)"),
    *("self.frozen({})", "self.drop({})", "self.wrapped(self.conv({}))", "self.quick(self.gn({}))"),
    *("self.gn(self.conv({}) + t)", "self.conv(({}).contiguous())"),
    *("F.avg_pool2d(self.up({}), 2)", "F.max_pool2d(self.grow({}), 2)"),
    "self.conv(F.pad({}, (1, 1)))[..., 2:]",
    *("(self.frozen({}) + self.frozen({}))", "self.up(F.max_pool2d({}, 2))"),
)
ROWS = (
    *("self.rows.ln({})", "self.rows.rms({})", "self.rows.llama({})", "self.rows.gemma({})"),
    *("self.rows.linear({})", "({} + self.rows.linear({}))", "self.rows.ln({} + {})"),
    *("(F.silu({}) * {})", "({} * self.rows.act({}))", "(F.normalize({}) * 2 * self.gamma)"),
    *("({} + {})", "({}).to(a.dtype)", "({} * self.rows.ln.weight + self.rows.ln.bias)"),
    *("({} * (b.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt())", "self.skip({})"),
    *("F.glu(({}).repeat(1, 2, 1, 1), 1)", "({}).add_({})", "F.gelu(self.rows.linear({}))"),
    "F.layer_norm(({}).permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2)",
    "self.rows.ln({}).transpose(2, 3)",
    "self.rows.llama(({}).transpose(1, 2)).transpose(1, 2)",
    "self.rows.gemma(({}).transpose(2, 3))",
    "self.rows.ln(self.conv({}))",
    "({}).clone().contiguous()",
)
NEAR_MISSES = (
    *(
        "({} * a[:, :1].cos())",
        "({} + b[:1])",
        "({} + 2)",
        "(a * a.new_ones(a.shape[1], 1, 1) if flag else a + a)",
        "({} * -1 - t)",
        "({} / (2 + t))",
    ),
    *("({} + t.float())", "({} * ({}).sigmoid())", "({} + a.mT)", "({} * a.new_ones(b.shape[3]))"),
    *(
        "F.interpolate(F.interpolate({}, size=9), size=6)",
        "self.bn({} + t)",
        "({} * torch.rand(()))",
    ),
)
MEDDLING = (
    *("({} + self.halved)", "({} * self.spread)", "({} - mean)", "(mean * {})", "({} + mean)"),
    *("({} * self.other.running_var[:, None, None])", "({} + (h * 1))", "({} * t.mul_(0.5))"),
    *(f"self.wavering[{i}]({{}})" for i in range(3)),
)
STATEMENTS = (
    *["{v} = {e}"] * 8,
    *("{v} += {e}", "{v} += {e}", "{v} *= 0.5", "{v} /= 2", "{v} *= t", "{e}", "t += 0.1"),
    *("kept.append({v})", "flag = not flag", "if flag: return {e}, kept"),
    *("slots[0] = {v}", "{v} = slots[0]", "slots[0] *= 0.5"),
)
MEDDLING_STATEMENTS = (
    *("self.held = {v}", "{v} = self.halved", "flag = flag and h[0]", "self.conv.bias.mul_(0.9)"),
)


def random_body(draw, meddles, statements=STATEMENTS, ending=", kept"):
    usual = draw.choice([USUAL, USUAL, ROWS, USUAL + ROWS])

    def term(depth):
        if depth == 0 or draw.random() < 0.3:
            return draw.choice("abc")
        (forms,) = draw.choices([usual, NEAR_MISSES, MEDDLING], [7, 1.5, 1.5 * meddles])
        return draw.choice(forms).format(term(depth - 1), term(depth - 1))

    def block(indent, in_loop):
        loops = ["for _ in range(2):"]
        loops += ["for _ in h:", "for c in (a.mul_(k) for k in (2, 0.5)):"] * meddles
        for _ in range(draw.randint(1, 5 - indent)):
            opening = draw.choice(["if flag:", "if flag:", "with torch.no_grad():", *loops])
            if indent < 2 and draw.random() < 0.2:
                yield "    " * indent + opening
                yield from block(indent + 1, in_loop or opening in loops)
                continue
            forms = statements + MEDDLING_STATEMENTS * meddles
            forms += ("if flag: break", "if flag: continue") * in_loop
            yield "    " * indent + draw.choice(forms).format(v=draw.choice("abc"), e=term(2))

    yield "b, c, kept, flag, t = a * 2, a * 3, [], self.training, a[:, :, :1, :1].cos() / 2"
    yield "slots = [b]"
    if meddles:
        yield "self.held, h, mean = b, Halving(a), self.bn.running_mean[:, None, None]"
    yield from block(0, False)
    yield f"return {term(2)}{ending}"


def runs(model, x):
    """In one layout, a norm of PyTorch's keeps a copy, and so lets its input be changed."""
    try:
        for training, layout in itertools.product((False, True), LAYOUTS):
            step(model.train(training), lay_out(x, layout))
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("differentiates", [False, True])
def test_random_programs(tmp_path, request, monkeypatch, differentiates):
    """Without gradients, any change in place is allowed, and so all of them can be tried."""
    draw, count = random.Random(0), 3000 if request.config.getoption("full") else 150
    met = collections.Counter()
    monkeypatch.setattr(products, "_LEAST", 1)
    for number in range(count):
        model, text = model_of(tmp_path, random_body(draw, not differentiates), f"f{number}")
        monkeypatch.setattr(expression, "_WORTH_A_KERNEL", draw.choice([400, 1 << 18]))
        x = lay_out(data(), layout := draw.choice(LAYOUTS))
        model.conv.weight.data = lay_out(model.conv.weight.data, layout)
        with torch.set_grad_enabled(differentiates):
            if not differentiates or runs(model, x):
                patched = assert_patch_keeps(
                    model, x, msg=lambda m, text=text: f"{m}\n{text}", atol=1e-5, rtol=1e-5
                )
                met.update({word for each in runs_as(patched, x) for word in each.split()})
    ops = "layer_norm rms_norm normalize linear gated glu "
    ops += "batch_norm group_norm instance_norm scale_shift upsample_nearest"
    assert met.keys() >= {
        *ops.split(),
        *["bias", "scale", "shift", "add", "div", "mul", "quick_gelu", "gelu_tanh", "max_pool2d"],
    }
    assert met["bias"] > count / 5


class Around(nn.Module):
    """It is not pure. So an op waits as each of its blocks begins, and one may as that ends."""

    def __init__(self, block):
        super().__init__()
        self.block, self.conv, self.bn = block, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        self.seen = True
        y = self.block(self.bn(self.conv(x)).relu())
        return self.bn(self.block(self.conv(y) + x) + x).relu()


@pytest.mark.parametrize("differentiates", [False, True])
def test_random_programs_as_routines(tmp_path, request, monkeypatch, followed, differentiates):
    draw, count = random.Random(1), 1500 if request.config.getoption("full") else 60
    pure = tuple(each for each in STATEMENTS if "kept" not in each and "slots[0] " not in each)
    monkeypatch.setattr(products, "_LEAST", 1)
    monkeypatch.setattr(fork, "_LEAST", 1)
    met = collections.Counter()
    for number in range(count):
        meddles = not differentiates and draw.random() < 0.2
        body = random_body(draw, meddles, draw.choice([pure] * 4 + [STATEMENTS]), "")
        body = [each.replace("with torch.no_grad()", "if not flag") for each in body]
        model, text = model_of(tmp_path, body, f"f{number}")
        model = Around(model).double() if text.count("return") == 1 else model
        monkeypatch.setattr(expression, "_WORTH_A_KERNEL", draw.choice([400, 1 << 18]))
        x, casts = lay_out(data(), draw.choice(LAYOUTS)), draw.random() < 0.3
        model, x = (model.float(), x.float()) if casts else (model, x)
        autocast = torch.autocast("cpu", enabled=casts, cache_enabled=False)
        with torch.set_grad_enabled(differentiates), autocast:
            if not (differentiates or casts) or runs(copy.deepcopy(model), x):
                followed.clear()
                model.train(draw.random() < 0.5)
                assert_routines_keep(model, x, steps=7, msg=lambda m, text=text: f"{m}\n{text}")
                met.update({"tried", *followed})
        dispatcher.forget()
    assert met["tried"] > count / 2
    assert met["Model"] > met["tried"] / 3
