"""Other Pythons, compilers and GPUs than those of this machine."""

import functools
import os

import pytest
import torch

from hybridops._base import store
from hybridops._runtime import backends, executable
from hybridops.cuda.host import compiler, runtime
from hybridops.triton_kernels.host import compiler as triton_compiler
from norm_cases import check_case
from parity import GPUS, run_python
from problems import PROBLEM

H100 = GPUS[1]
FUTURE = H100._replace(name="X900", architecture=900)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """What the next builds of the runtime give. Only b"sound" loads."""

    def load(library, real=runtime._import):
        return library if library == b"sound" else real(library)

    results = []
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(runtime, "_build_library", lambda: results.pop(0))
    monkeypatch.setattr(runtime, "_import", load)
    monkeypatch.setattr(runtime, "load", runtime.load.__wrapped__)
    return results


def test_a_runtime_that_does_not_load_is_not_stored(builds):
    builds += [b"broken", b"sound"]
    with pytest.raises(ImportError):
        runtime.load()
    assert runtime.load() == runtime.load() == b"sound"


def test_a_stored_runtime_that_does_not_load_is_built_again(builds, tmp_path):
    builds += [b"sound"] * 2
    runtime.load()
    (stored,) = (each for each in (tmp_path / "runtime").iterdir() if not each.suffix)
    store.write_checked(f"runtime/{stored.name}", b"of another machine")
    assert runtime.load() == store.read_checked(f"runtime/{stored.name}") == b"sound"


def test_each_compiler_builds_its_own_runtime(builds, monkeypatch):
    builds += [b"sound"] * 3
    for name in ("g++-12", "g++-14", "g++-12"):
        monkeypatch.setenv("CXX", name)
        runtime.load()
    assert len(builds) == 1


@pytest.mark.portable
def test_a_python_without_memfd_create():
    assert backends.runtime()
    code = "import os; vars(os).pop('memfd_create', None)\n"
    code += "from hybridops._runtime import backends; print(backends.runtime_obstacle())"
    assert run_python(code) == "None\n"


def first_kernel(backend):
    candidate = backends.candidates(PROBLEM, backend, H100)[0]
    return backends.plan(PROBLEM, candidate, H100).launches[0].kernel


def test_a_gpu_that_is_newer_than_the_compilers(monkeypatch):
    ptx = backends.binary(first_kernel("cuda"), FUTURE.architecture).cubin
    assert f".target sm_{max(compiler._known_architectures())}".encode() in ptx
    monkeypatch.delitem(os.environ, "TRITON_INTERPRET", raising=False)
    assert "X900 is newer than Triton" in backends.obstacle("triton", FUTURE)
    assert triton_compiler.knows(100)


@pytest.mark.gpu
def test_kernels_run_from_ptx(monkeypatch, launches):
    monkeypatch.setattr(compiler, "_known_architectures", lambda: [80])
    monkeypatch.setattr(backends, "_binaries", {})
    monkeypatch.setattr(executable, "_function", functools.cache(executable._function.__wrapped__))
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    check_case((8, 128, 32, 32), torch.bfloat16, "channels_last", activation="relu")
    assert launches
    assert not any(each.cubin.startswith(b"\x7fELF") for each in backends._binaries.values())


@pytest.mark.portable
def test_triton_fuses_multiplications_with_additions_whatever_its_default(tmp_path):
    code = "import hashlib, test_installs as t\n"
    code += "print(hashlib.sha256(t.backends.binary(t.first_kernel('triton'), 90).cubin).digest())"
    digests = {
        run_python(
            code,
            TRITON_INTERPRET=None,
            TRITON_DEFAULT_FP_FUSION=default,
            HYBRIDOPS_CACHE_DIR=tmp_path / default,
        )
        for default in "01"
    }
    assert len(digests) == 1
