"""What is captured, and when; and what a capture leaves behind."""

import copy
import functools
import gc
import io
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import hybridops
from hybridops._graph import stages
from hybridops._graph.tracing import handlers, quiet, tracer
from hybridops._patch import cases
from parity import DEVICE
from routines import Doing, Small, Unit, assert_as_stock, image

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture
def traced(monkeypatch, programs):
    """Lists the class of each module that is traced."""
    owners, trace = [], tracer.trace

    def listing(code, function, scope, owner, **options):
        owners.append(type(owner).__name__)
        return trace(code, function, scope, owner, **options)

    monkeypatch.setattr(tracer, "trace", listing)
    return owners


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(cases, "_CHEAP_CALLS", 1)


def small(*arguments):
    return hybridops.patch(Small(*arguments).to(DEVICE))


def test_a_rare_call_runs_as_stock_and_a_common_one_is_captured(traced, programs, costly):
    model = small()
    for _ in range(2):
        for count in (*[2] * 30, 1):
            model(image(count, 2))
    assert (traced, len(programs)) == (["Small"], 60)
    for _ in range(4):
        model.eval()(image())
    assert (traced, len(programs)) == (["Small"] * 2, 62)


def test_sizes_that_change_take_one_more_capture(traced, programs, costly):
    model = small()
    for side in range(3, 10):
        model(image(2, side))
    assert (traced, len(programs)) == (["Small"] * 2, 5)


def test_sizes_that_settle_get_a_graph_of_their_own(traced, programs, costly):
    model = small()
    for count in (2, 3, 3, 3):
        model(image(count))
    assert len(programs) == 2
    assert "[] = symbols" in programs[1].source


def test_a_module_that_would_be_captured_for_ever_gives_way_to_its_parts(traced, programs):
    class Counting(Small):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x) * self.count

    def counting(model):
        yield from (model(image()) for _ in range(8))
        reports.append(hybridops.patch_report(model, image()))

    reports = []
    assert_as_stock(counting, Counting)
    assert traced == ["Counting"] * 3 + ["Unit"] * 2
    (stock,) = (each for each in reports[0].sites if not each.kernel)
    assert "again and again" in stock.reason
    assert "count" in stock.reason


def test_patching_again_keeps_the_captures(traced, programs):
    model = Small().to(DEVICE)
    for _ in range(3):
        hybridops.patch(model)(image())
        gc.collect()
    assert (traced, len(programs)) == (["Small"], 3)


def deep():
    return nn.Sequential(*(Unit() for _ in range(4))).to(memory_format=torch.channels_last)


def test_a_deep_model_is_captured_as_one_block(traced, programs, monkeypatch):
    monkeypatch.setattr(cases, "_DEEP", 4)
    monkeypatch.setattr("hybridops._graph.cuda_graphs.pace.Pace.is_the_hosts", lambda _: False)
    x = image().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_as_stock(lambda model: [model(x) for _ in range(3)], deep)
    # On a GPU, the first two calls tell who sets the pace.
    assert (traced, len(programs)) == (["Unit"], 4 if DEVICE == "cuda" else 12)


def test_a_deep_model_that_calls_its_own_blocks_has_its_loss_fused(programs, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
            self.head = nn.Linear(8, 32)

        def forward(self, x):
            for block in self.blocks:
                x = block(x).tanh()
            return nn.functional.cross_entropy(self.head(x), torch.arange(4, device=DEVICE))

    monkeypatch.setattr(cases, "_DEEP", 4)
    monkeypatch.setattr(cases, "_VOCABULARY", 32)
    monkeypatch.setattr("hybridops._graph.rewrites.heads._LEAST", 0)
    report = hybridops.patch_report(
        hybridops.patch(Model().to(DEVICE)), torch.randn(4, 8, device=DEVICE)
    )
    assert "linear_cross_entropy" in {each.op for each in report.sites}


def test_the_head_of_a_deep_model_is_fused_in_inference_too(traced, programs, monkeypatch):
    monkeypatch.setattr(cases, "_DEEP", 4)
    monkeypatch.setattr(cases, "_VOCABULARY", 32)
    monkeypatch.setattr("hybridops._graph.cuda_graphs.pace.Pace.is_the_hosts", lambda _: False)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(8))
            self.body, self.head = nn.Sequential(*blocks), nn.Linear(8, 32)

        def forward(self, x):
            return self.head(self.body(x)).log_softmax(-1)

    model, x = Model().to(DEVICE), torch.randn(4, 8, device=DEVICE)
    with torch.no_grad():
        expected, found = model(x), [hybridops.patch(model)(x) for _ in range(6)]
    torch.testing.assert_close(found[-1], expected, atol=1e-3, rtol=1e-3)
    assert len({*programs[-9:]}) == 2
    assert "32]" in programs[-1].source


