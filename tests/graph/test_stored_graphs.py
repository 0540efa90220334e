"""The cache of finished graphs, and the cuts that make gradients whole or early."""

import pytest
import torch
from torch import nn

from compiling import assert_as_eager, compiled
from hybridops._graph import backend, stages, stored
from hybridops.tune import archive
from parity import DEVICE
from routines import Small, image

pytestmark = pytest.mark.usefixtures("kernels", "full_precision")


@pytest.fixture
def built(monkeypatch, tmp_path):
    """Lists the graphs that go through the passes. Only graphs have a cache of their own here."""
    found, build, usual = [], stages.build, stored.store

    class Apart:
        digest, digest_files = staticmethod(usual.digest), staticmethod(usual.digest_files)
        read_checked = staticmethod(lambda name: usual.read_checked(str(tmp_path / name)))
        write_checked = staticmethod(lambda name, e: usual.write_checked(str(tmp_path / name), e))

    monkeypatch.setattr(stored, "store", Apart)
    monkeypatch.setattr(stages, "build", lambda *given: found.append(given[0]) or build(*given))
    return found


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_run_skips_the_passes(built, dynamic):
    for count in (2, 2 + dynamic):
        # With `dynamic`, Dynamo would make a norm's numbers symbolic too.
        model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Softmax(1)) if dynamic else Small()
        assert_as_eager(model.to(DEVICE), image(count, 5), dynamic=dynamic)
    assert len(built) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stored_graph_has_a_backward_for_each_result(built, dynamic):
    x = image(3, 5).requires_grad_()
    for _ in range(2):
        results = compiled(lambda x: (x.sin(), (x - x).sqrt().sum(0)), dynamic=dynamic)(x)
        (found,) = torch.autograd.grad(results[0].sum(), x)
        torch.testing.assert_close(found, x.cos())
    assert len(built) == 1


def test_the_guards_of_a_stored_graph_come_back(built):
    def function(x):
        return x[:, :5].reshape(-1).sin()

    for lengths in ([8], [9, 3, 5]):
        ours = compiled(function, dynamic=True)
        for length in lengths:
            x = torch.randn(2, length, device=DEVICE)
            torch.testing.assert_close(ours(x), function(x))
    assert len(built) < 4


VARIANTS = {
    "a number": lambda: assert_as_eager(lambda x: x.sin() * 3, image()),
    "the kind of a number": lambda: assert_as_eager(lambda x: x.sin() * 2.0, image()),
    "strides": lambda: assert_as_eager(lambda x: x.sin() * 2, image().mT),
    "a gradient": lambda: assert_as_eager(lambda x: x.sin() * 2, image().requires_grad_()),
    "autocast": lambda: torch.autocast(DEVICE)(assert_as_eager)(lambda x: x.sin() * 2, image()),
}


@pytest.mark.parametrize("change", [*VARIANTS, "another version", "cut short"])
def test_what_is_a_miss(built, monkeypatch, tmp_path, change):
    def usual():
        assert_as_eager(lambda x: x.sin() * 2, image())

    usual()
    (file,) = tmp_path.glob("graphs/*")
    if change == "cut short":
        file.write_bytes(file.read_bytes()[:-9])
    if change == "another version":
        monkeypatch.setattr(stored, "_versions", lambda: ("another",))
    VARIANTS.get(change, usual)()
    assert len(built) == 2


def test_a_graph_with_another_librarys_function_is_not_stored(built, tmp_path):
    helper = torch.compiler.allow_in_graph(lambda x: x.cos())
    assert_as_eager(lambda x: helper(x) * 2, image())
    assert built
    assert not [*tmp_path.glob("graphs/*")]


def test_a_pool_is_stored(built):
    for _ in range(2):
        assert_as_eager(nn.MaxPool2d(2), image())
    assert len(built) == 1


def test_clear_removes_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    compiled(lambda x: x.t())(torch.ones(2, 3, device=DEVICE))
    assert [*tmp_path.glob("graphs/*")]
    archive.clear()
    assert not [*tmp_path.glob("graphs/*")]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_feature_that_is_returned_from_inside_autocast(dynamic):
    def function(x, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            h = (x @ weight).flatten(1)
            return h, (h.view(x.shape) @ weight).sin()

    x, weight = image(3).requires_grad_(), torch.randn(4, 4, device=DEVICE)
    results = (each(x, weight) for each in (compiled(function, dynamic=dynamic), function))
    found, due = ((y, torch.autograd.grad(y.sum(), h)) for h, y in results)
    torch.testing.assert_close(found, due, atol=0.1, rtol=0.05)
    assert not torch.is_autocast_enabled(DEVICE)


def test_the_last_layers_gradients_come_before_the_first_layers_backward(monkeypatch):
    model, events = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).to(DEVICE), []
    ours = compiled(model, backend=lambda *given: backend.compile_or_raise(*given, 200))
    for number, layer in enumerate(model):
        layer.weight.register_post_accumulate_grad_hook(lambda _, n=number: events.append(n))
    y = ours(torch.randn(2, 8, device=DEVICE))
    (first,) = (each for each, _ in y.grad_fn.next_functions if each and "Graph" in each.name())
    first.register_prehook(lambda _: events.append("earlier backward"))
    y.sum().backward()
    assert events == [2, "earlier backward", 1, 0]
