"""The workers that compile in the background, however the program behaves or ends."""

import json
import os
import signal
import sys
import threading
import time
from concurrent import futures
from pathlib import Path

import pytest

from builders import recipe
from hybridops._base import store
from hybridops._runtime import backends, building, cores
from hybridops._runtime.building import Urgency
from hybridops.tune import entry
from hybridops.tune.compiling import Compilation
from parity import GPUS, output_of, start_python
from problems import PROBLEM, offered

pytestmark = pytest.mark.usefixtures("own_workers")


def built(*recipes, urgency=Urgency.NOW):
    for each in building.submit(recipes, urgency):
        each.result(120)
    return [json.loads(store.read_checked(each.name)) for each in recipes]


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_few_workers_build_everything_at_low_priority_without_torch():
    facts = built(*(recipe(n, "tell") for n in range(20))) + built(recipe("later", "tell"))
    assert len({each["pid"] for each in facts} - {os.getpid()}) in (1, 2)
    assert all(each["niceness"] > min(os.nice(0), 18) and not each["torch"] for each in facts)


def test_an_idle_worker_ends_and_frees_its_core(monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: [0])
    (facts,) = built(recipe("one", "tell"))
    assert not cores.claim()
    monkeypatch.setattr(building, "_IDLE", 0)
    assert soon(lambda: not is_running(facts["pid"]))
    assert cores.claim()


def test_a_failure_is_told_and_a_killed_worker_gets_a_second_try(tmp_path):
    jobs = recipe(1, "fail"), recipe(2, "crash"), recipe(3, "crash", tmp_path / "once")
    errors = [str(each.exception(120)) for each in building.submit(jobs, Urgency.NOW)]
    assert errors == ["a syntax error", "its compiler ended with status 3", "None"]


def test_where_no_process_can_start_this_one_builds(monkeypatch):
    monkeypatch.setattr(sys, "executable", None)
    assert built(recipe("one", "tell"))[0]["pid"] == os.getpid()


def test_a_call_that_waits_takes_over_what_no_worker_has_begun(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "usable", lambda: [0])
    jobs = recipe("slow", "await", tmp_path / "go"), recipe("needed", "tell")
    slow, needed = building.submit(jobs, Urgency.SOON)
    assert json.loads(building.obtain(jobs[1]))["pid"] == os.getpid()
    assert (slow.done(), needed.done()) == (False, True)
    assert building.seconds_waited()


def test_tuning_gives_way_to_a_first_step(monkeypatch):
    monkeypatch.setattr(building, "_QUIET", 600)
    building.obtain(recipe("guess", "tell"))
    (later,) = building.submit([recipe("candidate", "tell")], Urgency.LATER)
    built(recipe("backward", "tell"), urgency=Urgency.SOON)
    assert not futures.wait([later], 0.2).done
    building.hurry()
    later.result(120)


def test_tuning_leaves_half_of_the_cores_to_the_program(tmp_path):
    jobs = recipe("slow", "await", tmp_path / "never"), recipe("next", "tell")
    _, second = building.submit(jobs, Urgency.LATER)
    assert not futures.wait([second], 1).done
    building.hurry()
    second.result(120)


def test_a_full_disk_loses_nothing_for_this_process(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "replace", full)
    with pytest.warns(UserWarning, match="No space left") as caught:
        assert len(built(recipe(1, "tell"), recipe(2, "tell"))) == 2
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "400000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 7),
    ],
)
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, files, count):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert len(cores.usable()) == count


def test_a_waiting_call_leaves_slow_kernels_out_but_never_all(monkeypatch, tmp_path):
    plans = {"quick": [recipe(1, "tell")], "slow": [recipe(2, "await", tmp_path / "never")]}
    plans = {backends.Candidate("cuda", name): each for name, each in plans.items()}
    monkeypatch.setattr(backends, "missing", lambda plan, _: plan)
    late = {[*plans][1]: entry.LATE}
    assert Compilation(plans, 90, Urgency.NOW).wait(time.monotonic()) == late
    # Nor does another call wait for that kernel.
    assert Compilation(plans, 90, Urgency.NOW).wait(time.monotonic() + 3600) == late


@pytest.mark.portable
def test_workers_run_both_compilers():
    splits = {c.backend: c for c in offered(PROBLEM) if not c.config.teams}.values()
    plans = [backends.plan(PROBLEM, each, GPUS[1]) for each in splits]
    recipes = [backends._recipe(plan.launches[1].kernel, 90) for plan in plans]
    for each in building.submit(recipes, Urgency.NOW):
        each.result(300)
    assert [b"\x7fELF" in store.read_checked(each.name)[:12] for each in recipes] == [True] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_while_a_worker_starts(monkeypatch):
    def slow_start(start=building.Worker):
        starting.set()
        time.sleep(0.3)
        return start()

    starting = threading.Event()
    monkeypatch.setattr(building, "Worker", slow_start)
    building.submit([recipe("one", "tell")], Urgency.NOW)
    assert starting.wait(60)
    if not (child := os.fork()):
        os._exit(len(building._inherited[-1]._posts))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


# It has no __main__ guard.
PROGRAM = """
import os, sys, time
from builders import recipe
from hybridops._runtime import building
print("started", flush=True)
jobs = recipe("finished", "tell"), recipe("unfinished", "hang", sys.argv[1])
building.submit(jobs, building.Urgency.NOW)[0].result()
if not (child := os.fork()):  # as a DataLoader does
    sys.exit(building.submit([recipe("forked", "tell")], building.Urgency.NOW)[0].result())
assert os.waitpid(child, 0)[1] == 0
if not os.fork():
    os.closerange(0, 3)
    os.setsid()
    while os.path.exists(sys.argv[1] + ".stay"):
        time.sleep(0.05)
    os._exit(0)
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    "ending", [0, signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.full)]
)
@pytest.mark.long
def test_an_early_end_leaves_no_process_and_loses_nothing(tmp_path, ending):
    script, pids, stay = (tmp_path / name for name in ("program.py", "pids", "pids.stay"))
    script.write_text(PROGRAM)
    stay.touch()
    read, write = os.pipe()
    program = start_python(script, pids, stdin=read, TMPDIR=tmp_path)
    try:
        assert [program.stdout.readline() for _ in "12"] == ["started\n", "ready\n"]
        assert soon(lambda: pids.exists() and pids.read_text().endswith("\n"))
        assert all(map(is_running, pids.read_text().split()))
        program.send_signal(ending) if ending else os.close(write)
        assert program.wait(60) == -ending
        assert soon(lambda: not any(map(is_running, pids.read_text().split())))
    finally:
        stay.unlink()
        program.kill()
    assert program.communicate()[0] == ""
    assert store.read_checked("kernels/finished")
    assert ending == signal.SIGKILL or not list(tmp_path.glob("hybridops-*"))
    assert built(recipe("unfinished", "tell"))


RANKS = """
import os, sys
from builders import recipe
from hybridops._runtime import building, cores
cores.usable = lambda: [0, 1, 2, 3]
for _ in range(8):
    if not os.fork():
        jobs = [recipe(n, "count", sys.argv[1]) for n in range(40)]
        os._exit(any(each.result() for each in building.submit(jobs, building.Urgency.NOW)))
assert not any(os.wait()[1] for _ in range(8))
"""


@pytest.mark.long
def test_eight_ranks_share_the_work_and_the_cores(tmp_path):
    output_of(start_python("-c", RANKS, tmp_path / "log"))
    builders = (tmp_path / "log").read_text().split()
    assert len(builders) == 40
    assert len(set(builders)) <= 8 + 4
