"""Every candidate for a printed expression matches the reference, on every path of its kernel."""

import pickle

import pytest
import torch

from compiling import assert_as_eager
from expressions import problems_of, programs
from hybridops._base.plan import describe_device
from hybridops._runtime import backends
from hybridops._runtime.executable import Executable
from hybridops.tune import entry, trial
from parity import DEVICE, GPUS, INDEX, run_python

pytestmark = pytest.mark.usefixtures("kernels")
NAMES = [*programs(1)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [3, pytest.param(1237, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("which", [pytest.param("cuda", marks=pytest.mark.gpu), "triton"])
def test_every_candidate(name, rows, which):
    problems = problems_of(*programs(rows)[name])
    assert problems
    for problem in problems:
        bench = trial.Bench(problem, torch.device(DEVICE))
        for candidate in backends.candidates(problem, which, describe_device(INDEX)):
            assert bench.fault(Executable(problem, candidate, INDEX)) is None, (
                candidate,
                entry.describe(problem),
            )


def test_a_trial_finds_a_fault():
    class Idle(Executable):
        def __call__(self, tensors, scalars):
            super().__call__(tensors, scalars)
            tensors[-1][-1] = torch.nan

    problem = problems_of(*programs(40)["bias"])[0]
    candidate = backends.candidates(problem, "triton", describe_device(INDEX))[0]
    assert trial.Bench(problem, torch.device(DEVICE)).fault(Idle(problem, candidate, INDEX))


def compile_all(file, name):
    for problem in pickle.loads(file.read_bytes()):
        best = backends.candidates(problem, name, GPUS[1])[0]
        for launch in backends.plan(problem, best, GPUS[1]).launches:
            assert backends.binary(launch.kernel, 90).cubin.startswith(b"\x7fELF")
            print(launch.kernel.name)


@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.portable
def test_they_compile(tmp_path, name):
    file = tmp_path / "problems"
    file.write_bytes(pickle.dumps([e for each in programs(3).values() for e in problems_of(*each)]))
    code = (
        f"import pathlib, test_kernels as t; t.compile_all(pathlib.Path({str(file)!r}), {name!r})"
    )
    assert set(run_python(code, TRITON_INTERPRET=None).split()) == {
        "pointwise_map",
        "pointwise_rows",
    }


@pytest.mark.parametrize(("least", "outermost"), [(20 * 512, 20), (20 * 512 + 1, 3)])
def test_all_samples_meet_a_large_table_together(backend, launches, monkeypatch, least, outermost):
    monkeypatch.setattr("hybridops._ops.pointwise.problem._TABLE", least)
    x, table = torch.randn(3, 20, 512, device=DEVICE), torch.randn(20, 512, device=DEVICE)
    assert_as_eager(lambda x, table: x * table + 1, x, table)
    assert [each.problem.along[0] for each in launches] == [outermost]
