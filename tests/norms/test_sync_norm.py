"""SyncBatchNorm: its kernels in one process, and two gloo ranks under torchrun."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hybridops
from hybridops._base.family import family_of
from hybridops._base.plan import describe_device
from hybridops._ops.merge.problem import MergeProblem
from hybridops._ops.sync_norm import ranks
from hybridops._runtime import backends
from hybridops._runtime.executable import Executable
from hybridops.tune.trial import Bench
from parity import DEVICE, ROOT, assert_ran, output_of, sample, start_python
from patching import step, stirred
from problems import sync_norm_problems

CHECKS = ["layers", "too_few_values", "large_means", "second_derivatives", "patched"]
CHECKS += ["ranks_that_differ", "subgroups"]


def on_two_ranks(setting, checks, **environment):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    program = "--nproc-per-node=2", ROOT / "tests/support/ranks.py", setting, *checks
    output = output_of(start_python(*torchrun, *program, GLOO_SOCKET_IFNAME="lo", **environment))
    assert [output.count(f"passed {name}") for name in checks] == [2] * len(checks)


@pytest.mark.long
@pytest.mark.parametrize("setting", [pytest.param("cuda", marks=pytest.mark.gpu), "triton"])
def test_two_ranks(setting):
    on_two_ranks(setting, CHECKS)


@pytest.mark.long
@pytest.mark.portable
@pytest.mark.full
def test_two_ranks_without_kernels():
    on_two_ranks("auto", CHECKS, CUDA_VISIBLE_DEVICES="")


@pytest.mark.long
@pytest.mark.full
def test_two_compiled_ranks():
    on_two_ranks("auto" if DEVICE == "cuda" else "triton", ["compiled"])


@pytest.mark.full
def test_two_ranks_under_inductor():
    if DEVICE == "cuda":
        on_two_ranks("auto", ["by_inductor", "compiled_data_parallel"])
    else:
        on_two_ranks("triton", ["by_inductor"])


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("setting", ["cuda", pytest.param("auto", marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", ["1", "wait"])
@pytest.mark.full
def test_ranks_tune_under_data_parallel(setting, mode):
    on_two_ranks(setting, ["data_parallel"], HYBRIDOPS_AUTOTUNE=mode)


@pytest.mark.gpu
def test_nccl(launches, monkeypatch):
    """A lone rank would need no collective, so it is told that it has company."""
    monkeypatch.setattr(ranks, "has_company", lambda norm: True)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    plain = stirred(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())).cuda()
    model = hybridops.patch(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    x = sample((4, 8, 6, 6), layout="channels_last")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        torch.testing.assert_close(
            step(model, x, call=wrapped), step(plain, x), atol=1e-4, rtol=1e-4
        )
        torch.cuda.set_sync_debug_mode("error")
        model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        dist.destroy_process_group()
    assert {family_of(each.problem) for each in launches} == {"sync_norm", "merge"}


@pytest.mark.parametrize("name", [pytest.param("cuda", marks=pytest.mark.gpu), "triton"])
def test_each_stage_matches_its_reference(name):
    problems = [MergeProblem(3, 70, torch.bfloat16), MergeProblem(9, 5, None)]
    problems += sync_norm_problems((3, 5, 301), torch.float16, residual=True, activation="relu")
    if name == "cuda":
        problems += sync_norm_problems((40, 200, 999), layout="channels_last", activation="gelu")
        problems += sync_norm_problems((32, 16, 7, 7), torch.bfloat16)
    index = 0 if DEVICE == "cuda" else -1
    for problem in problems:
        bench = Bench(problem, torch.device(DEVICE))
        for candidate in backends.candidates(problem, name, describe_device(index)):
            assert bench.fault(Executable(problem, candidate, index)) is None, (problem, candidate)


def test_alone_it_is_a_batch_norm(backend, launches):
    plain = stirred(nn.Sequential(nn.BatchNorm2d(4), nn.SiLU())).to(DEVICE)
    ours = nn.Sequential(hybridops.nn.SyncBatchNorm(4, activation="silu")).to(DEVICE)
    ours.load_state_dict(plain.state_dict())
    x = sample((3, 4, 4, 4))
    torch.testing.assert_close(step(ours, x), step(plain, x), atol=1e-4, rtol=1e-4)
    assert_ran(launches, backend)


def test_conversion_keeps_tensors_modes_and_activations():
    shared = hybridops.nn.BatchNorm2d(3, activation="relu")
    model = nn.Sequential(shared, nn.BatchNorm2d(3, affine=False, momentum=None).eval(), shared)
    before, x = model.state_dict(keep_vars=True), torch.randn(2, 3, 4, 4)
    expected = copy.deepcopy(model)(x)
    assert hybridops.nn.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(each) for each in model.children()] == [hybridops.nn.SyncBatchNorm] * 2
    assert all(each is before[name] for name, each in model.state_dict(keep_vars=True).items())
    assert torch.equal(model(x), expected)
    with pytest.raises(TypeError, match="would drop the fused relu"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)


def test_conversion_refuses_a_forward_that_it_would_drop():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.BatchNorm2d(3), Doubled(3))
    with pytest.raises(TypeError, match="1 is a Doubled with a forward"):
        hybridops.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d
