"""With a GPU the suite runs every backend there; without one, Triton's interpreter."""

import gc
import os
import shutil
import sys
import tempfile

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
# The same code, compiled a tenth sooner.
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
# Tests of the tuner switch it on; the others choose their configurations themselves.
os.environ["HYBRIDOPS_AUTOTUNE"] = "0"
# Workers inherit the variable under its second name; tests set the first as they need.
if "HYBRIDOPS_BACKEND" in os.environ:
    os.environ["HYBRIDOPS_TEST_ONLY"] = os.environ.pop("HYBRIDOPS_BACKEND").strip().lower()

import hybridops  # noqa: E402
from hybridops._base import log, store  # noqa: E402
from hybridops._dispatch import dispatcher, precompile  # noqa: E402
from hybridops._patch import sites  # noqa: E402
from hybridops._runtime import building, cores, executable, host, worker  # noqa: E402
from hybridops._runtime.replaying import tapes  # noqa: E402
from parity import pairwise, product  # noqa: E402

# The tests leave no core idle, so a worker of low priority would starve.
USUAL_NICENESS, worker.NICENESS = worker.NICENESS, 0


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="test every combination of options")


def pytest_configure(config):
    torch.set_num_threads(1)
    if "HYBRIDOPS_CACHE_DIR" not in os.environ:
        folder = os.environ["HYBRIDOPS_CACHE_DIR"] = tempfile.mkdtemp(prefix="hybridops-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if HAS_GPU and not hasattr(config, "workerinput"):
        # The workers would all wait for this build; it can run while they collect.
        host.begin()


@pytest.fixture(scope="session", autouse=True)
def _with_the_host_runtime():
    """On a GPU, no test sees it arrive."""
    if HAS_GPU:
        host.runtime()


@pytest.fixture(autouse=True)
def _on_busy_cores(request, monkeypatch):
    """Workers get no work that nothing waits for, and need not share cores with other tests'."""
    if "own_workers" not in request.fixturenames:
        monkeypatch.setattr(cores, "claim", lambda: store.Claim(os.getpid()))
    if "first_step" not in request.fixturenames:
        monkeypatch.setattr(precompile, "_compile", lambda _: None)
    yield
    with building._lock:
        for name, job in list(building._supervisor._jobs.items()):
            if job.urgency == building.Urgency.LATER and not job.is_taken:
                del building._supervisor._jobs[name]


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("options"):
        cases = (product if metafunc.config.getoption("full") else pairwise)(marker.kwargs)
        metafunc.parametrize("case", cases, ids=_case_name)


def _case_name(case):
    names = (f"{key}={value}" for key, value in case.items())
    return "-".join(names).replace("torch.", "").replace(" ", "")


def _needs_full(item):
    """Triton's compiler would take most of a GPU's run, and the interpreter has covered these."""
    marks = {marker.name for marker in item.iter_markers()}
    slow = "triton" in item.name and "HYBRIDOPS_TEST_ONLY" not in os.environ
    beside_a_gpu = marks & {"portable", "slow_on_a_gpu"} or (slow and "triton_too" not in marks)
    return "full" in marks or (HAS_GPU and beside_a_gpu)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=list(filter(_needs_full, items)))
        items[:] = [item for item in items if not _needs_full(item)]
    # A long test that starts last keeps all other workers waiting. One that starts beside its twin
    # for the cuda backend compiles the same kernels again.
    items.sort(key=lambda item: (not item.get_closest_marker("long"), "[auto" in item.name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU, and there is none")


def _switches():
    return {
        "gradients": torch.is_grad_enabled(),
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "TF32 in products": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "TF32 in convolutions": torch.backends.cudnn.conv.fp32_precision == "tf32",
    }


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """No test may depend on those before it, although libraries change the whole process."""
    item.switches, variables = _switches(), dict(os.environ)
    found = yield
    for name in os.environ.keys() - variables.keys():  # our threads read the others meanwhile
        del os.environ[name]
    os.environ.update(variables)
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.GradientState._reset_state()
    return found


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    yield
    assert _switches() == item.switches, "the test has left one of torch's switches changed"


def pytest_collection_finish(session):
    """The collector would go through all modules and all tests again and again."""
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)
    if not HAS_GPU:  # where a cycle may hold gigabytes
        gc.set_threshold(100_000)


def _backend_parameters():
    only = os.environ.get("HYBRIDOPS_TEST_ONLY")
    names = [only] if only in ("cuda", "triton", "auto") else ["cuda", "triton", "auto"]
    return [pytest.param(name, marks=[] if name == "triton" else pytest.mark.gpu) for name in names]


@pytest.fixture(params=_backend_parameters())
def backend(request, launches):
    with hybridops.use_backend(request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """Lists the executables that ran. Each finds its outputs and its workspace poisoned."""
    ran = []
    call = executable.Executable.__call__
    allocate = executable.Executable.allocate_workspace

    def poisoned_call(self, tensors, scalars):
        pairs = list(zip(self.problem.operands().values(), tensors, strict=True))
        assert all((operand is None) == (tensor is None) for operand, tensor in pairs)
        pairs = [pair for pair in pairs if pair[0]]
        read = {tensor.data_ptr() for operand, tensor in pairs if operand.role == "input"}
        for operand, tensor in pairs:
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in axes)
            assert (span, tensor.dtype) == (operand.elements, operand.dtype)
            if operand.role == "output" and tensor.data_ptr() not in read:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0x65)
        ran.append(self)
        call(self, tensors, scalars)

    def aligned_launch(self, tensors, scalars, launch=executable.Executable._launch):
        """The interpreter would not mind."""
        for operand, tensor in zip(self.problem.operands().values(), tensors, strict=True):
            assert not (operand and operand.wide and tensor.data_ptr() % 16)
        launch(self, tensors, scalars)

    monkeypatch.setattr(tapes, "_MAX_FAILURES", 0)  # so that no tape serves a new size
    monkeypatch.setattr(executable.Executable, "__call__", poisoned_call)
    monkeypatch.setattr(executable.Executable, "_launch", aligned_launch)
    monkeypatch.setattr(
        executable.Executable, "allocate_workspace", lambda self: allocate(self).fill_(0xFF)
    )
    return ran


