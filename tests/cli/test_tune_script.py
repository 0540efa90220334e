"""`hybridops tune` and its workload files, and `hybridops doctor`."""

import re
import sys

import pytest
import torch

from hybridops._cli import main, tune_command
from hybridops._runtime import executable
from hybridops.tune import archive, cache, collector, entry, script, search, spec
from hybridops.tune.plan_search import PlanSearch
from parity import DEVICE, INDEX, ROOT, run_python, start_python
from problems import PROBLEM

FILE = """\
# For the décodeur
format = 1
group_norm shape=16x320x64x64 dtype=bfloat16 layout=channels_last activation=silu groups=32
depthwise_conv1d shape=8x64x200 kernel_size=4 padding=causal  # audio
bn-nhwc-7
"""
MEANING = [line.partition("#")[0].strip() for line in FILE.splitlines()[2:]]


def listed(capsys, tmp_path, content):
    (tmp_path / "workloads.txt").write_bytes(content)
    status = main(["tune", "--list", "--file", str(tmp_path / "workloads.txt")])
    output, errors = capsys.readouterr()
    return status, output.splitlines(), errors


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\n \n\t").rstrip().encode(),
        lambda text: text.upper().encode(),
        lambda text: text.replace("bfloat16", "bf16").replace("channels_last", "NHWC").encode(),
        lambda text: text.replace("=", " = ").replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: text.replace("16x320x64x64", "(16, 320, 64, 64),").encode(),
        lambda text: (
            text.replace("kernel_size", "kernel-size").replace("causal", '"causal"').encode()
        ),
    ],
)
def test_a_file_means_the_same_however_it_is_saved(capsys, tmp_path, save):
    assert listed(capsys, tmp_path, save(FILE)) == (0, MEANING, "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("softmax shape=2x4", "'softmax' is not an op"),
        ("bn-9", "no workload matches 'bn-9'"),
        ("group_norm shape=2x4", "group_norm needs groups"),
        pytest.param("a" * 100_000, "the limit of 1000 characters", id="letters"),
        pytest.param("a" + "\u0301\u0316" * 100_000, "the limit of 1000 characters", id="accents"),
        ("group_norm 2x4 groups=2", "a line is a workload's name, or an op"),
        ("group_norm shape=2x4 groups=3", "num_groups"),
        ("batch_norm shape=2x4 groups=2", "batch_norm has no option 'groups'"),
        ("batch_norm shape=2x4 shape=2x8", "shape is given twice"),
        ("batch_norm shape=2x4 dtype=int8", "dtype is 'int8'; the valid values are float32"),
        ("batch_norm shape=2x4 dtype=", "dtype is ''"),
        ("batch_norm shape=2x0", "shape is '2x0'"),
        ("batch_norm shape=8,1,024", "shape is '8,1,024'"),
        ("batch_norm shape=8x1,500", "shape is '8x1,500'"),
        ("batch_norm shape=8", "a number of channels"),
        ("batch_norm shape=999999x999999x9", "the limits are"),
        ("depthwise_conv1d shape=2x4x9 kernel_size=3 padding=left", "padding is 'left'"),
        ("format = 2", "this release reads format 1"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(capsys, tmp_path, line, cause):
    status, output, errors = listed(capsys, tmp_path, f"nll\r\n\r\n{line}\r\n".encode())
    assert (status, output) == (2, [])
    assert "workloads.txt, line 3: " in errors
    assert cause in errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"# \n", "no workload"), (b"nll\n" * 2**19, "1 MiB")],
    ids=["empty", "large"],
)
def test_an_empty_or_a_huge_file(capsys, tmp_path, content, cause):
    assert cause in listed(capsys, tmp_path, content)[2]


def test_flags_say_what_a_line_says(capsys):
    flags = "--op Batch-Norm --shape 8,64,7,7 --dtype BF16 --residual --mode eval"
    assert main(["tune", "--list", *flags.split()]) == 0
    line = "batch_norm shape=8x64x7x7 dtype=bfloat16 mode=eval residual=yes"
    assert capsys.readouterr().out == f"{line}\n"
    assert [each.name for each in spec.parse_line(line)] == [line]


