"""How the host runtime gets built, with a mock for the compiler."""

import logging

import pytest

from builders import recipe
from hybridops._base import log, store
from hybridops._cli import main
from hybridops._runtime import building, host
from hybridops._runtime.replaying import replay
from hybridops.cuda.host import runtime


@pytest.fixture
def compiler(own_workers, monkeypatch, tmp_path):
    """The second part's action, which a test may change. Whatever a worker makes loads."""

    def load(library, real=runtime.load):
        return library if b"pid" in library else real(library)

    action = ["tell"]
    monkeypatch.setattr(runtime, "parts", lambda: [recipe("a", "tell"), recipe("b", *action)])
    monkeypatch.setattr(
        runtime, "library", lambda _: recipe("", "tell")._replace(name=runtime.name())
    )
    monkeypatch.setattr(runtime, "load", load)
    monkeypatch.setattr(replay, "enable", lambda _: None)
    monkeypatch.setattr(host, "_build", None)
    monkeypatch.setattr(log, "_told", set())
    return action


def next_process():
    building._supervisor.end()
    building._supervisor = building._Supervisor()
    host._build = None


def test_it_is_built_once_and_nobody_has_to_wait(compiler, tmp_path, monkeypatch):
    compiler[:] = "await", tmp_path / "go"
    assert host.pending() == []
    assert [host.begin()] == host.pending()
    (tmp_path / "go").touch()
    built = host.runtime()
    next_process()
    monkeypatch.setattr(runtime, "parts", None)  # a machine without a compiler
    assert host.begin().result(0) == built


def test_short_runs_keep_their_parts_and_none_waits(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(store.Claim, "take", lambda _: True)  # the run before has ended
    compiler[:] = "await", tmp_path / "never"
    parts = set()
    for _ in range(5):
        assert not host.begin().done()
        building.submit([recipe("a", "tell")], building.Urgency.NOW)[0].result(120)
        parts.add(store.read_checked("kernels/a"))
        next_process()
    compiler[:] = ["tell"]
    assert host.begin().result(120)
    assert parts == {store.read_checked("kernels/a")}


def test_a_stored_one_that_does_not_load_is_built_again(compiler):
    store.write_checked(runtime.name(), b"of another machine")
    assert host.runtime() == store.read_checked(runtime.name()) != b"of another machine"


def test_a_new_one_that_does_not_load_is_not_kept(compiler, monkeypatch):
    monkeypatch.setattr(runtime, "load", lambda _, real=runtime.load: real(b"broken"))
    assert host.runtime() is None
    assert not any(map(store.read_checked, (runtime.name(), "kernels/a", "kernels/b")))


def test_a_failure_is_a_warning_and_fails_the_command(compiler, caplog, capsys):
    compiler[:] = ["fail"]
    assert main(["build"]) == 2
    assert "could not be built: a syntax error" in capsys.readouterr().err
    assert [each.levelno for each in caplog.records] == [logging.WARNING]


def test_the_command_leaves_it_in_the_cache(compiler):
    assert main(["build"]) == 0
    assert store.read_checked(runtime.name())


def test_having_no_compiler_is_no_fault(monkeypatch, caplog, capsys):
    usual = runtime.name()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(host, "_build", None)
    assert runtime.name() != usual
    assert main(["doctor"]) == 0
    assert "no C++ compiler was found" in capsys.readouterr().out
    assert not caplog.records
