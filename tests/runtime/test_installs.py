"""Other Pythons, compilers and GPUs than those of this machine."""

import functools
import os

import pytest
import torch

from hybridops._runtime import backends, executable, host
from hybridops.cuda.host import nvrtc
from hybridops.triton_kernels.host import compiler as triton_compiler
from norm_cases import check_case
from parity import GPUS, run_python
from problems import PROBLEM

H100 = GPUS[1]
FUTURE = H100._replace(name="X900", architecture=900)


@pytest.mark.portable
def test_a_python_without_memfd_create():
    assert host.runtime()
    code = "import os; vars(os).pop('memfd_create', None)\n"
    code += "from hybridops._runtime import host; print(host.begin().exception(0))"
    assert run_python(code) == "None\n"


def first_kernel(backend):
    candidate = backends.candidates(PROBLEM, backend, H100)[0]
    return backends.plan(PROBLEM, candidate, H100).launches[0].kernel


def test_a_gpu_that_is_newer_than_the_compilers(monkeypatch):
    ptx = backends.binary(first_kernel("cuda"), FUTURE.architecture).cubin
    assert f".target sm_{max(nvrtc.known_architectures())}".encode() in ptx
    monkeypatch.delitem(os.environ, "TRITON_INTERPRET", raising=False)
    assert "X900 is newer than Triton" in backends.obstacle("triton", FUTURE)
    assert triton_compiler.knows(100)


@pytest.mark.gpu
def test_kernels_run_from_ptx(monkeypatch, launches):
    monkeypatch.setattr(nvrtc, "known_architectures", lambda: [80])
    monkeypatch.setattr(backends, "_binaries", {})
    monkeypatch.setattr(backends, "_recipe", backends._recipe.__wrapped__)
    monkeypatch.setattr(executable, "_function", functools.cache(executable._function.__wrapped__))
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda")
    check_case((8, 128, 32, 32), torch.bfloat16, "channels_last", activation="relu")
    assert launches
    assert not any(each.cubin.startswith(b"\x7fELF") for each in backends._binaries.values())


@pytest.mark.full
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
