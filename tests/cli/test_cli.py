"""The command line, in the checkout and from an installed package."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from hybridops._cli import main
from parity import DEVICE, ROOT, output_of, start_python


def test_bench_lists_by_pattern(capsys):
    assert main(["bench", "--list", "BN-*-res", "bn-nhwc-7"]) == 0
    lines = capsys.readouterr().out.splitlines()
    names = [line.split()[0] for line in lines]
    assert names == ["bn-nhwc-56-res", "bn-nhwc-14-res", "bn-nhwc-7"]
    assert all("layout=channels_last" in each for each in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bn-9"], "no workload matches 'bn-9'"),
        (["--json", "missing/out.json"], "--json must name"),
    ],
)
def test_bench_refuses_bad_arguments(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_writes_a_table_and_json(capsys, tmp_path):
    file = tmp_path / "out.json"
    assert main(["bench", "bn-nhwc-7", "--backend=cuda", "--backend=triton", f"--json={file}"]) == 0
    assert "bn-nhwc-7" in capsys.readouterr().out
    forward, both = json.loads(file.read_text())["rows"]
    assert list(both["device_us"]) == list(both["wall_us"]) == ["cuda", "triton", "eager"]
    assert [len(row["winners"]["triton"]) for row in (forward, both)] == [1, 2]


def pip_install(source, target):
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
    output_of(
        start_python("-m", "pip", "install", *options, "--target", target, source, PYTHONPATH=None)
    )


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path / "checkout"
    for folder in ("hybridops", "cuda", "triton_kernels", "tune", "tests"):
        shutil.copytree(
            ROOT / folder,
            copy / folder,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def as_wheel(checkout):
    """By way of the sdist, as `build` does it."""
    output_of(start_python("-m", "build", "--no-isolation", checkout, PYTHONPATH=None))
    (wheel,) = checkout.glob("dist/*.whl")
    assert "hybridops/cuda/__init__.py" not in zipfile.ZipFile(wheel).namelist()
    return wheel


def as_git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.full)])
@pytest.mark.long
@pytest.mark.slow_on_a_gpu
def test_installed_package_runs_the_demo(checkout, tmp_path, package):
    site = tmp_path / "site"
    pip_install(package(checkout), site)
    shutil.rmtree(checkout)
    assert list(site.glob("hybridops/tune/tables/*.json"))
    kernels = (each.relative_to(ROOT) for each in (ROOT / "cuda").glob("*/*.*"))
    assert all((site / "hybridops" / each).is_file() for each in kernels)
    assert {each.name for each in site.iterdir() if each.suffix != ".dist-info"} == {
        "bin",
        "hybridops",
    }

    folders = [each for each in os.get_exec_path() if not shutil.which("nvcc", path=each)]
    variables = os.environ | {
        "PATH": os.pathsep.join(folders),
        "PYTHONPATH": str(site),
        "CUDA_HOME": str(tmp_path / "no-toolkit"),
        "HYBRIDOPS_CACHE_DIR": str(tmp_path / "cache"),
    }
    variables.pop("TRITON_INTERPRET", None)
    command = [sys.executable, site / "bin/hybridops", "demo"]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Every output and gradient matches PyTorch" in result.stdout
    assert ("run in the interpreter" if DEVICE == "cpu" else " cuda ") in result.stdout
