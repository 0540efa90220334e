"""Where sizes keep changing, a traced tape serves those that have never come."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hybridops
from compiling import assert_near, compiled, shown, step
from hybridops._dispatch import dispatcher
from hybridops._ops.gemm import products
from hybridops._runtime import backends
from hybridops._runtime.replaying import replay, traced
from hybridops._runtime.replaying.traced import Formulas
from hybridops.compat.causal_conv1d import causal_conv1d_fn
from hybridops.tune import hints
from hybridops.tune.search import Answer
from parity import DEVICE, GPUS
from problems import PROBLEM

pytestmark = pytest.mark.usefixtures("dispatched", "full_precision")
LAST = torch.channels_last


def leaf(*shape, **options):
    return torch.empty(shape, device=DEVICE, **options).normal_().requires_grad_()


def group_norm(x, weight, bias):
    return hybridops.group_norm(x, 4, weight, bias, activation="silu")


def batch_norm(x, residual, weight, mean, var):
    options = {"training": True, "residual": residual, "activation": "relu"}
    return hybridops.batch_norm(x, mean, var, weight, **options)


def statistics(channels):
    return [torch.ones(channels, device=DEVICE) for _ in range(2)]


# Each is a function, and what makes its arguments for a length.
CASES = {
    "layer_norm": (
        lambda x, weight, bias: hybridops.layer_norm(x, (24,), weight, bias),
        lambda n: [leaf(2, n, 24), leaf(24), leaf(24)],
    ),
    "add_rms_norm": (
        lambda x, residual, weight: hybridops.add_rms_norm(x, residual, 16, weight),
        lambda n: [leaf(n, 16), leaf(n, 16), leaf(16)],
    ),
    "layer_norm over channels": (
        lambda x, weight: hybridops.layer_norm(x, 8, weight, dim=1),
        lambda n: [leaf(1, 8, n), leaf(8)],
    ),
    "group_norm": (group_norm, lambda n: [leaf(2, 8, n), leaf(8), leaf(8)]),
    "group_norm, channels-last": (
        group_norm,
        lambda n: [leaf(2, 16, 2, n, memory_format=LAST), leaf(16), leaf(16)],
    ),
    "group_norm of a batch": (group_norm, lambda n: [leaf(n // 4, 8, 8), leaf(8), leaf(8)]),
    "depthwise_conv1d": (
        lambda x, weight: hybridops.depthwise_conv1d(x, weight, padding=2, activation="silu"),
        lambda n: [leaf(2, 4, n), leaf(4, 1, 5)],
    ),
    "causal_conv1d_fn": (
        lambda x, weight, bias: causal_conv1d_fn(x.mT, weight, bias, activation="silu"),
        lambda n: [leaf(2, n, 8), leaf(8, 4), leaf(8)],
    ),
    "gated": (
        lambda x, gate: hybridops.gated(x, gate, activation="silu"),
        lambda n: [leaf(n, 16), leaf(n, 16)],
    ),
    "rope": (
        lambda q, k, *tables: hybridops.rope(q.transpose(1, 2), k.transpose(1, 2), *tables),
        lambda n: [leaf(2, n, 4, 16), leaf(2, n, 2, 16), *(leaf(n, 16).detach() for _ in "cs")],
    ),
    "rope with a norm": (
        lambda x, table, w: hybridops.rope(x, x, table, table, q_weight=w, interleaved=True),
        lambda n: [leaf(n, 2, 16), leaf(n, 1, 16).detach(), leaf(16)],
    ),
    "upsample_nearest": (
        lambda x: hybridops.upsample_nearest(x, 2),
        lambda n: [leaf(1, 8, 2, n, memory_format=LAST)],
    ),
    "batch_norm": (
        batch_norm,
        lambda n: [*(leaf(2, 8, 1, n, memory_format=LAST) for _ in "xr"), leaf(8), *statistics(8)],
    ),
}


def count_new(function, make, lengths, dispatched, reference=None, tolerance=1e-4):
    """Checks each length, and tells how many went through Python."""
    count = 0
    for length in lengths:
        inputs, before = make(length), len(dispatched)
        found = step(function, inputs)
        count += len(dispatched) > before
        with hybridops.use_backend("torch"):
            expected = step(reference or function, inputs)
        assert_near(found, expected, tolerance)
    return count


def lengths(first=33, end=64, stride=2):
    found = list(range(first, end, stride))
    random.Random(0).shuffle(found)
    return found


@pytest.mark.parametrize("name", CASES)
def test_new_sizes_of_an_op_skip_python(name, dispatched):
    assert count_new(*CASES[name], lengths(), dispatched) <= 8


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_sizes_of_any_kind_are_right(name, dispatched):
    assert count_new(*CASES[name], lengths(1, 48, 1), dispatched) < 47


def attention(q, k, bias):
    scores = (q @ k.mT / 3 + bias).softmax(-1)
    return F.layer_norm(scores @ k + q, (16,)).tanh()


def test_new_sizes_of_a_graph_skip_python(dispatched):
    def make(n):
        return [leaf(2, n, 16), leaf(2, n, 16), leaf(n)]

    function = compiled(attention, dynamic=True)
    assert count_new(function, make, lengths(65, 80), dispatched, attention) <= 5


@torch.no_grad()
def test_a_number_that_keeps_changing_skips_python_too(dispatched):
    def scaled(x, factor):
        return x.sin() * factor

    function, x = compiled(scaled, dynamic=True), leaf(4)
    assert count_new(function, lambda n: [x, n / 7], range(2, 50), dispatched, scaled) < 40


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_over_changing_lengths_avoids_cudnn(is_masked):
    def attend(x, mask):
        heads = x.transpose(1, 2)
        with torch.autocast("cuda", torch.bfloat16):
            return F.scaled_dot_product_attention(heads, heads.sin(), heads, mask)

    def make(n):
        return [leaf(2, n, 4, 64), (leaf(2, 1, n, n) > -1) if is_masked else None]

    with shown() as graphs:
        count_new(compiled(attend, dynamic=True), make, [40, 57], [], attend, 2e-2)
    assert "_scaled_dot_product_" in graphs["forward"]
    assert "cudnn" not in graphs["forward"] + graphs["backward"]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), shown() as graphs:
        count_new(compiled(attend, dynamic=True), make, [40], [], attend, 2e-2)
    assert "cudnn" in graphs["forward"]


@pytest.mark.gpu
def test_products_of_changing_sizes_need_no_search(monkeypatch):
    def twice(x, first, second):
        with torch.autocast("cuda", torch.bfloat16):
            return F.linear(F.linear(x, first).relu(), second)

    monkeypatch.setattr(dispatcher, "decide", None)
    weights = [leaf(512, 512) for _ in range(2)]
    count_new(
        compiled(twice, dynamic=True),
        lambda n: [leaf(n, 512), *weights],
        [600, 701],
        [],
        twice,
        2e-2,
    )


@pytest.mark.gpu
@pytest.mark.triton_too
@pytest.mark.parametrize(("setting", "rank"), [*(("cuda", n) for n in range(4)), ("triton", 0)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=["planar", "last"])
@pytest.mark.parametrize("varying", ["width", "batch"])
def test_each_kind_of_plan_is_right_at_other_sizes(
    monkeypatch, dispatched, setting, rank, layout, varying
):
    def one_candidate(*arguments, usual=backends.candidates):
        kinds = {
            (e.config.meeting, bool(e.config.teams), e.config.held > 0): e
            for e in usual(*arguments)
        }
        return [[*kinds.values()][rank % len(kinds)]]

    def make(n):
        shape = (4, 64, 64, 8 * n) if varying == "width" else (n, 64, 64, 96)
        return [leaf(*shape, memory_format=layout), leaf(64), leaf(64)]

    monkeypatch.setenv("HYBRIDOPS_BACKEND", setting)
    monkeypatch.setattr(backends, "candidates", one_candidate)
    monkeypatch.setattr(hints, "load", lambda *_: ())
    monkeypatch.setattr(hints, "load_bucket", lambda *_: ())
    assert count_new(group_norm, make, lengths(33, 65, 1), dispatched) < 32


def test_a_bad_size_is_still_an_error(dispatched):
    function, make = CASES["add_rms_norm"]
    assert count_new(function, make, lengths(33, 48), dispatched) < 8
    with pytest.raises(RuntimeError, match="does not broadcast"):
        function(leaf(40, 16), leaf(42, 16), leaf(16))
    with pytest.raises(RuntimeError, match="same shape as normalized_shape"):
        function(leaf(40, 16), leaf(40, 16), leaf(24))
    assert count_new(function, lambda n: [leaf(n, 32)[:, :16], *make(n)[1:]], [40], dispatched) == 1


def test_a_checkpoint_does_not_notice_the_tracing(dispatched):
    function, make = CASES["layer_norm"]

    def checkpointed(*inputs):
        return checkpoint(lambda *given: function(*given).sin(), *inputs, use_reentrant=False)

    assert count_new(checkpointed, make, lengths(), dispatched) <= 8


def test_under_deterministic_algorithms_a_size_has_its_own_plan(dispatched):
    torch.use_deterministic_algorithms(True)
    try:
        assert count_new(*CASES["layer_norm"], lengths(33, 48), dispatched) == 8
    finally:
        torch.use_deterministic_algorithms(False)


@torch.no_grad()
def test_a_new_winner_drops_only_the_tapes_that_hold_its_guess(dispatched):
    (function, make), others = CASES["layer_norm"], [leaf(2, 8, 6), leaf(8), leaf(8)]
    for _ in range(2):
        function(*make(5))
    [(key, guess)] = (dispatcher._provisional or dispatcher._chosen).items()
    dispatcher.forget()
    dispatcher._provisional[key] = guess
    for _ in range(3):
        function(*make(5)), group_norm(*others)
    dispatched.clear()
    epoch, winner = replay.epoch, type(guess)(guess.problem, guess.candidate, guess.index)
    winner.candidate = guess.candidate._replace(config=None)
    dispatcher._adopt(key, Answer(winner, "tuned"))
    for _ in range(3):
        function(*make(5)), group_norm(*others)
    assert dispatched == [guess.problem]
    assert replay.epoch > epoch


def holds(formulas, numbers):
    """The values of all places, or None if a guard fails. So does arithmetic.h."""
    guards = {"<": operator.lt, "l": operator.le, "=": operator.eq, "n": operator.ne}
    values = list(numbers)
    for sign, *operands in formulas.lines:
        pair = [values[e.place] if isinstance(e, traced.Traced) else e for e in operands]
        if sign not in guards:
            values.append(traced._ARITHMETIC[sign](*pair))
        elif not guards[sign](*pair):
            return None
    return values


def test_formulas_agree_with_python_wherever_their_guards_hold():
    def sizes(a, b):
        blocks = min(-(-a // 8) * b, 200)
        return (
            blocks,
            (1 << (a + b).bit_length()) - a,
            b if a % 3 else range(b)[-1],
            max(a / b, 1.5),
        )

    passed = 0
    for a, b in [(9, 2), (17, 5), (30, 7), (61, 40)]:
        formulas = Formulas([a, b])
        results = sizes(*formulas.inputs)
        for numbers in ((x, y) for x in range(2, 70) for y in range(2, 45)):
            if values := holds(formulas, numbers):
                assert traced.mapped(lambda e, v=values: v[e.place], results) == sizes(*numbers)
                passed += 1
    assert passed > 100


@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_traced_plan_is_the_plan_of_each_size_that_passes_its_guards(
    name, channels_last, direction
):
    def plan_for(spatial, candidate):
        sized = problem._replace(spatial=spatial)
        own = backends.resized(sized, candidate, GPUS[1])
        return own and backends.plan(sized, own, GPUS[1])

    options = {"direction": direction, "channels_last": channels_last, "running": None}
    problem, passed = PROBLEM._replace(channels=64, groups=8, spatial=24000, **options), 0
    for candidate in backends.candidates(problem, name, GPUS[1]):
        formulas = Formulas([problem.spatial])
        plan = plan_for(*formulas.inputs, candidate)
        assert traced.mapped(traced.value_of, plan) == backends.plan(problem, candidate, GPUS[1])
        for spatial in range(17000, 32000, 124):
            if values := holds(formulas, [spatial]):
                found = traced.mapped(lambda each, v=values: v[each.place], plan)
                assert found == plan_for(spatial, candidate)
                passed += 1
    assert passed > 20


@pytest.mark.gpu
def test_a_fused_loss_takes_new_sizes_without_a_search(monkeypatch):
    def stock(x, matrix, target):
        return F.cross_entropy(F.linear(x, matrix), target)

    searched, find = [], products._products
    monkeypatch.setattr(products, "_products", lambda *e: searched.append(e) or find(*e))
    for rows in range(530, 1000, 56):
        searched.clear()
        inputs = leaf(rows, 64), leaf(520, 64), torch.randint(520, (rows,), device=DEVICE)
        assert_near(step(hybridops.linear_cross_entropy, inputs), step(stock, inputs), 1e-4)
        assert searched or rows > 530
    assert not searched


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [range(9, 17), range(1100, 2000, 111)])
def test_products_take_new_sizes_without_a_search(monkeypatch, rows, autocast):
    @torch.autocast("cuda", torch.bfloat16, enabled=autocast)
    def layers(x, first, bias, second):
        return F.linear(F.linear(x, first, bias).tanh(), second) + x

    searched, find = [], products._products
    monkeypatch.setattr(products, "_products", lambda *e: searched.append(e) or find(*e))
    weights = [
        (leaf(*shape) / 16).detach().requires_grad_() for shape in ((512, 264), [512], (264, 512))
    ]
    ours = compiled(layers, dynamic=None)
    for count in rows:
        searched.clear()
        inputs = leaf(count, 264), *weights
        assert_near(step(ours, inputs), step(layers, inputs), 2e-2 if autocast else 1e-4)
        assert searched or count != rows[1]
    assert not searched
