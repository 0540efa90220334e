"""What each release has stored still opens, and its interface still holds. write.py adds one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.export.passes import move_to_device_pass

import hybridops
import write
from hybridops._cli import main
from hybridops.tune import archive
from hybridops.tune.workloads import WORKLOADS
from parity import DEVICE
from patching import fuses

FOLDER = Path(__file__).parent
RELEASES = sorted(each.parent for each in FOLDER.glob("*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_the_schemas(release):
    stored = json.loads((release / "interface.json").read_text())["schemas"]
    assert len(stored) >= 14
    assert set(stored) <= set(write.schemas())


@each_release
def test_the_signatures(release):
    """A function may only gain keywords that have a default."""
    today = write.signatures()
    for name, stored in json.loads((release / "interface.json").read_text())["signatures"].items():
        assert [each for each in today[name] if each in stored] == stored, name
        added = (each for each in today[name] if each not in stored)
        assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in added), name


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.xdist_group("contract")
@pytest.mark.parametrize(
    "file", sorted(FOLDER.glob("*/programs/*.pt2")), ids=lambda f: f"{f.parts[-3]}-{f.stem}"
)
def test_an_exported_program(file, request, full_precision, launches):
    if file.stem == "sync_batch_norm":
        request.getfixturevalue("one_rank")
    program = move_to_device_pass(torch.export.load(file), DEVICE)
    inputs = [each.detach().to(DEVICE).requires_grad_() for each in program.example_inputs[0]]
    y = program.module()(*inputs)
    found = [each.cpu() for each in (y, *torch.autograd.grad(y.sin().sum(), inputs))]
    expected = torch.load(file.with_name("results.pt"))[file.stem]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert launches


@each_release
def test_a_pickle_of_a_patched_model(release, kernels, full_precision):
    model, x, y = torch.load(release / "patched.pt", DEVICE, weights_only=False)
    torch.testing.assert_close(model(x), y, atol=1e-4, rtol=1e-4)
    assert fuses(model, x) == {"1": "relu"}
    assert all(each is getattr(hybridops, each.__name__) for each in model.functions[:-1])


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*/marked.pt")), ids=lambda f: f.parts[-2])
def test_pickles_with_marks(file, kernels, full_precision, launches):
    for model, x, y in torch.load(file, DEVICE, weights_only=False):
        launches.clear()
        torch.testing.assert_close(model(x), y, atol=1e-4, rtol=1e-4)
        assert launches


@each_release
def test_an_exported_cache(release, monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    stored = json.loads((release / "winners.json").read_text())["entries"]
    assert main(["cache", "import", str(release / "winners.json")]) == main(["cache", "list"]) == 0
    assert archive.entries() == stored


@each_release
def test_a_workload_file(release, capsys):
    assert main(["tune", "--list", str(release / "workloads.txt")]) == 0
    stored = (release / "workloads.listed.txt").read_text().splitlines()
    # A pattern also finds the workloads that have been added since.
    added = {each.name for each in WORKLOADS} - set(stored)
    assert [each for each in capsys.readouterr().out.splitlines() if each not in added] == stored


def test_a_cache_folder(capsys, monkeypatch, tmp_path):
    def contents():
        return {each.name: each.read_bytes() for each in tmp_path.glob("tuning/*.json")}

    shutil.copytree(FOLDER / "0.1.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    before, file = contents(), str(tmp_path / "winners.json")
    for command in (["list"], ["export", file], ["clear"], ["import", file]):
        assert main(["cache", *command]) == 0
    assert capsys.readouterr().out.count("quick, stale") == 2
    assert contents() == before
