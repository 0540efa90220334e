"""The ops under torch.compile, torch.export and activation checkpointing."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybridops
from parity import DEVICE, assert_ran, sample

# Each worker that traces spends many seconds on imports.
pytestmark = pytest.mark.xdist_group("tracing")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = hybridops.nn.BatchNorm2d(8, activation="relu")
        self.second = hybridops.nn.GroupNorm(2, 8, activation="silu")
        self.third = hybridops.nn.BatchNorm2d(8, momentum=None, affine=False)

    def forward(self, x):
        return self.third(self.second(self.first(x, x), x))


@pytest.fixture
def models():
    torch.compiler.reset()
    model = Model().to(DEVICE)
    return model, copy.deepcopy(model)


def step(call, model, x):
    x = x.detach().requires_grad_()
    y = call(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
    return y, gradients, model.state_dict()


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert ours[0].stride() == expected[0].stride()


@pytest.mark.parametrize(("layout", "dynamic"), [("contiguous", True), ("channels_last", False)])
def test_full_graph(backend, launches, models, layout, dynamic):
    model, twin = models
    # To Inductor a setting is only a string, so the default one stands for all.
    compiler = "inductor" if backend == "auto" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=compiler)
    for batch in (3, 5 if dynamic else 3):
        x = sample((batch, 8, 4, 6), layout=layout)
        expected = step(twin, twin, x)
        launches.clear()
        assert_same(step(compiled, model, x), expected)
        assert_ran(launches, backend)


def test_compiled_code_follows_the_setting(launches, models, monkeypatch):
    compiled, x = torch.compile(models[0], fullgraph=True, backend="eager"), sample((3, 8, 4, 4))
    with hybridops.use_backend("torch"):
        compiled(x)
    assert not launches
    with hybridops.use_backend("triton"):
        compiled(x)
    assert_ran(launches, "triton", ["forward"])
    launches.clear()
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "torch")
    compiled(x)
    assert not launches
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "triton")
    compiled(x)
    assert_ran(launches, "triton", ["forward"])


def test_use_backend_inside_compiled_code(launches, models):
    @torch.compile(fullgraph=True, backend="eager")
    def call(x):
        with hybridops.use_backend("triton"):
            return models[0](x)

    call(sample((3, 8, 4, 4)))
    assert_ran(launches, "triton", ["forward"])


def test_compiled_checkpoint_updates_statistics_once(backend, models):
    model, twin = models
    model.third = twin.third = torch.nn.Identity()
    x = sample((3, 8, 4, 4))
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_same(step(compiled, model, x), step(twin, twin, x))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_eager_checkpoint_keeps_statistics_as_torch_does(backend, momentum):
    kinds, x = (hybridops.nn.BatchNorm2d, torch.nn.BatchNorm2d), sample((3, 8, 4, 4))
    ours, stock = (kind(8, momentum=momentum, device=DEVICE) for kind in kinds)
    results = (
        step(partial(checkpoint, each, use_reentrant=False), each, x) for each in (ours, stock)
    )
    assert_same(*results)


@pytest.mark.parametrize("training", [True, False])
def test_export(backend, models, training):
    model, twin = (each.train(training) for each in models)
    x, file = sample((3, 8, 4, 4)), io.BytesIO()
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert "hybridops.norm" in str(program.graph)
    torch.export.save(program, file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), sample((5, 8, 4, 4))
    assert_same(step(loaded, loaded, x), step(twin, twin, x))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_recomputation_uses_the_setting_of_the_forward(launches, models, name, reentrant):
    x = sample((3, 8, 4, 4)).requires_grad_()
    with hybridops.use_backend(name):
        y = checkpoint(models[0], x, use_reentrant=reentrant)
    with hybridops.use_backend("torch" if name == "triton" else "triton"):
        y.sin().sum().backward()
    assert [each.candidate.backend for each in launches] == ["triton"] * 9 * (name == "triton")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_block_inside_a_checkpoint(launches, models, reentrant):
    def region(x):
        x = models[0].first(x)
        with hybridops.use_backend("torch"):
            return models[0].second(x)

    with hybridops.use_backend("triton"):
        y = checkpoint(region, sample((3, 8, 4, 4)).requires_grad_(), use_reentrant=reentrant)
    y.sum().backward()
    assert [(each.candidate.backend, each.problem.groups) for each in launches] == [
        ("triton", 0)
    ] * 3