def test_the_shapes_of_the_shipped_tables_are_read(capsys):
    assert main(["tune", "--list", str(ROOT / "tune/tables/common.txt")]) == 0
    assert len(capsys.readouterr().out.splitlines()) > 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--shape 2x4", "--shape needs --op"),
        ("--file missing.txt", "missing.txt"),
        ("nll -- python", "`--` takes a program"),
        ("--", "`--` takes a program"),
    ],
)
def test_bad_arguments(capsys, arguments, cause):
    assert main(["tune", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("budget", ["0", "-1", "nan", "soon"])
def test_a_bad_budget(capsys, budget):
    with pytest.raises(SystemExit):
        main(["tune", f"--budget={budget}"])
    assert "is not a time" in capsys.readouterr().err


def summary(capsys):
    output = capsys.readouterr().out
    return *map(int, re.search(r"(\d+) problems? tuned, (\d+) already", output).groups()), output


@pytest.mark.gpu
@pytest.mark.long
def test_budget_ctrl_c_resuming_and_levels(tuning, capsys, monkeypatch):
    flags = "--backend cuda --op linear --shape 64x64 --outputs 32 --activation silu"
    command = ["tune", *flags.split()]
    assert main([*command, "--budget=0.001"]) == 0
    assert summary(capsys)[:2] == (1, 0)

    def interrupted(self, *arguments, tune=search.Search.tune, **options):
        if getattr(self.problem, "direction", "") == "backward":
            raise KeyboardInterrupt
        return tune(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(search.Search, "tune", interrupted)
        assert main(command) == 130
    assert summary(capsys)[:2] == (1, 1)
    for more, counts in (([], (3, 2)), (["--level=thorough"], (5, 0)), ([], (0, 5))):
        assert main([*command, *more]) == 0
        *found, output = summary(capsys)
        assert tuple(found) == counts
    assert re.search(r"scale_shift forward .* cuda .* cuda .*\d%", output)


PROGRAM = """
import os, signal, sys, torch, hybridops
from hybridops.tune import timing
timing.Timer.__init__ = None
for length in (784, 800, 64):
    x = torch.rand(3, length, device="cuda")
    hybridops.bernoulli_nll(x, x)
os.kill(os.getppid(), signal.SIGINT)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.gpu
@pytest.mark.long
def test_a_program_is_tuned_though_it_was_interrupted(tuning, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert main(["tune", "--backend=cuda", "--", sys.executable, "-c", PROGRAM]) == 1
    *counts, output = summary(capsys)
    assert counts == [3, 0]
    assert re.findall(r"forward 3x(\d+)", output) == ["784", "64", "800"]
    assert len(list(filter(cache.is_current, archive.entries()))) == 3


PATCHED = """
import torch, hybridops
step = hybridops.patch(lambda x: (x * 1.25 + 3).sin())
assert hybridops.patch_report(step, torch.ones(77, device="cuda")).sites[0].kernel
"""


@pytest.mark.gpu
@pytest.mark.long
def test_a_programs_graphs_go_into_the_cache(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert main(["tune", "--backend=cuda", "--", sys.executable, "-c", PATCHED]) == 0
    run_python(f"from hybridops._graph import stages; stages.build = None{PATCHED}")


def test_the_table_and_an_interruption(capsys, monkeypatch):
    def finish(job, level):
        if job == "second":
            raise KeyboardInterrupt
        return script.Outcome(entry.describe_briefly(PROBLEM), [("[best]", 4.0)], 3.0, True)

    monkeypatch.setattr(script, "finish", finish)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
    assert tune_command._work([("[red]mine", lambda: ["first", "second"])], "quick", 60) == 130
    *counts, output = summary(capsys)
    assert counts == [1, 0]
    assert re.search(r"\[red\]mine:\s+norm forward 4x16x576 float32 .* \[best\] +4.0 +75%", output)


def test_a_recording_survives_half_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv(collector.VARIABLE, str(tmp_path))
    for _ in range(3):
        collector.note(PlanSearch(PROBLEM, "triton", INDEX))
    file = next(tmp_path.iterdir())
    file.write_bytes(file.read_bytes()[:50])
    assert [job.problem for job in collector.read(tmp_path)] == [PROBLEM]
    with pytest.raises(OSError, match="no-such-program could not be started"):
        script.record_program(["no-such-program"], "auto")


def test_doctor_reports_what_works(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert str(torch.__version__) in output
    assert output.count("a kernel ran" if DEVICE == "cuda" else "it needs a GPU") == 2
    assert ("a kernel ran in the interpreter" in output) == (DEVICE == "cpu")


def test_doctor_notices_a_kernel_that_fails(capsys, monkeypatch):
    def failing(*_):
        raise RuntimeError("mask has unsupported dtype")

    monkeypatch.setattr(executable.Executable, "__call__", failing)
    assert main(["doctor"]) == 1
    assert "mask has unsupported dtype" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.portable
def test_doctor_tells_how_to_mend(tmp_path):
    (tmp_path / "file").touch()
    broken = {"CXX": "no-such-compiler", "HYBRIDOPS_CACHE_DIR": tmp_path / "file/cache"}
    process = start_python("-m", "hybridops", "doctor", HYBRIDOPS_BACKEND="fast", **broken)
    output, errors = process.communicate()
    assert process.returncode == 1, errors
    for words in ("install g++", "Set HYBRIDOPS_CACHE_DIR", "the valid values are auto"):
        assert words in output