@pytest.fixture
def kernels(monkeypatch):
    """One backend, for what they all share: CUDA if there is a GPU."""
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "cuda" if HAS_GPU else "triton")


@pytest.fixture
def host_runtime():
    if error := host.begin(waits=True).exception():  # test_plans.py fails for that
        pytest.skip(f"needs the host runtime: {error}")


@pytest.fixture
def programs(monkeypatch, kernels):
    """Lists the forward programs that run. Stock's code is always right, so a test must ask."""
    from hybridops._graph.function import Compiled

    ran, run = [], Compiled.run_forward

    def listing(self, *arguments):
        ran.append(self.forward)
        return run(self, *arguments)

    monkeypatch.setattr(Compiled, "run_forward", listing)
    return ran


@pytest.fixture
def dispatched(monkeypatch, kernels, host_runtime):
    """Lists the problems that reach the dispatcher; a replay's do not."""
    problems, run = [], dispatcher.run

    def listing(problem, *arguments):
        problems.append(problem)
        run(problem, *arguments)

    monkeypatch.setattr(dispatcher, "run", listing)
    return problems


@pytest.fixture(autouse=True)
def _fresh_dispatcher():
    torch.manual_seed(0)
    yield
    dispatcher.forget()
    sites._sites.clear()  # or the next test's models would share this one's captures
    # The workers share one GPU, and the largest tests need most of it.
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def backend_faults(monkeypatch):
    """None may be left at the end. PyTorch's ops would give the right result all the same."""
    faults, once = [], log.once

    def noting(message, *level):
        faults.extend([message] * ("could not compile" in message))
        once(message, *level)

    monkeypatch.setattr(log, "once", noting)
    yield faults
    assert not faults, faults[0]


@pytest.fixture
def own_workers(monkeypatch, tmp_path):
    """An empty cache, and two cores' workers that end with the test."""
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(worker, "NICENESS", USUAL_NICENESS)
    monkeypatch.setattr(building, "_supervisor", building._Supervisor())
    yield
    building._supervisor.end()


@pytest.fixture
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def tuning(monkeypatch):
    """Has first calls tune, with no winners stored. Compiled kernels stay shared."""
    from hybridops.tune import cache, search

    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "wait")
    unique = os.urandom(8).hex()
    monkeypatch.setattr(cache, "_kernel_digest", lambda _: unique)
    # The other workers slow every compiler down.
    monkeypatch.setattr(search, "COMPILE_SECONDS", 600)
    monkeypatch.setattr(search, "TRIAL_SECONDS", 600)