def test_blocks_with_rates_of_their_own_are_not_alike(traced, programs, monkeypatch):
    def make():
        blocks = (nn.Sequential(Unit(), nn.Dropout(each / 10)) for each in range(1, 5))
        return nn.Sequential(*blocks).to(memory_format=torch.channels_last)

    monkeypatch.setattr(cases, "_DEEP", 4)
    assert_as_stock(lambda model: [model(image())], make)
    assert (traced, len(programs)) == (["Sequential"], 1)
    assert cases.is_deep(make().eval())


@pytest.mark.gpu
def test_a_deep_model_that_waits_for_the_host_is_captured_whole(traced, monkeypatch):
    monkeypatch.setattr(cases, "_DEEP", 4)
    monkeypatch.setattr("hybridops._graph.cuda_graphs.pace.Pace.is_the_hosts", lambda _: True)
    assert_as_stock(lambda model: [model(image()) for _ in range(4)], deep)
    assert traced == ["Sequential"]


def test_what_lies_around_a_break_is_fused(programs):
    class Branching(Unit):
        def forward(self, x):
            h = (self.norm(self.conv(x)) + x).relu()
            if h.mean() > 100:
                return h
            return [h.sigmoid() * each for each in (x,)][0] + 1  # x is then a cell  # noqa: RUF015

    model = hybridops.patch(Branching().to(DEVICE))
    report = hybridops.patch_report(model, image())
    assert {("add", "relu"), ("sigmoid", "mul", "add")} <= {each.fused for each in report.sites}
    ends = [each.end for each in report.graphs]
    assert "test_captures.py:" in ends[0]
    assert ends[-1] == "the call returns"


def test_a_decorated_forward_is_fused_around_a_break(programs, monkeypatch):
    monkeypatch.setattr("hybridops._patch.sites._FEWEST_CALLS", 0)

    def decorated(forward):
        @functools.wraps(forward)
        def wrapper(self, *args, **kwargs):
            return forward(self, *args, **kwargs)

        return wrapper

    class Model(Small):
        def first(self, x, *, factor):
            y = x.sin() * factor
            print(end="")
            return y.cos()

        @decorated
        @decorated
        def forward(self, x):
            return self.first(x.exp(), factor=2).tanh()

    assert_as_stock(lambda model: [model(image())], Model)
    assert len(programs) == 4


def test_the_code_is_not_told_that_it_is_exported(programs):
    def between(x):
        return x * (3 if torch.compiler.is_exporting() else 2)

    assert_as_stock(lambda model: [model(image())], lambda: Small(between))
    assert len(programs) == 1


def test_a_piece_of_an_input_that_has_changed_stays_a_view_of_it(programs):
    x = image().requires_grad_() * 1
    piece = hybridops.patch(lambda x: x.mT.sub_(1).chunk(2, 1)[1])(x)
    assert piece.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


def test_a_closure_goes_on_after_a_break(programs):
    def make(gain):
        def function(x):
            scale = (x * gain).max().item()
            return (x * gain).sin() / (scale > 0)

        return function

    x = image()
    for gain in (2, 3):
        torch.testing.assert_close(hybridops.patch(make(gain))(x), make(gain)(x))
    assert len(programs) >= 4


def test_a_function_is_wrapped_and_its_models_are_captured(programs):
    def step(model, x):
        """Its own words."""
        (loss := model(x).square().mean()).backward()
        return loss.detach()

    def stepping(model):
        function = hybridops.patch(step) if "_hybridops" in vars(model) else step
        hybridops.unpatch(model)
        assert (function.__doc__, hybridops.unpatch(function)) == (step.__doc__, step)
        yield function(model, image()), model.first.conv.weight.grad

    assert_as_stock(stepping)
    assert programs


