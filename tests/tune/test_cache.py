"""The cache under damage and concurrency, and `hybridops cache`."""

import errno
import json
import signal
from pathlib import Path

import pytest
import torch

from hybridops._base import store
from hybridops._cli import main
from hybridops._ops.norm.problem import NormProblem
from hybridops._ops.pool.problem import PoolProblem, Window
from hybridops._runtime import backends
from hybridops.tune import cache
from hybridops.tune.entry import LEVELS, Findings, find
from parity import GPUS, output_of, run_python, start_python

A100, H100, _ = GPUS
PROBLEM = NormProblem(
    "forward", 64, 256, 3136, 0, False, False, torch.float32, None, None, None, None, False, "input"
)
OFFERED = backends.candidates(PROBLEM, "cuda", H100)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    return tmp_path


def save(device=H100, problem=PROBLEM, level="quick"):
    found = Findings({OFFERED[0]: 2.0, OFFERED[1]: 1.0})
    cache.put(cache.make_entry(problem, ["cuda"], device, found, level), len(LEVELS))


def load(problem=PROBLEM, device=H100):
    entry = cache.load(problem, ["cuda"], device)
    return entry and find(entry["winner"], OFFERED)


def test_the_winner_is_stored_with_a_version(folder):
    save()
    entry = json.loads(next(folder.glob("tuning/*.json")).read_text())
    assert entry["format"] == 1
    assert entry["winner"] == {"backend": "cuda", "config": OFFERED[1].config._asdict()}
    assert load() == OFFERED[1]
    assert load(PROBLEM._replace(activation="relu")) is None


def test_a_problem_with_nested_fields_is_found_again(folder):
    problem = PoolProblem("forward", 8, 8, 8, 8, False, torch.float32, Window(*[1] * 6), False)
    save(problem=problem)
    assert load(problem) == OFFERED[1]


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
    assert load(device=H100._replace(multiprocessors=60)) is None
    for name in ("_kernel_digest", "_compilers"):
        with monkeypatch.context() as patch:
            patch.setattr(cache, name, lambda *_: "another")
            assert load() is None
            save()
    assert load() == OFFERED[1]
    assert len(list(folder.glob("tuning/*.json"))) == 4


def test_a_damaged_binary_is_built_again(folder):
    assert store.build_once("kernel", lambda: b"first") == b"first"
    assert store.build_once("kernel", lambda: b"unused") == b"first"
    (folder / "kernel").write_bytes((folder / "kernel").read_bytes()[:-1])
    assert store.build_once("kernel", lambda: b"second") == b"second"


def test_an_unwritable_folder_warns_once(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(folder / "file" / "cache"))

    def use_the_cache():
        save()
        assert store.Claim("kernel").take()
        return store.build_once("kernel", lambda: b"built")

    with pytest.warns(UserWarning, match="cannot write") as caught:
        assert use_the_cache() == b"built"
    assert len(caught) == 1
    assert load() == OFFERED[1]
    assert cache.load_bucket(PROBLEM._replace(batch=63), ["cuda"], H100)


