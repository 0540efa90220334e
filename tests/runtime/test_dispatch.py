"""Settings, fallbacks, streams and CUDA graphs."""

import threading

import pytest
import torch

import hybridops
from hybridops._base.plan import describe_device
from hybridops._runtime import backends, override
from hybridops.tune import timing
from hybridops.tune.plan_search import PlanSearch
from norm_cases import arguments_for, check_case, our_norm, stock_norm
from parity import DEVICE, assert_ran, force_candidate, run_python, sample


def test_settings_ignore_case_and_spaces(monkeypatch, launches):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", " Triton\n")
    hybridops.group_norm(sample((2, 4, 4)), 2)
    with hybridops.use_backend(" TORCH "):
        hybridops.group_norm(sample((2, 4, 4)), 2)
    assert [each.candidate.backend for each in launches] == ["triton"]


@pytest.mark.parametrize(
    ("variable", "valid"),
    [("HYBRIDOPS_BACKEND", "auto, cuda, triton, torch"), ("HYBRIDOPS_AUTOTUNE", "1, 0, wait")],
)
def test_unknown_setting_lists_the_valid_ones(monkeypatch, variable, valid):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "triton")
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ValueError, match=f"{variable} is 'fast'.*{valid}"):
        hybridops.group_norm(sample((2, 4, 4)), 2)


def test_use_backend_nests_unwinds_and_keeps_to_its_thread():
    seen = []
    with hybridops.use_backend("triton"):
        with pytest.raises(KeyError), hybridops.use_backend("torch"):
            raise KeyError
        with pytest.raises(ValueError, match="valid values"), hybridops.use_backend("cudnn"):
            pass
        thread = threading.Thread(target=lambda: seen.append(override.backend()))
        thread.start()
        thread.join()
        seen.append(override.backend())
    assert [*seen, override.backend()] == ["auto", "triton", "auto"]


def test_backward_uses_the_setting_of_the_forward(backend, launches):
    y = hybridops.group_norm(sample((2, 4, 4)).requires_grad_(), 2)
    with hybridops.use_backend("torch"):
        y.sum().backward()
    assert_ran(launches, backend)