@pytest.mark.parametrize(
    "kind", [lambda m: m.forward, lambda m: functools.partial(m, features=True)]
)
def test_a_method_and_a_partial(programs, kind):
    model, x = Small().to(DEVICE).eval(), image()
    torch.testing.assert_close(
        hybridops.patch(kind(model))(x), kind(model)(x), atol=1e-4, rtol=1e-4
    )
    assert programs


def test_threads_get_their_own_results(traced, programs):
    stock = Small().to(DEVICE).eval()
    model, inputs, found = hybridops.patch(copy.deepcopy(stock)), [image() for _ in range(4)], {}
    threads = [
        threading.Thread(target=lambda i=i: found.update({i: model(inputs[i])})) for i in range(4)
    ]
    if DEVICE == "cpu":  # Triton's interpreter serves one thread at a time
        [(each.start(), each.join()) for each in threads]
    else:
        [each.start() for each in threads], [each.join() for each in threads]
    for place, x in enumerate(inputs):
        torch.testing.assert_close(found[place], stock(x), atol=1e-4, rtol=1e-4)
    assert traced == ["Small"]


@pytest.mark.parametrize("how", ["del", "unpatch"])
@pytest.mark.parametrize("between", [None, lambda x: x / x.max().item()])
def test_the_graphs_go_with_the_model(traced, programs, how, between):
    model, x = small(between), image()
    model(x).sum().backward()
    held = [*map(weakref.ref, (x, *programs))]
    if how == "del":
        held += map(weakref.ref, (model, model.head.weight))
        del model
    else:
        hybridops.unpatch(model)
    del x, programs[:]
    for _ in range(3):  # each break's graph is held by the one before
        gc.collect()
    assert [each() for each in held] == [None] * len(held)


def test_dynamos_settings_and_caches_stay_the_users(programs):
    torch.compiler.reset()
    graphs, model = [], Small().to(DEVICE)
    compiled = torch.compile(copy.deepcopy(model), backend=lambda g, _: graphs.append(g) or g)
    before = torch._dynamo.config.get_config_copy()
    compiled(image())
    hybridops.patch(model)
    for side in (3, 4, 5):
        model(image(2, side))
    assert torch._dynamo.config.get_config_copy() == before
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(Small.forward)) == 1
    torch.compiler.reset()
    model(image(2, 6))
    assert (len(graphs), len(programs)) == (1, 4)


def test_an_interrupt_in_a_capture_loses_nothing(programs, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted(model):
        if "_hybridops" in vars(model):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
                patch.setattr(stages, "build", interrupt)
                patch.setattr("hybridops._graph.showing.is_on", lambda: True)
                model(x)
        yield model(x)

    x = image()
    assert_as_stock(interrupted)
    assert len(programs) == 1
    assert gc.isenabled()


def test_a_long_capture_says_so_on_a_terminal(programs, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(quiet, "_LONG_SECONDS", 0)
    for screen, lines in ((Terminal(), 1), (io.StringIO(), 0)):
        monkeypatch.setattr(sys, "stderr", screen)
        hybridops.patch(Doing(torch.sin if lines else torch.cos))(image())
        assert screen.getvalue().count("hybridops is capturing Doing") == lines


def test_which_instructions_lie_inside_an_except():
    def function(f):
        f("no")
        with f("no"):
            try:
                f("no")
            finally:
                f("no")
        try:
            f("no")
        except (KeyError, TypeError):
            f("no")
        try:
            with f("yes"):
                f("yes")
        except KeyError:
            pass
        except torch.OutOfMemoryError:
            f("no")
        try:
            f("no")
        except Exception:
            f("no")
            raise
        try:  # noqa: SIM105
            f("yes")
        except:  # noqa: E722
            pass

    code = function.__code__
    marks = [e for e in handlers.dis.get_instructions(code) if e.argval in ("yes", "no")]
    assert [handlers.catches(code, e.offset) for e in marks] == [e.argval == "yes" for e in marks]