def test_a_full_folder_keeps_what_it_had(folder, monkeypatch):
    def half(path, content, write=Path.write_bytes):
        write(path, content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    save()
    before = contents(folder)
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.warns(UserWarning, match="No space left") as caught:
        save(level="thorough")
    assert (len(caught), contents(folder)) == (1, before)
    assert cache.load(PROBLEM, ["cuda"], H100)["level"] == "thorough"


@pytest.mark.portable
def test_a_killed_write_leaves_the_old_file(folder):
    store.write("entry", b"old")
    code = "import os; from hybridops._base import store\n"
    code += "os.replace = lambda *_: os.kill(os.getpid(), 9); store.write('entry', b'new')"
    writer = start_python("-c", code)
    writer.communicate()
    assert (writer.returncode, store.read("entry")) == (-signal.SIGKILL, b"old")
    store.write("entry", b"next")
    assert store.read("entry") == b"next"


@pytest.mark.portable
def test_a_claim_is_refused_until_its_holder_is_killed(folder):
    holder = start_python(
        "-c",
        "import time; from hybridops._base import store\n"
        "claim = store.Claim('build'); print(claim.take(), flush=True); time.sleep(600)",
    )
    held, claim, impatient = (
        holder.stdout.readline(),
        store.Claim("build"),
        store.Claim("build", patience=0),
    )
    early = claim.take(), impatient.take() or impatient.take()
    holder.send_signal(signal.SIGKILL)
    holder.communicate()
    assert (held, early) == ("True\n", (False, True))
    assert claim.take()


STEP = """
import torch, hybridops
from hybridops._dispatch import dispatcher
from hybridops.tune import search
from norm_cases import check_case
search.COMPILE_SECONDS = search.TRIAL_SECONDS = 600
check_case((4, 16, 8, 8), activation="relu")
assert hybridops.finish_tuning()
print(*dispatcher.winners().values())
"""
FORBID_WORK = """
from hybridops._runtime import building
from hybridops.cuda.host import nvrtc
from hybridops.tune import timing
def forbidden(*arguments):
    raise SystemExit("the cache was not warm")
nvrtc.build = building._Supervisor.submit = timing.Timer.__init__ = forbidden
"""


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.full
@pytest.mark.parametrize("mode", ["1", "wait"])
def test_eight_cold_processes_then_a_warm_one(folder, mode):
    settings = {"HYBRIDOPS_AUTOTUNE": mode, "HYBRIDOPS_BACKEND": "cuda"}
    cold = [start_python("-c", STEP, **settings) for _ in range(8)]
    assert all(map(output_of, cold))
    assert len(list(folder.glob("tuning/*.json"))) == 2
    assert run_python(FORBID_WORK + STEP, **settings)


def cache_command(capsys, *arguments):
    status = main(["cache", *map(str, arguments)])
    return status, "".join(capsys.readouterr())


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_export_clear_and_import(folder, capsys, tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "winners.json"
    save()
    save(A100)
    before = contents(folder)
    assert cache_command(capsys, "list")[1].count("norm forward batch=64 channels=256") == 2
    assert "Wrote 2 entries" in cache_command(capsys, "export", file)[1]
    assert "Removed 4 files" in cache_command(capsys, "clear")[1]
    assert load() is None
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert "Imported 2 entries" in cache_command(capsys, "import", file)[1]
    assert contents(folder) == before


def reversed_keys(pairs):
    return dict(reversed(pairs))


@pytest.mark.parametrize(
    "options", [{"sort_keys": True, "indent": 2}, {}], ids=["sorted", "reversed"]
)
def test_an_export_whose_keys_were_reordered_still_hits(folder, capsys, options):
    file = folder / "winners.json"
    pool = PoolProblem("forward", 8, 8, 8, 8, False, torch.float32, Window(*[1] * 6), False)
    for problem in (PROBLEM, pool):
        save(problem=problem)
    cache_command(capsys, "export", file)
    cache_command(capsys, "clear")
    file.write_text(
        json.dumps(json.loads(file.read_text(), object_pairs_hook=reversed_keys), **options)
    )
    assert "Imported 2 entries" in cache_command(capsys, "import", file)[1]
    assert load() == load(pool) == OFFERED[1]
    assert cache.load_bucket(PROBLEM._replace(batch=63), ["cuda"], H100)


def test_an_import_replaces_only_what_had_less_effort(folder, capsys):
    for level in LEVELS:
        save(level=level)
        cache_command(capsys, "export", folder / f"{level}.json")
    assert "Imported 0" in cache_command(capsys, "import", folder / "quick.json")[1]
    save()
    assert "Imported 1" in cache_command(capsys, "import", folder / "thorough.json")[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "is not JSON"),
        (lambda text: "[]", "was not written by"),
        (lambda text: text.replace('"format": 1', '"format": 2', 1), "needs a newer hybridops"),
        (lambda text: text.replace('"gpu": "A100"', '"gpu": 1'), "is damaged"),
    ],
)
def test_a_bad_import_changes_nothing(folder, capsys, damage, cause):
    file = folder / "winners.json"
    save()
    save(A100)
    cache_command(capsys, "export", file)
    cache_command(capsys, "clear")
    file.write_text(damage(file.read_text()))
    status, output = cache_command(capsys, "import", file)
    assert (status, list(contents(folder))) == (2, ["winners.json"])
    assert cause in output


def test_clearing_removes_only_our_files(folder, capsys):
    for name in ("notes.json", "tuning/notes.json", "kernels/mine.cu", f"other/{'a' * 32}"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    before = contents(folder)
    save()
    store.build_once(f"kernels/{store.digest()}", lambda: b"cubin")
    assert store.Claim("work").take()
    store.write(f"runtime/{store.digest()}.unfinished", b".")
    (folder / f"tuning/.{store.digest()}.tmp").write_text("of a killed writer")
    assert cache_command(capsys, "clear")[0] == 0
    assert contents(folder) == before