@pytest.mark.parametrize("mode", ["train", 2])
@pytest.mark.parametrize("uncovered", [lambda x: x.cpu(), lambda x: x.double()])
def test_auto_composes_what_no_kernel_covers(launches, mode, uncovered):
    x = uncovered(sample((2, 4, 4)))
    arguments = arguments_for(x, mode, "same", residual=True, activation="gelu")
    arguments = {k: v.to(x.device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    assert torch.equal(our_norm(**arguments), stock_norm(**arguments))
    assert not launches


def test_auto_composes_under_vmap():
    x = sample((3, 2, 4, 4))
    ours = torch.vmap(lambda each: hybridops.group_norm(each, 2))(x)
    torch.testing.assert_close(ours, torch.nn.functional.group_norm(x.flatten(0, 1), 2).view_as(x))


@pytest.mark.parametrize(
    ("name", "x", "cause"),
    [("cuda", torch.ones(2, 4), "x is on cpu"), ("triton", torch.ones(2, 4).double(), "float64")],
)
def test_a_forced_backend_never_falls_back(name, x, cause):
    with hybridops.use_backend(name), pytest.raises(RuntimeError, match=f"{name} backend.*{cause}"):
        hybridops.group_norm(x, 2)


@pytest.mark.portable
def test_import_is_inert(tmp_path):
    code = (
        "import sys, torch, hybridops; print(torch.cuda.is_initialized(), 'triton' in sys.modules)"
    )
    assert run_python(code, HYBRIDOPS_CACHE_DIR=tmp_path).split() == ["False", "False"]
    assert not list(tmp_path.iterdir())


NO_COMPILER = """
import warnings, torch, hybridops
from hybridops._dispatch import dispatcher
from hybridops._runtime import host
from contract import OPS, Call
torch.backends.cudnn.allow_tf32 = False
warnings.filterwarnings("error", ".*hybridops")
for name, samples in (("cuda", OPS), ("triton", OPS[:1])):
    with hybridops.use_backend(name):
        for sample in samples:
            ours, stock = Call(sample), Call(sample)
            torch.testing.assert_close(ours.step(), stock.step(stock.stock), atol=1e-3, rtol=1e-3)
ran = dispatcher._chosen | dispatcher._provisional
print(*sorted({each.candidate.backend for each in ran.values()}))
print(host.runtime(), hybridops.finish_tuning())
"""


@pytest.mark.gpu
@pytest.mark.long
def test_both_backends_and_cublas_run_without_compilers():
    compilers = dict.fromkeys(["CXX", "CC"], "no-such-compiler")
    assert run_python(NO_COMPILER, **compilers) == "cublas cuda triton\nNone True\n"


@pytest.mark.gpu
def test_deterministic_mode_never_times(backend, launches, tuning, monkeypatch):
    monkeypatch.setattr(timing.Timer, "__init__", None)
    monkeypatch.setattr(PlanSearch, "recall", None)
    torch.use_deterministic_algorithms(True)
    try:
        hybridops.group_norm(sample((8, 32, 32, 32)), 4)
    finally:
        torch.use_deterministic_algorithms(False)
    (ran,) = launches
    device = describe_device(0)
    assert ran.candidate == backends.candidates(ran.problem, ran.candidate.backend, device)[0]


def training_step(arguments, gradient):
    x = arguments["x"].detach().requires_grad_()
    y = our_norm(**arguments | {"x": x})
    return y.detach(), torch.autograd.grad(y, x, gradient)[0]


@pytest.mark.gpu
def test_first_call_inside_a_capture(backend, tuning, monkeypatch):
    monkeypatch.setattr(timing.Timer, "__init__", None)
    x = sample((64, 64, 28, 28), layout="channels_last")
    arguments, gradient = arguments_for(x, "untracked", activation="silu"), torch.randn_like(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = training_step(arguments, gradient)
    for _ in range(3):
        x.copy_(sample(x.shape))
        graph.replay()
        with hybridops.use_backend("torch"):
            torch.testing.assert_close(
                captured, training_step(arguments, gradient), atol=1e-4, rtol=1e-4
            )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("cuda", (67, 264, 55, 55), "channels_last"),
        pytest.param("cuda", (64, 200, 56, 56), "contiguous", marks=pytest.mark.full),
        ("triton", (67, 264, 55, 55), "channels_last"),
    ],
)
@pytest.mark.long
@pytest.mark.triton_too
def test_streams_graphs_and_repeats_give_the_same_bits(monkeypatch, launches, name, shape, layout):
    """Every candidate, on two streams at once, with a graph replay on a third and a busy fourth."""
    x = sample(shape, torch.bfloat16, layout)
    arguments, gradient = arguments_for(x, "untracked", activation="relu"), torch.randn_like(x)
    streams, matrix = [torch.cuda.Stream() for _ in range(4)], sample((4096, 4096), torch.bfloat16)
    for rank in range(100):
        exhausted, graph = force_candidate(monkeypatch, name, rank), torch.cuda.CUDAGraph()
        with hybridops.use_backend(name):
            expected = training_step(arguments, gradient)
            with torch.cuda.graph(graph):
                results = [training_step(arguments, gradient)]
            for _ in range(2):
                with torch.cuda.stream(streams[3]):
                    torch.cuda._sleep(1_000_000)
                    torch.linalg.matrix_power(matrix, 8)
                for stream in streams[:2]:
                    with torch.cuda.stream(stream):
                        results.append(training_step(arguments, gradient))
                with torch.cuda.stream(streams[2]):
                    graph.replay()
        torch.cuda.synchronize()
        assert all(all(map(torch.equal, each, expected)) for each in results)
        if all(exhausted):
            break


@pytest.mark.gpu
def test_runs_on_the_current_stream_without_synchronising(backend):
    norm = hybridops.nn.BatchNorm1d(8, momentum=None, activation="relu", device="cuda")
    source = sample((4, 8, 16))
    expected, x = norm(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = norm(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_a_device_that_is_not_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = sample((4, 8, 16))
    y = hybridops.group_norm(x.to("cuda:1"), 2)
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(y.to(DEVICE), hybridops.group_norm(x, 2))


def test_similar_problems_never_share_a_plan(backend, launches):
    changes = [
        {},
        {"dtype": torch.float16},
        {"layout": "channels_last"},
        {"activation": "relu"},
        {"mode": "eval"},
    ]
    for change in changes * 2:
        check_case((2, 8, 4, 4), **change)
    assert len(set(map(id, launches))) == 2 * len(changes)
