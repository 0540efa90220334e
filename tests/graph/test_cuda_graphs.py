"""A program that is replayed as a CUDA graph behaves as the stock code does."""

import copy
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import replaying
from compiling import assert_near, assert_same_layouts, compiled
from hybridops._dispatch import dispatcher
from hybridops._graph import stages
from hybridops._graph.cuda_graphs import captured, launcher, pool
from hybridops._graph.cuda_graphs.pace import Pace
from hybridops._graph.cuda_graphs.recording import Recording
from hybridops._runtime import building
from hybridops._runtime.replaying import replay
from hybridops.tune import background
from parity import DEVICE

pytestmark = [
    pytest.mark.usefixtures("kernels", "full_precision"),
    pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor"),
]
STEPS = 6
MIB = 1 << 20


@pytest.fixture
def replays(monkeypatch):
    return replaying.force_replays(monkeypatch)


def draw(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def block(dropout=0.3):
    layers = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.SiLU(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(16, 4)).to(DEVICE)


def train(model, number):
    x = draw(6, 8, requires_grad=True)
    model.zero_grad()
    (y := model(x)).square().sum().backward()
    return y, x, x.grad, [each.grad for each in model.parameters()]


def assert_same_steps(step, function, steps=STEPS, tolerance=1e-4, **options):
    """All that `step(function, number)` gives is kept, and compared only at the end."""
    found = []
    for each in (compiled(copy.deepcopy(function), **options), copy.deepcopy(function)):
        torch.manual_seed(0)
        results = [step(each, number) for number in range(steps)]
        state = [*each.state_dict().values()] if isinstance(each, nn.Module) else []
        found.append((results, state, draw(2), torch.rand(2)))
    assert_near(*found, tolerance)
    assert_same_layouts(*found)


def test_results_gradients_statistics_and_dropout_are_stocks(replays):
    assert_same_steps(train, block())
    assert replays == ["forward", "backward"] * (STEPS - 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(replays, mode):
    with mode():
        assert_same_steps(lambda model, _: (x := draw(6, 8), model(x)), block().eval())
    assert replays == ["forward"] * (STEPS - 3)


def test_the_setting_turns_them_off(replays, monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_GRAPHS", "0")
    assert_same_steps(train, block())
    assert not replays
    monkeypatch.setenv("HYBRIDOPS_GRAPHS", "maybe")
    with pytest.raises(ValueError, match="HYBRIDOPS_GRAPHS is 'maybe'"):
        compiled(block())(draw(6, 8))


def test_two_forwards_may_precede_a_backward(replays):
    def step(model, _):
        model.zero_grad()
        inputs = draw(6, 8), draw(6, 8)
        ((first := model(inputs[0])) * (second := model(inputs[1]))).sum().backward()
        return inputs, first, second, [each.grad for each in model.parameters()]

    assert_same_steps(step, block(), steps=10)
    assert replays[-4:] == ["forward", "forward", "backward", "backward"]


@pytest.mark.parametrize("is_reversed", [True, False])
def test_a_backward_borrows_the_pool_of_a_later_forward(replays, is_reversed):
    def step(model, number):
        losses = [model(draw(6, 8)).square().sum() for _ in range(4)]
        order = losses[::-1] if is_reversed or number < 3 else losses
        return [torch.autograd.grad(each, [*model.parameters()]) for each in order]

    assert_same_steps(step, block(), steps=4)
    assert replays[-8 + (not is_reversed) :] == ["forward"] * 4 + ["backward"] * (3 + is_reversed)


def test_gradients_accumulate(replays):
    def step(model, _):
        model(x := draw(6, 8)).square().sum().backward()
        return x, next(model.parameters()).grad.clone()

    assert_same_steps(step, block())
    assert "backward" in replays


@pytest.mark.parametrize("change", ["written", "data", "replaced"])
def test_a_weight_may_change(replays, change):
    def step(model, number):
        layer, values = next(each for each in model.modules() if type(each) is nn.Linear), None
        if number == 5:
            values = layer.weight.data
            if change == "written":
                values.copy_(draw(16, 8))
            elif change == "data":
                layer.weight.data = draw(16, 8)
            else:
                layer.weight = nn.Parameter(draw(16, 8))
        return values, train(model, number)

    assert_same_steps(step, block(), steps=10)
    assert len(replays) == (14 if change == "written" else 8)


def test_a_weight_may_move_between_forward_and_backward(replays):
    def step(model, number):
        y = model(x := draw(6, 8, requires_grad=True))
        if number == 4:
            before = (weight := next(model.parameters())).data
            weight.data = before.clone()
            if type(model) is not nn.Sequential:  # stock has saved a view of it
                before.fill_(torch.nan)
        y.square().sum().backward()
        return x, x.grad

    assert_same_steps(step, block(), steps=5)
    assert replays == ["forward", "backward", "forward"]


def test_a_weight_that_changes_before_backward_is_an_error(replays):
    model = compiled(block())
    for number in range(4):
        train(model, number)
    y = model(draw(6, 8, requires_grad=True))
    with torch.no_grad():
        next(model.parameters()).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.square().sum().backward()
    assert replays == ["forward", "backward", "forward"]


def test_an_input_that_has_stayed_may_move(replays):
    inputs = [draw(6, 8)] * 5 + [draw(6, 8) for _ in range(3)]
    with torch.no_grad():
        assert_same_steps(lambda model, n: model(inputs[n]), block().eval(), steps=len(inputs))
    assert len(replays) == 5


@pytest.mark.parametrize("kind", ["retained", "second derivative", "other strides"])
def test_an_unusual_backward_follows_a_replayed_forward(replays, kind):
    def step(model, number):
        if number != 4:
            return train(model, number)
        y = model(x := draw(6, 8, requires_grad=True))
        if kind == "other strides":
            return torch.autograd.grad(y.sum(), x)
        deeper = kind == "second derivative"
        [first] = torch.autograd.grad(y.square().sum(), x, retain_graph=True, create_graph=deeper)
        other = model(draw(6, 8, requires_grad=True))
        return other, torch.autograd.grad(y.sin().sum() + first.square().sum(), x)

    assert_same_steps(step, block(), tolerance=1e-3)
    assert replays[:3] == ["forward", "backward", "forward"]


def test_each_result_has_a_backward_of_its_own(replays):
    def both(x, y):
        return (x @ x.T).tanh() @ x, (y @ y.T).sigmoid() @ y

    def step(function, number):
        inputs = [draw(4, 4, requires_grad=True) for _ in range(2)]
        first, second = function(*inputs)
        first.square().sum().backward()
        if number == 4:
            function(*(draw(4, 4, requires_grad=True) for _ in range(2)))[
                0
            ].square().sum().backward()
            second.square().sum().backward()
        return inputs, [each.grad for each in inputs]

    assert_same_steps(step, both)
    assert replays == ["forward", "backward"] * 4


def test_results_keep_their_strides_and_their_aliasing(replays):
    def views(x, wide):
        y = (x * wide).sin().t()
        return y, y[1:], x[0], *(x + 1).split(2), y.cumsum(0)[:, ::2], y > 0, x.shape[0] * 2

    def step(function, _):
        x, wide = draw(4, 12)[:, ::2], draw(6).expand(4, 6)
        found = function(x, wide)
        for each in (found[0], found[3], x):
            each.add_(1)
        return found, wide

    assert_same_steps(step, views)
    assert len(replays) == STEPS - 3


def test_an_input_that_changes_in_place_tells_autograd(replays):
    def update(total, x):
        return total.add_(x.sin()).cos()

    function, total, x = compiled(update), draw(5), draw(5)
    due = total + STEPS * x.sin()
    for _ in range(STEPS):
        version = total._version
        function(total, x)
        assert total._version > version
    torch.testing.assert_close(total, due)
    assert replays


def test_a_float_may_change(replays):
    def step(function, number):
        return (x := draw(5)), function(x, (0.5, 0.25, 2.0, -3.0)[number % 4])

    assert_same_steps(step, lambda x, p: (1 / (x * p)).tanh(), steps=24)
    assert len(replays) >= 9


def test_sizes_that_recur_have_graphs_of_their_own(replays):
    def step(model, number):
        model(x := draw(3 + number % 3, 8, requires_grad=True)).square().sum().backward()
        return x, x.grad

    assert_same_steps(step, block(), steps=15, dynamic=True)
    assert len(replays) == 12


@torch.library.custom_op("hybridops_tests::kept", mutates_args=())
def kept(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x.cpu().sort().values.to(x.device)


KEPT = []
kept.register_fake(torch.empty_like)


def test_what_cannot_be_captured_runs_between_the_graphs(replays):
    def mixed(x, on_host):
        y = F.dropout(x.sin(), 0.5)[:, [0, 2]] + torch.rand(2).to(x.device)
        torch.rand([])
        y = kept(F.dropout(y, 0.5) * on_host.exp().to(x.device))
        return F.dropout(y.cos(), 0.5), y.sum().cpu()

    KEPT.clear()
    assert_same_steps(lambda f, _: (inputs := (draw(5, 4), torch.randn(2)), f(*inputs)), mixed)
    assert_near(KEPT[:STEPS], KEPT[STEPS:], 1e-4)
    assert len(replays) == STEPS - 3


def test_a_size_that_depends_on_values_rules_them_out(replays):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_steps(lambda f, _: f(draw(50)), lambda x: x[x.sin() > 0].cos().sum())
    assert not replays


@pytest.mark.parametrize(("indices", "found"), [((1, 1), 1), ((0, 1), -1), ((), -1)])
def test_a_graph_must_keep_to_one_gpu(indices, found):
    graph = torch.fx.Graph()
    for device in ("cpu", *(f"cuda:{each}" for each in indices)):
        graph.placeholder("x").meta["val"] = mock.Mock(torch.Tensor, device=torch.device(device))
    assert stages._only_gpu(graph) == found


def test_a_checkpoint_gets_the_saved_tensors(replays):
    def step(model, number):
        x = draw(6, 8, requires_grad=True)
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
        return x.grad

    assert_same_steps(step, block().eval())
    assert not replays


def test_a_new_winner_means_a_new_capture(replays):
    def step(model, number):
        if number == 4:
            replay.forget()
        return train(model, number)

    assert_same_steps(step, block(), steps=8)
    assert replays == ["forward", "backward"] * 2


def test_replays_go_on_while_the_kernels_of_another_graph_compile(replays, monkeypatch):
    def step(model, number):
        monkeypatch.setattr(dispatcher.background, "has_fallbacks", number == 4)
        return train(model, number)

    assert_same_steps(step, block())
    assert replays == ["forward", "backward"] * (STEPS - 3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("share", [0.3, 0.9], ids=["forward", "backward"])
def test_a_capture_that_is_cut_short_has_changed_nothing(replays, monkeypatch, error, share):
    calls, usual, fatal = itertools.count(), captured.Captured._call, -1

    def call(*args, **kwargs):
        if next(calls) == fatal:
            raise error
        return usual(*args, **kwargs)

    def step(model, number):
        x = draw(6, 8)
        try:
            y = model(x)
        except KeyboardInterrupt:
            y = model(x)
        return x, y, torch.autograd.grad(y.square().sum(), [*model.parameters()])

    monkeypatch.setattr(captured.Captured, "_call", call)
    assert_same_steps(step, block(), steps=4)
    fatal = int((1 + share) * next(calls))
    replays.clear()
    assert_same_steps(step, block(), steps=9)
    assert next(calls) > fatal
    assert replays[-2:] == ["forward", "backward"]


@torch.no_grad()
def test_a_capture_holds_neither_its_input_nor_its_pool(replays, monkeypatch):
    recordings, usual = [], Recording.__init__
    monkeypatch.setattr(Recording, "__init__", lambda *a: recordings.append(usual(*a)))
    fast, inputs = compiled(block().eval()), [draw(6, 8) for _ in range(STEPS)]
    fast(inputs[0])
    gc.disable()
    try:
        while inputs[1:]:
            given = weakref.ref(inputs[-1])
            fast(inputs.pop())
            assert given() is None
    finally:
        gc.enable()
    assert (len(recordings), len(replays)) == (1, STEPS - 3)


def test_each_of_four_threads_gets_its_own_result(replays):
    model, inputs = block().eval(), [draw(6, 8) for _ in range(40 if DEVICE == "cuda" else 4)]
    fast, turn = compiled(model), threading.Semaphore(4 if DEVICE == "cuda" else 1)

    @torch.no_grad()
    def work(x):
        with turn:  # Triton's interpreter serves one thread at a time
            return fast(x)

    for x in inputs[:4]:
        work(x)
    with ThreadPoolExecutor(4) as threads:
        assert_near([*threads.map(work, inputs)], [*map(model, inputs)], 1e-4)
    assert len(replays) > 1


def test_nothing_is_captured_while_another_thread_may_use_the_gpu(replays):
    model, is_done = compiled(block()), False

    def busy():
        while not is_done:
            time.sleep(0.01)

    (thread := threading.Thread(target=busy)).start()
    try:
        for number in range(5):
            train(model, number)
    finally:
        is_done = True
        thread.join()
    assert not replays
    train(model, 0)
    assert replays


@pytest.mark.gpu
def test_each_of_two_streams_gets_its_own_result(replays):
    model, inputs = block().eval(), [draw(6, 8) for _ in range(40)]
    fast, streams, found = compiled(model), [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    with torch.no_grad():
        for number, x in enumerate(inputs):
            with torch.cuda.stream(streams[number % 2]):
                torch.cuda._sleep(300_000 * (number % 3))
                found.append(fast(x))
        torch.cuda.synchronize()
        assert_near(found, [*map(model, inputs)], 1e-4)
    assert len(replays) == 37


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_calls", [1, 3, 5])
@torch.no_grad()
def test_the_users_own_capture_holds_the_launches(replays, earlier_calls):
    model, x, graph = block().eval(), draw(6, 8), torch.cuda.CUDAGraph()
    fast = compiled(model)
    for _ in range(earlier_calls):
        fast(x)
    replays.clear()
    with torch.cuda.graph(graph):
        y = fast(x)
    assert not replays
    x.normal_()
    graph.replay()
    assert_near(y, model(x), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "waiting",
    [torch.linalg.eigvalsh, lambda x: torch.normal(x, x.exp()), lambda x: x.histc(4)],
    ids=["solver", "checked", "searching"],
)
def test_an_op_that_waits_for_the_gpu_runs_between_the_graphs(replays, waiting):
    def step(function, _):
        return (x := draw(5, 5)), function(x)

    assert_same_steps(step, lambda x: waiting((x @ x.T).tanh()).sin(), steps=8)
    assert len(replays) >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_dropout_of_attention_is_stocks_in_any_backward(replays, dtype):
    def step(function, number):
        x = draw(2, 2, 32, 16, dtype=dtype, requires_grad=True)
        y = function(x)
        y.backward(torch.ones_like(y), retain_graph=number == 4)
        return x, y, x.grad

    def attend(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), dropout_p=0.5)

    assert_same_steps(step, attend, tolerance=1e-2)
    assert replays == ["forward", "backward", "forward"]


@pytest.mark.gpu
def test_tuning_goes_on_behind_replays_and_its_winners_are_captured(replays, tuning, monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "1")
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    monkeypatch.setattr(background, "SHARE", 0.9)
    model, deadline = block(), time.monotonic() + 300
    fast, twin = compiled(model), copy.deepcopy(model)

    def assert_as_stock(seed):
        found = []
        for each in (fast, twin):
            torch.manual_seed(seed)
            found.append(train(each, 0))
        assert_near(*found, 1e-3)

    for seed in itertools.count():
        assert_as_stock(seed)
        building.hurry()
        if not dispatcher.background.has_tasks or time.monotonic() > deadline:
            break
    assert replays
    assert not dispatcher.background.has_tasks
    replays.clear()
    for seed in range(5):
        assert_as_stock(seed)
    assert replays[-2:] == ["forward", "backward"]


def wide():
    layers = [each for _ in range(4) for each in (nn.Linear(256, 256), nn.GELU())]
    return nn.Sequential(*layers).cuda()


def count_graphs():
    return sum(type(each) is pool.CudaGraph for each in gc.get_objects())


def settled(measure):
    gc.collect()
    torch.cuda.empty_cache()
    return measure()


@pytest.mark.gpu
def test_the_memory_comes_back_when_the_program_needs_it(replays):
    model, x = wide(), draw(32768, 256)
    fast = compiled(model)

    def step(function):
        model.zero_grad()
        function(x).square().mean().backward()
        return model[0].weight.grad

    due, total = step(model), torch.cuda.get_device_properties(0).total_memory
    for _ in range(5):
        step(fast)
    size = max(each.size for each in pool.all_on(0) if each.lease())
    assert size > 200 * MIB
    cap = torch.cuda.memory_reserved() + 3 * size
    try:
        torch.cuda.set_per_process_memory_fraction(cap / total)
        free = cap - torch.cuda.memory_allocated()
        filler = torch.full([free - size // 2], 0xFF, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    replays.clear()
    for _ in range(8):
        assert_near(step(fast), due, 1e-4)
    assert filler.min() == 0xFF
    assert 0 < len(replays) < 16


@pytest.mark.gpu
@pytest.mark.parametrize("end", ["del", "cpu"])
def test_the_memory_goes_with_the_model(replays, end):
    before = settled(torch.cuda.memory_reserved)
    fast, x = compiled(wide()), draw(65536, 256)
    for _ in range(5):
        fast(x).square().mean().backward()
    assert torch.cuda.memory_reserved() > before + 600 * MIB
    fast = fast.cpu() if end == "cpu" else None
    del x
    assert settled(torch.cuda.memory_reserved) < before + 300 * MIB
    assert "backward" in replays


@pytest.mark.gpu
def test_a_pool_that_two_graphs_share_never_doubles_a_steps_memory(replays):
    def most_reserved(model):
        before = settled(torch.cuda.memory_reserved)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            with torch.no_grad():
                for _ in range(5):
                    model(x[:64])
            for _ in range(5):
                model(x).square().mean().backward()
            replay.forget()
        return torch.cuda.max_memory_reserved() - before

    model, x = wide(), draw(131072, 256)
    due = most_reserved(model)
    assert due > 1000 * MIB
    assert most_reserved(compiled(model, dynamic=False)) < 1.25 * due + 256 * MIB
    assert replays.count("backward") == 4


@pytest.mark.gpu
def test_a_backward_that_never_comes_holds_no_more_with_time(replays):
    fast, x, reserved = compiled(wide()), draw(4096, 256), []
    for _ in range(30):
        y = fast(x)
        reserved.append(torch.cuda.memory_reserved())
    assert_near(y, fast._orig_mod(x), 1e-4)
    assert reserved[-1] == reserved[10]
    assert len(replays) == 27


@pytest.mark.gpu
@torch.no_grad()
def test_very_many_sizes_keep_few_graphs(replays, monkeypatch):
    monkeypatch.setattr(launcher, "_MAX_CASES", 4)
    model = block().eval()
    fast, before = compiled(model, dynamic=True), settled(count_graphs)
    for rows in range(20, 58):
        x = draw(rows, 8)
        assert_near([fast(x) for _ in range(5)], [model(x)] * 5, 1e-4)
    assert settled(count_graphs) <= before + 4
    assert len(replays) == 2 * 38


@pytest.mark.gpu
def test_the_pace_tells_who_waits():
    def measured(work, earlier_cycles=0):
        torch.cuda.synchronize()
        torch.cuda._sleep(earlier_cycles)
        pace = Pace(0)
        work()
        pace.stop()
        torch.cuda.synchronize()
        return pace.is_the_hosts()

    measured(lambda: torch.cuda._sleep(1))
    assert measured(lambda: torch.cuda._sleep(10**9)) is False
    assert measured(lambda: (torch.cuda._sleep(1000), time.sleep(2))) is True
    assert measured(lambda: torch.cuda._sleep(1), earlier_cycles=10**9) is False


@pytest.mark.parametrize(
    ("lags", "is_the_hosts"),
    [((0, 0, 3), True), ((0, 1, 3), False), ((2, 1, 3), True), ((9, 9, 9), False)],
    ids=["waits in forward", "falls behind", "keeps its lag", "has a full queue"],
)
def test_the_pace_of_a_step_of_ten_milliseconds(monkeypatch, lags, is_the_hosts):
    monkeypatch.setattr(Pace, "_mark", lambda _: None)
    pace, events = Pace(0), [mock.Mock(**{"elapsed_time.return_value": each}) for each in lags]
    pace.host_seconds, pace._marks = 0.01, [(each, each) for each in events]
    assert pace.is_the_hosts() is is_the_hosts
