"""The parts of benchmarks/ that need no GPU."""

import itertools
import json

import pytest
import torch
from torch import nn

import drawn
import hybridops
import models
import suite
from hybridops._graph.function import Compiled
from hybridops.tune import workloads
from parity import DEVICE, ROOT, output_of, start_python


@pytest.mark.portable
def test_the_chart_has_the_workloads_of_every_op(tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    output_of(start_python(ROOT / "benchmarks/chart.py", ROOT / "docs/benchmark.json", chart))
    of_ops = set(workloads.WORKLOADS) - set(workloads.expressions.WORKLOADS)
    for file in (chart, ROOT / "docs/benchmark.svg"):
        assert all(f">{each.name}<" in file.read_text() for each in of_ops)


@pytest.mark.portable
def test_the_table_and_the_chart_of_whole_models(tmp_path):
    pytest.importorskip("matplotlib")
    figures = {"wall_ms": 2.0, "device_ms": 1.0, "first_s": 7.5}
    rows = {name: dict.fromkeys(suite.CONTENDERS, figures) for name in ("one", "other")}
    rows["other"]["compiled"] = figures | {"wall_ms": 8.0}
    assert "| `other` | 2.0 / 1.0 (7.5 s) |" in suite.summary(rows)
    assert "2.00 times as fast as compiled, and at least 1.00" in suite.summary(rows)
    report, chart = tmp_path / "models.json", tmp_path / "chart.svg"
    rows["failing"] = {"eager": figures}
    report.write_text(json.dumps({"gpu": "a GPU", "torch": "2", "models": rows}))
    output_of(start_python(ROOT / "benchmarks/chart.py", report, chart))
    assert all(f">{each}<" in chart.read_text() for each in (*rows, "1.0", "0.2"))


def test_the_summary_names_what_is_wrong_or_fails():
    figures = {"wall_ms": 2.0, "device_ms": 1.0, "first_s": 7.5}
    rows = {
        "right": {"eager": figures, "patched": figures | {"gradient_error": 1.0}},
        "wrong": {"eager": figures, "patched": figures | {"gradient_error": 9.0}},
        "raises": {"eager": figures},
    }
    assert "| `raises` | 2.0 / 1.0 (7.5 s) | fails | fails |" in suite.summary(rows)
    assert suite.summary(rows).endswith("Patched is wrong on wrong, raises.")


@pytest.mark.parametrize("factor", [1, 1.25])
def test_the_check_finds_a_wrong_result_beside_dropout(programs, monkeypatch, factor):
    def scaled(self, *inputs, usual=Compiled.__call__):
        return [each * factor for each in usual(self, *inputs)]

    monkeypatch.setattr(Compiled, "__call__", scaled)
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 4)).to(DEVICE)
    found = models.errors(hybridops.patch(model), (torch.randn(32, 16, device=DEVICE),))
    assert [each > models.MOST_ERROR for each in found.values()] == [factor != 1] * 2
    assert programs


@pytest.mark.portable
def test_a_seed_draws_the_same_models_of_every_kind():
    def first(seed):
        return [names[0] for names in itertools.islice(drawn.draw(seed), len(drawn.KINDS))]

    for each in ("timm", "torchvision", "transformers", "diffusers"):
        pytest.importorskip(each)
    assert first(0) == first(0) != first(1)
    assert [each.partition("/")[0] for each in first(1)] == [*drawn.KINDS]
    assert all(map(drawn.is_name, first(1)))


@pytest.mark.portable
def test_a_drawn_model_loses_layers_and_keeps_its_width():
    pytest.importorskip("transformers")
    model, inputs, _ = drawn.build("encoder/electra/infer", drawn.Size(7e6, 1 / 32), DEVICE)
    assert (model.config.num_hidden_layers, model.config.hidden_size) == (3, 256)
    assert [each.dtype for each in models.run(model, inputs)] == [torch.bfloat16]
    with pytest.raises(MemoryError, match="parameters"):
        drawn.build("encoder/electra/infer", drawn.Size(1e6, 1), DEVICE)
