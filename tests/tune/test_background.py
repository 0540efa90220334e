"""Tuning behind a program's steps. With a made-up clock and GPU first, and then with real ones."""

import contextlib
import copy
import io
import sys
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._base.plan import describe_device
from hybridops._dispatch import dispatcher, finishing
from hybridops._runtime import backends, building, host
from hybridops._runtime.replaying import replay
from hybridops.tune import background, checkpoints, isolation, search, task, trial
from hybridops.tune.plan_search import PlanSearch
from parity import GPUS, WARM, sample
from problems import PROBLEM, norm_problems

pytestmark = pytest.mark.usefixtures("behind")


@pytest.fixture
def behind(tuning, monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "1")
    monkeypatch.setattr(background, "FIRST_TRIAL", 0)
    monkeypatch.setattr(dispatcher.background, "_try_at", 0)
    for name in ("_hooks", "_contexts"):
        monkeypatch.setattr(checkpoints, name, weakref.WeakSet())
    monkeypatch.setattr(dispatcher.background, "_look_at", 0)


class MadeUp(search.Search):
    """Each candidate takes a tenth of a second to try, and the last is the fastest."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.backends, self.likely = ["cuda"], backends.candidates(self.problem, "cuda", GPUS[1])

    def load(self, candidate):
        return types.SimpleNamespace(candidate=candidate, rank=self.offered.index(candidate))

    def scratch_bytes(self):
        return 1

    def measure(self, level, hurried, seed):
        def fault(candidate):
            self.world.now += 0.1
            self.world.tried.append((self.problem, candidate))
            return self.world.fault

        calls = {each: 100 - rank for rank, each in enumerate(self.offered)}
        return self.race(calls, fault, level, hurried)


@pytest.fixture
def world(monkeypatch):
    state = types.SimpleNamespace(now=1.0, tried=[], fault=None, room=True)
    state.capturing = state.may_not_wait = False
    clock = types.SimpleNamespace(monotonic=lambda: state.now, sleep=None)
    for module in (background, finishing, task, trial):
        monkeypatch.setattr(module, "time", clock)
    timer = types.SimpleNamespace(device_microseconds=lambda time, _: time)
    monkeypatch.setattr(trial, "Timer", lambda: timer)
    monkeypatch.setattr(MadeUp, "world", state, raising=False)
    monkeypatch.setattr(search, "describe_device", lambda _: GPUS[1])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(host, "begin", lambda _: None)
    monkeypatch.setattr(host, "pending", list)
    monkeypatch.setattr(isolation, "apart", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(isolation, "outside_any_pool", lambda _, work: work())
    monkeypatch.setattr(isolation, "has_room", lambda *_: state.room)
    for name in ("is_capturing", "is_any_capturing"):
        monkeypatch.setattr(isolation, name, lambda *_: state.capturing)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: state.may_not_wait)
    return state


def rank(problem=PROBLEM):
    return dispatcher.decide(problem, "cuda", 0, MadeUp).rank


def run_for(world, seconds, problems=(PROBLEM,)):
    """The ranks that the problems have by then."""
    end = world.now + seconds
    while world.now < end:
        world.now += 0.04
        ranks = list(map(rank, problems))
    return ranks


LAST = len(backends.candidates(PROBLEM, "cuda", GPUS[1])) - 1


def test_trials_take_a_tenth_of_the_time_in_short_slices(world):
    problems = [PROBLEM._replace(channels=16 * n) for n in range(1, 9)]
    assert rank(problems[0]) == 0
    for _ in range(3000):
        before = world.now
        run_for(world, 0.01, problems)
        assert world.now - before < 0.5
        assert 0.1 * len(world.tried) <= 0.1 * world.now + 0.4
    assert len(world.tried) == len(set(world.tried))
    for problem in problems:
        searching = MadeUp(problem, "cuda", 0)
        assert rank(problem) == len(searching.offered) - 1
        assert (len(searching.stored()["timed"]), searching.stored()["rejected"]) == (
            len(searching.offered),
            [],
        )


def test_ranks_share_that_tenth_though_each_sees_one_gpu(world, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    run_for(world, 100, [PROBLEM._replace(channels=16 * n) for n in range(1, 9)])
    assert 0 < 0.1 * len(world.tried) <= 0.1 * world.now / 8 + 0.4


@pytest.mark.parametrize("obstacle", [{"capturing": True}, {"room": False}, {"may_not_wait": True}])
def test_a_trial_waits_for_a_better_moment(world, obstacle):
    before = dict(vars(world))
    vars(world).update(obstacle)
    assert (run_for(world, 20), world.tried) == ([0], [])
    vars(world).update({name: before[name] for name in obstacle})
    assert run_for(world, 20) == [LAST]


def test_backward_stays_for_no_trial(world):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.extend(run_for(world, 5)))
    seen = [rank()]
    x.sin().backward()
    assert (seen, world.tried) == ([0, 0], [])


@pytest.mark.portable
def test_a_replayed_call_stays_for_trials_and_gets_their_winner(dispatched, world):
    op = replay.replayed(lambda x: hybridops.group_norm(x, 1) * 0 + rank())
    x = sample((1, 2, 4))
    world.room = False
    assert [op(x).max() for _ in range(WARM + 1)] == [0] * (WARM + 1)
    assert len(dispatched) <= WARM
    world.room = True
    for _ in range(20):
        world.now += 5
        y = op(x)
    assert y.max() == LAST


def test_a_profile_shows_no_trial(world):
    with torch.autograd.profiler.profile():
        assert (run_for(world, 5), world.tried) == ([0], [])
    assert run_for(world, 20) == [LAST]


def test_switching_tuning_off_stops_it(world, monkeypatch):
    rank()
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "0")
    assert (run_for(world, 20), hybridops.finish_tuning(), world.tried) == ([0], True, [])


def test_one_trial_serves_a_bucket_and_other_processes(world):
    other_process = task.Task(MadeUp(PROBLEM, "cuda", 0), search.Answer(None, ""), ())
    assert other_process.claim.take()
    rank(), rank(similar := PROBLEM._replace(spatial=640))
    assert (run_for(world, 20), world.tried) == ([0], [])
    MadeUp(PROBLEM, "cuda", 0).tune("quick", hurried=False)
    assert run_for(world, 1) == [LAST]
    assert rank(similar) != 0
    assert len(world.tried) == LAST + 1


def test_no_graph_waits_while_the_winner_of_a_similar_size_compiles(world, monkeypatch):
    monkeypatch.setattr(MadeUp, "is_ready", lambda *_: False)
    problems, states = (PROBLEM, PROBLEM._replace(batch=PROBLEM.batch - 1)), set()
    for _ in range(1000):
        run_for(world, 0.01, problems)
        compiles = any(each.is_fallback for each in dispatcher.background._tasks.values())
        states.add((compiles, dispatcher.background.has_fallbacks))
    assert states == {(False, False), (True, False)}


def test_hundreds_of_sizes_compile_for_one_trial_in_each_bucket(world, monkeypatch):
    problems, compiled = [PROBLEM._replace(spatial=8 * n) for n in range(33, 257)], []
    monkeypatch.setattr(MadeUp, "plans", lambda _, wanted: compiled.extend(list(wanted)[1:2]) or {})
    run_for(world, 0.01, problems)
    assert len(compiled) == 3
    for _ in range(1000):
        world.now += 0.1
        dispatcher.background.attend()
    assert len(compiled) == len({problem for problem, _ in world.tried}) == 3
    assert 0.1 * len(world.tried) <= 0.1 * world.now + 0.4
    assert not dispatcher.background.has_tasks


def test_with_none_but_wrong_candidates_the_program_hears_of_it(world):
    world.fault = trial.WRONG
    with pytest.raises(RuntimeError, match="no candidate passed its trial"):
        run_for(world, 20)


def test_finish_tuning(world, capsys):
    world.room = False
    assert (rank(), hybridops.finish_tuning(timeout=0), world.tried) == (0, False, [])
    world.capturing = True
    with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
        hybridops.finish_tuning()
    world.capturing = False
    assert (hybridops.finish_tuning(), rank()) == (True, LAST)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_progress_bar(world, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    rank()
    assert hybridops.finish_tuning()
    assert "Tuning" in screen.getvalue()


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_bad_timeout(timeout):
    with pytest.raises((TypeError, ValueError), match="timeout"):
        hybridops.finish_tuning(timeout)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_winner_waits_for_every_recomputation(world, reentrant, nested):
    def layer(x):
        seen.append(rank())
        return x.sin()

    def block(x):
        return checkpoint(layer, x.cos(), use_reentrant=reentrant).cos() if nested else layer(x)

    def forward():
        return checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=reentrant)

    seen = []
    first, second = forward(), forward()
    assert hybridops.finish_tuning()
    for y, keeps in ((first, True), (second, False), (first, False)):
        assert rank() == 0
        y.backward(retain_graph=keeps)
    assert set(seen) == {0}
    assert not checkpoints.may_recompute()
    seen.clear()
    forward().backward()
    assert set(seen) == {LAST}


def test_a_recorded_call_whose_graph_is_dropped_holds_no_winner_back(dispatched, monkeypatch):
    def layer(x):
        checkpoints.note_call()
        return hybridops.group_norm(x, 2)

    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "0")
    for _ in range(WARM):
        checkpoint(layer, sample((2, 4, 4)).requires_grad_(), use_reentrant=False)
    assert len(dispatched) < WARM
    assert not checkpoints.may_recompute()


def test_a_model_that_is_all_checkpoints_gets_its_winners(world):
    def layer(x):
        seen.append(rank())
        return x.sin()

    for _ in range(200):
        world.now, seen, x = world.now + 0.2, [], torch.ones((), requires_grad=True)
        for reentrant in (True, False, True):
            x = checkpoint(layer, x, use_reentrant=reentrant)
        x.backward()
        assert seen == seen[:1] * 6
    assert seen[0] == LAST


@pytest.mark.parametrize("layout", [None, "channels_last"])
def test_layers_of_every_size_share_the_generic_kernels(layout):
    sizes = [(c, side) for c in range(32, 1025, 32) for side in (8, 16, 32, 64, 128)]
    problems = [
        problem
        for channels, side in sizes
        for problem in norm_problems((8, channels, side, side), torch.bfloat16, layout, 32)
    ]
    plans = (
        backends.plan(p, backends.generic_candidate(p, "cuda", GPUS[1]), GPUS[1]) for p in problems
    )
    assert len({launch.kernel for plan in plans for launch in plan.launches}) == 7


def step(model, x):
    y = model(x := x.detach().requires_grad_())
    return y.detach(), *torch.autograd.grad(y, x, x.detach().cos())


def chosen():
    return {key[0]: each.candidate for key, each in dispatcher._chosen.items()}


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_training_loop_gets_its_winners_and_notices_nothing(monkeypatch, compiles):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    monkeypatch.setattr(background, "SHARE", 0.9)
    stock, x = torch.nn.BatchNorm2d(16).cuda(), sample((4, 16, 8, 8))
    # Without a bias to copy, the graph has only the norm's two problems.
    stock.bias = None
    ours = copy.deepcopy(stock)
    ours = torch.compile(ours, backend="hybridops") if compiles else hybridops.patch(ours)
    states = x.clone(), torch.get_rng_state(), torch.cuda.get_rng_state()
    step(ours, x), step(stock, x)
    assert not chosen()
    allocated, deadline = torch.cuda.memory_allocated(), time.monotonic() + 120
    while len(chosen()) < 2 and time.monotonic() < deadline:
        torch.testing.assert_close(step(ours, x), step(stock, x), atol=1e-4, rtol=1e-4)
    assert all(PlanSearch(each, "cuda", 0).stored() for each in chosen())
    assert len(chosen()) == 2
    torch.testing.assert_close([*ours.buffers()], [*stock.buffers()], atol=1e-4, rtol=1e-4)
    assert all(map(torch.equal, states, (x, torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert torch.cuda.memory_allocated() <= allocated
    assert not isolation._holding


@pytest.mark.gpu
@pytest.mark.long
def test_products_and_routes_are_tuned_behind_too(monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    monkeypatch.setattr(background, "FIRST_TRIAL", 600)
    block = hybridops.nn.ConvTransposeNormPool2d(8, 8, 3, num_groups=2).cuda()
    x, weight = sample((2, 8, 6, 6)), sample((16, 72))

    def both():
        return block(x).detach(), hybridops.linear(x.view(8, 72), weight, activation="relu")

    with torch.no_grad():
        before = both()
        assert not chosen()
        assert hybridops.finish_tuning()
        torch.testing.assert_close(both(), before, atol=2e-2, rtol=0)  # cuDNN uses TF32
    assert {each.backend for each in chosen().values()} == {"cuda", "cublas", "cudnn"}


@pytest.fixture
def late(behind, monkeypatch):
    """No best guess is compiled, and the first step has waited long enough."""
    monkeypatch.setattr(building, "seconds_waited", lambda: 60)
    monkeypatch.setattr(PlanSearch, "is_ready", lambda *_: False)
    monkeypatch.setattr(background, "FIRST_TRIAL", 600)
    monkeypatch.setattr(dispatcher.background, "_look_at", float("inf"))
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")


def generic():
    return [each.config.generic for each in dispatcher.winners().values()]


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("late")
def test_a_recomputation_has_the_bits_of_its_forward(reentrant):
    def layer(x):
        y = hybridops.group_norm(x, 4)
        seen.append(y.detach().clone())
        return y.sin()

    seen, x = [], sample((4, 16, 24, 24)).requires_grad_()
    for _ in range(WARM):
        y = checkpoint(layer, x, use_reentrant=reentrant)
    assert generic() == [True]
    assert hybridops.finish_tuning()
    y.sum().backward()
    assert torch.equal(seen[-1], seen[0])
    layer(x)
    assert [each.config.generic for each in chosen().values()] == [False]


@pytest.mark.gpu
@pytest.mark.usefixtures("late")
def test_a_graph_keeps_no_fallback():
    x, graph = sample((4, 16, 24, 24)), torch.cuda.CUDAGraph()
    for _ in range(WARM):
        hybridops.group_norm(x, 4)
    assert generic() == [True]
    with torch.cuda.graph(graph):
        y = hybridops.group_norm(x, 4)
    graph.replay()
    assert generic() == [False]
    assert torch.equal(y, hybridops.group_norm(x, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layout", "mode"),
    [
        ((3, 24, 9, 9), "channels_last", "train"),
        ((5, 200, 30, 30), "channels_last", 8),
        ((2, 7, 5, 3), "channels_last", "eval"),
        ((16, 16, 7, 7), None, "train"),
        ((3, 5, 37, 37), None, "train"),
        ((2, 12, 2, 4), None, 3),
        ((70, 12, 1, 1), None, 3),
        ((3, 10, 96, 96), None, "eval"),
    ],
)
def test_the_generic_kernels_are_right(shape, layout, mode):
    options = {"activation": "relu", "residual": True}
    for problem in norm_problems(shape, torch.bfloat16, layout, mode, **options):
        candidate = backends.generic_candidate(problem, "cuda", describe_device(0))
        runnable = PlanSearch(problem, "cuda", 0).load(candidate)
        assert trial.Bench(problem, runnable.device).fault(runnable) is None


@pytest.mark.gpu
def test_no_trial_runs_while_any_thread_captures(monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    monkeypatch.setattr(trial, "Timer", None)
    x, graph = sample((4, 16, 24, 24)), torch.cuda.CUDAGraph()
    expected = hybridops.group_norm(x, 4)
    for each in dispatcher.background._tasks.values():
        each.compilation.wait(None)
    with torch.cuda.graph(graph), ThreadPoolExecutor() as other:
        dispatcher.background._look_at = 0
        y = hybridops.group_norm(x, 4)
        dispatcher.background._look_at = 0
        other.submit(dispatcher.background.attend).result()
    graph.replay()
    torch.testing.assert_close(y, expected)
    assert not chosen()


@pytest.mark.gpu
def test_a_model_that_just_fits_goes_on(monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    x, total = sample((4, 16, 24, 24)), torch.cuda.mem_get_info()[1]
    hybridops.group_norm(x, 4)
    (waiting,) = dispatcher.background._tasks.values()
    waiting.best_guess()  # or else the slice might only replace a fallback
    waiting.compilation.wait(None)
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (64 << 20)) / total)
    try:
        dispatcher.background._look_at = 0
        hybridops.group_norm(x, 4)
        assert waiting.is_short_of_memory()
        assert torch.cuda.memory_stats()["num_ooms"] == failures
        assert hybridops.finish_tuning()
        torch.testing.assert_close(hybridops.group_norm(x, 4), torch.group_norm(x, 4))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("autotune", ["1", "wait"])
def test_a_trial_leaves_nothing_in_the_programs_pool(monkeypatch, kernels, autotune):
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", autotune)
    x, pool = sample((3, 24, 20, 20)), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        hybridops.group_norm(x, 2)
        assert hybridops.finish_tuning()
    (problem,) = dispatcher.winners()
    assert PlanSearch(problem, "cuda", 0).stored()
    assert 0 < sum(each["total_size"] for each in pool.snapshot()) <= 4 << 20
