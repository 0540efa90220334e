"""What a patched model's layers tell of the problems to come."""

import pytest
import torch

import hybridops
from hybridops._dispatch import dispatcher, precompile
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.norm.problem import NormProblem
from hybridops._runtime import backends, building
from hybridops.tune import search
from hybridops.tune.plan_search import PlanSearch
from parity import GPUS


@pytest.fixture
def first_step(monkeypatch):
    """Lists each problem that runs, with whether its compilation had begun. Nothing is launched."""

    def run(problem, setting, tensors, scalars=()):
        met.setdefault(problem, problem in asked)
        precompile.look_ahead(problem, "cuda", 0, tensors)

    met, asked = {}, set()
    monkeypatch.setattr(dispatcher, "run", run)
    monkeypatch.setattr(dispatcher, "kernel_setting", lambda *_: "triton")
    monkeypatch.setattr(search, "describe_device", lambda _: GPUS[1])
    monkeypatch.setattr(backends, "usable", lambda *_: ("cuda",))
    monkeypatch.setattr(PlanSearch, "compile", lambda self, *_: asked.add(self.problem))
    monkeypatch.setattr(building, "seconds_waited", lambda: 1.0)
    return met


@pytest.mark.parametrize(("name", "surprises"), [("resnet50", 3), ("efficientnet_b0", 5)])
def test_most_layers_compile_ahead(first_step, name, surprises):
    model = pytest.importorskip("torchvision").models.get_model(name)
    hybridops.patch(model)(torch.zeros(2, 3, 64, 64)).sum().backward()
    assert len(first_step) > 30
    unforeseen = [each for each, asked in first_step.items() if not asked]
    assert all(each.direction == "forward" for each in unforeseen)
    assert sum(isinstance(each, NormProblem) for each in unforeseen) <= surprises
    assert sum(isinstance(each, Depthwise2dProblem) for each in unforeseen) <= 1


def test_a_slow_first_step_gets_generic_kernels_ready_too(first_step, monkeypatch, tmp_path):
    asked, x = [], torch.zeros(2, 24, 40, requires_grad=True)
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "1")
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(PlanSearch, "compile", lambda _, wanted, __: asked.extend(wanted))
    hybridops.group_norm(x, 3)
    assert [each.config.generic for each in asked] == [True, False]


def test_a_warm_cache_is_spared_the_forecast(first_step, monkeypatch):
    monkeypatch.setattr(building, "seconds_waited", lambda: 0.0)
    blocks = [
        torch.nn.Sequential(torch.nn.Conv1d(n, 2 * n, 1), torch.nn.GroupNorm(2, 2 * n))
        for n in (2, 4)
    ]
    with torch.no_grad():
        hybridops.patch(torch.nn.Sequential(*blocks))(torch.zeros(2, 2, 8))
    assert list(first_step.values()) == [False, False]
