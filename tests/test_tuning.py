"""The tuner, and the cache under damage and concurrency."""

import json
import signal
import threading
import time

import pytest
import torch

import hybridops
from hybridops import _backends, _dispatch, _store
from hybridops._norm_problem import NormProblem
from hybridops._pool_problem import PoolProblem, Window
from hybridops.tune import cache, search, timing
from norm_cases import check_case
from parity import GPUS, output_of, run_python, sample, start_python

A100, H100, _ = GPUS
PROBLEM = NormProblem(
    "forward", 64, 256, 3136, 0, False, False, torch.float32, None, None, None, None, False, "input"
)
OFFERED = _backends.candidates(PROBLEM, "cuda", H100)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    return tmp_path


def save(device=H100):
    cache.save(PROBLEM, ["cuda"], device, {OFFERED[0]: 2.0, OFFERED[1]: 1.0})


def load(problem=PROBLEM, device=H100):
    return cache.load(problem, ["cuda"], device, OFFERED)


def test_the_winner_is_stored_with_a_version(folder):
    save()
    entry = json.loads(next(folder.glob("tuning/*.json")).read_text())
    assert entry["format"] == 1
    assert entry["winner"] == {"backend": "cuda", "config": OFFERED[1].config._asdict()}
    assert load() == OFFERED[1]
    assert load(PROBLEM._replace(activation="relu")) is None


def test_a_problem_with_nested_fields_is_found_again(folder):
    problem = PoolProblem("forward", 8, 8, 8, 8, False, torch.float32, Window(*[1] * 6), False)
    cache.save(problem, ["cuda"], H100, {OFFERED[0]: 1.0})
    assert load(problem) == OFFERED[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: good[: len(good) // 2],
        lambda good: b"\x89PNG\xff\x00",
        lambda good: b"[1, 2]",
        lambda good: b"[" * 100_000,
        lambda good: good.replace(b'"lanes": ', b'"lanes": 9'),
    ],
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    save()
    (file,) = folder.glob("tuning/*.json")
    file.write_bytes(damage(file.read_bytes()))
    assert load() is None
    save()
    assert load() == OFFERED[1]


def test_a_newer_release_keeps_its_entry(folder):
    save()
    (file,) = folder.glob("tuning/*.json")
    newer = file.read_text().replace('"format": 1', '"format": 2')
    file.write_text(newer)
    assert load() is None
    save()
    assert file.read_text() == newer


def test_other_gpus_and_sources_neither_use_nor_destroy_an_entry(folder, monkeypatch):
    save()
    assert load(device=A100) is None
    save(A100)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_kernel_digest", lambda: "edited")
        assert load() is None
        save()
    assert load() == OFFERED[1]
    assert len(list(folder.glob("tuning/*.json"))) == 3


def test_a_damaged_binary_is_built_again(folder):
    assert _store.build_once("kernel", lambda: b"first") == b"first"
    assert _store.build_once("kernel", lambda: b"unused") == b"first"
    (folder / "kernel").write_bytes((folder / "kernel").read_bytes()[:-1])
    assert _store.build_once("kernel", lambda: b"second") == b"second"


def test_an_unwritable_folder_warns_once(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(folder / "file" / "cache"))

    def use_the_cache():
        save()
        with _store.taking_turns("runtime", 1):
            return _store.build_once("kernel", lambda: b"built")

    with pytest.warns(UserWarning, match="cannot write") as caught:
        assert use_the_cache() == b"built"
    assert len(caught) == 1


def test_a_killed_build_leaves_no_lock(folder):
    holder = start_python(
        "-c",
        "import time; from hybridops import _store\n"
        "with _store.taking_turns('build', 1): print(flush=True); time.sleep(600)",
    )
    holder.stdout.readline()
    holder.send_signal(signal.SIGKILL)
    holder.communicate()
    began = time.monotonic()
    with _store.taking_turns("build", 300):
        assert time.monotonic() - began < 300


STEP = """
import torch, hybridops
from hybridops import _dispatch
from norm_cases import check_case
check_case((4, 16, 8, 8), activation="relu")
print(*_dispatch.winners().values())
"""
FORBID_WORK = """
import subprocess, triton
from hybridops.cuda import compiler, runtime
from hybridops.tune import timing
def forbidden(*arguments):
    raise SystemExit("the cache was not warm")
triton.compile = compiler._compile = runtime.build = timing.Timer.__init__ = forbidden
"""


@pytest.mark.gpu
@pytest.mark.long
def test_eight_cold_processes_then_a_warm_one(folder):
    cold = [start_python("-c", STEP, HYBRIDOPS_AUTOTUNE=1) for _ in range(8)]
    assert all(map(output_of, cold))
    assert len(list(folder.glob("tuning/*.json"))) == 6
    assert run_python(FORBID_WORK + STEP, HYBRIDOPS_AUTOTUNE=1, TRITON_CACHE_DIR=folder / "none")


@pytest.mark.gpu
def test_two_cold_threads(tuning):
    x, results = sample((4, 16, 8, 8)), []
    threads = [
        threading.Thread(target=lambda: results.append(hybridops.group_norm(x, 4)))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [torch.nn.functional.group_norm(x, 4)] * 2)


@pytest.mark.gpu
def test_the_fastest_of_both_backends_wins(tuning, launches, monkeypatch):
    timed = {}

    def record(*arguments, original=search.time_all):
        timed.update(original(*arguments))
        return timed

    monkeypatch.setattr(search, "time_all", record)
    x, state = sample((32, 64, 28, 28)), torch.cuda.get_rng_state()
    hybridops.group_norm(x, 8)
    assert {each.backend for each in timed} == {"cuda", "triton"}
    assert launches[-1].candidate == min(timed, key=timed.get)
    assert torch.equal(torch.cuda.get_rng_state(), state)

    # With tuning off, the stored winner still comes before the heuristic.
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "0")
    monkeypatch.setattr(search.PlanSearch, "guess", None)
    _dispatch.forget()
    hybridops.group_norm(x, 8)
    assert launches[-1].candidate == min(timed, key=timed.get)


@pytest.mark.gpu
def test_no_scratch_memory_leaves_the_heuristic(tuning, monkeypatch):
    def exhausted(self):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing.Timer, "__init__", exhausted)
    check_case((4, 16, 8, 8), activation="relu")
