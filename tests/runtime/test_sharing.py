"""On a GPU that the process has only part of, and after a kernel that ends the context."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.testing._internal.distributed.fake_pg

import hybridops
from hybridops._cli import main
from hybridops._dispatch import dispatcher
from hybridops._runtime import backends, executable, sharing
from hybridops.tune import entry, search, trial
from hybridops.tune.plan_search import PlanSearch
from parity import GPUS, INDEX, WARM, assert_ran, run_python, sample, start_python
from problems import PROBLEM, norm_problems

H100 = GPUS[1]
LARGE = 64, 64, 56, 56


@pytest.fixture
def on_an_h100(monkeypatch, tuning):
    """Searches give candidates, and compile nothing."""
    monkeypatch.setattr(search, "describe_device", lambda _: H100)
    monkeypatch.setattr(backends, "usable", lambda *_: ("cuda", "triton"))
    monkeypatch.setattr(PlanSearch, "load", lambda _, candidate: candidate)
    problem, _ = norm_problems(LARGE, torch.bfloat16, "channels_last")
    return lambda: PlanSearch(problem, "auto", 0)


def kinds(searching, candidate):
    return sharing.kinds_in(backends.plan(searching.problem, candidate, H100))


def test_the_setting_keeps_its_winners_apart(on_an_h100, monkeypatch):
    free = on_an_h100()
    fastest = next(each for each in free.offered if "cooperative" in kinds(free, each))
    *_, second, third = (each for each in free.offered if not kinds(free, each))
    free.save(entry.Findings({fastest: 1.0, second: 2.0}), "quick")
    with monkeypatch.context() as patch:
        patch.setenv("HYBRIDOPS_COOPERATIVE", "0")
        bound = on_an_h100()
        assert not any("cooperative" in kinds(bound, each) for each in bound.offered)
        assert bound.recall(may_tune=True) == (second, "from the cache")
        bound.save(entry.Findings({third: 1.5}), "quick")
        assert on_an_h100().recall(may_tune=True)[0] == third
    assert on_an_h100().recall(may_tune=True)[0] == fastest


@contextlib.contextmanager
def group_of(ranks, backend):
    """This process is its first rank. No message is sent, so the others need not exist."""
    if backend == "nccl" and not torch.cuda.is_available():
        make, backend = dist.Backend._plugins["FAKE"].creator_fn, "like_nccl"
        dist.Backend.register_backend(backend, make, extended_api=True, devices=["cuda"])
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("ranks", "library", "setting", "is_barred"),
    [
        (2, "nccl", "", True),
        (1, "nccl", "", False),
        (2, "fake", "", False),
        (2, "nccl", "1", False),
    ],
)
def test_nccl_bars_cooperative_launches(
    on_an_h100, monkeypatch, ranks, library, setting, is_barred
):
    monkeypatch.setenv("HYBRIDOPS_COOPERATIVE", setting)
    with group_of(ranks, library):
        searching = on_an_h100()
        assert any("cooperative" in kinds(searching, c) for c in searching.offered) != is_barred
        assert len(searching.likely) > 3


@pytest.mark.gpu
def test_no_replay_outlasts_the_start_of_nccl(backend, launches):
    x = sample((8, 128, 64, 64), layout="channels_last").requires_grad_()
    for group, is_barred in ((contextlib.nullcontext(), False), (group_of(2, "nccl"), True)):
        launches.clear()
        with group:
            for _ in range(WARM + 1):
                hybridops.batch_norm(x, None, None, training=True).backward(x.detach())
        assert_ran(launches, backend)
        assert any("cooperative" in sharing.kinds_in(e.plan) for e in launches) != is_barred


def test_a_refusal_bars_clusters_too(on_an_h100, monkeypatch):
    monkeypatch.setattr(sharing, "_has_refused", set())
    sharing.note_refusal(0)
    searching = on_an_h100()
    assert {each.backend for each in searching.offered} == {"cuda", "triton"}
    assert not any(kinds(searching, each) for each in searching.offered)
    assert sharing.barred(1) == ()


@pytest.mark.gpu
def test_the_setting_takes_effect_at_the_next_call(backend, launches, monkeypatch):
    x = sample((8, 128, 64, 64), layout="channels_last")
    for allowed in "10":
        monkeypatch.setenv("HYBRIDOPS_COOPERATIVE", allowed)
        launches.clear()
        for _ in range(3):
            y = hybridops.batch_norm(x, None, None, training=True)
        assert ("cooperative" in sharing.kinds_in(launches[-1].plan)) == (allowed == "1")
        torch.testing.assert_close(y, F.batch_norm(x, None, None, training=True), atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_the_driver_decides_on_the_size_of_a_cluster():
    def with_cluster(size):
        changed = candidate._replace(config=config._replace(team=size))
        return executable.Executable(problem, changed, 0)

    problem, _ = norm_problems((16, 256, 56, 56))
    offered = backends.candidates(problem, "cuda", executable.describe_device(0))
    if not (candidate := next((c for c in offered if c.config.meeting == "cluster"), None)):
        pytest.skip("needs a GPU with clusters")
    config = candidate.config
    with_cluster(config.team)
    with pytest.raises(RuntimeError, match="a cluster of 32 blocks does not fit"):
        with_cluster(32)


PARTITION = """
import sys, torch, hybridops
from hybridops._dispatch import dispatcher
from hybridops._runtime import sharing
torch.backends.cudnn.enabled = False  # its BatchNorm fails in a partition
ours = hybridops.nn.BatchNorm2d(128, activation="relu").cuda()
stock = torch.nn.BatchNorm2d(128).cuda()
x = torch.randn(8, 128, 64, 64, device="cuda").to(memory_format=torch.channels_last)
def step():
    leaf = x.detach().requires_grad_()
    outputs = ours(leaf), stock(leaf).relu()
    both = [(y, *torch.autograd.grad(y, leaf, y.detach())) for y in outputs]
    torch.testing.assert_close(*both, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
for _ in range(int(sys.argv[1])):
    step()
assert not sharing.barred(0)
torch.cuda.synchronize()
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
green.set_context()
# Autograd's thread would stay outside, on a default stream that is not ordered with this one.
torch.autograd.set_multithreading_enabled(False)
for _ in range(4):
    step()
torch.cuda.synchronize()
green.pop_context()
print(*sharing.barred(0), {each.config.meeting for each in dispatcher.winners().values()})
"""


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "steps_before", "tunes"),
    [("cuda", 4, 0), ("triton", 1, 0), pytest.param("cuda", 0, "wait", marks=pytest.mark.full)],
)
def test_in_a_green_context(name, steps_before, tunes):
    """In a replay, in a call from Python, and in a trial."""
    settings = {"HYBRIDOPS_BACKEND": name, "HYBRIDOPS_AUTOTUNE": tunes}
    code = PARTITION.replace("sys.argv[1]", str(steps_before))
    assert run_python(code, **settings) == "cooperative cluster {'none'}\n"


def test_a_candidate_that_ends_the_context_is_recorded(tuning, monkeypatch, tmp_path):
    def fault(*_):
        monkeypatch.setattr(trial, "_wait_for_the_gpu", dead)
        dead()

    def dead():
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trial, "Timer", lambda: None)
    monkeypatch.setattr(trial.Bench, "fault", fault)
    searching = PlanSearch(PROBLEM, "triton", INDEX)
    with pytest.raises(RuntimeError, match=r"illegal memory access.*Start the program again"):
        searching.tune("quick", hurried=True)
    assert PlanSearch(PROBLEM, "triton", INDEX).likely == searching.likely[1:]
    assert main(["cache", "clear"]) == 0
    assert PlanSearch(PROBLEM, "triton", INDEX).likely == searching.likely


STRAY = """
import dataclasses, torch, hybridops
from hybridops._runtime import backends
from hybridops._dispatch import dispatcher
from hybridops.tune.plan_search import PlanSearch
from hybridops.tune import search
search.COMPILE_SECONDS = search.TRIAL_SECONDS = 600
def plan(problem, candidate, device, sound=backends.plan):
    made = sound(problem, candidate, device)
    if candidate != backends.candidates(problem, "cuda", device)[0]:
        return made
    first = made.launches[0]
    arguments = tuple(8 if each == "x" else each for each in first.arguments)
    return dataclasses.replace(made, launches=(dataclasses.replace(first, arguments=arguments),))
backends.plan = plan
x = torch.randn(4, 16, 8, 8, device="cuda")
torch.testing.assert_close(hybridops.group_norm(x, 2), torch.group_norm(x, 2))
(problem,) = dispatcher.winners()
print(PlanSearch(problem, "cuda", 0).stored()["rejected"][0]["reason"])
"""


@pytest.mark.gpu
@pytest.mark.long
def test_the_next_process_leaves_out_a_stray_kernel():
    settings = {"HYBRIDOPS_BACKEND": "cuda", "HYBRIDOPS_AUTOTUNE": "wait"}
    assert "Start the program again" in start_python("-c", STRAY, **settings).communicate()[1]
    assert "ended the CUDA context" in run_python(STRAY, **settings)


def test_choices_are_bounded(backend, monkeypatch):
    monkeypatch.setattr(dispatcher, "_MAX_CHOICES", 3)
    for batch in (*range(1, 7), 1):
        x = sample((batch, 4, 8))
        torch.testing.assert_close(hybridops.group_norm(x, 2), F.group_norm(x, 2))
    assert [each.batch for each in dispatcher.winners()] == [5, 6, 1]
