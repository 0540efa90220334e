"""What needs no GPU: plans are sound, both backends compile, and the host runtime builds."""

import itertools
import json
import random
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton

import test_pool
from hybridops._ops.norm.problem import view_of
from hybridops._ops.norm.schedule import part_of
from hybridops._runtime import backends, host
from hybridops.cuda.host import cxx, runtime
from hybridops.triton_kernels.host import compiler
from hybridops.tune import entry
from parity import ACTIVATIONS, DTYPES, GPUS, only_with_full, run_python
from problems import kernel_problems, norm_problems, offered, pool_problems
from test_norm import LARGE_CASES

H100 = GPUS[1]
TRITON_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
without_a_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="for machines without a GPU; here the kernels run"
)


def random_problems(count):
    draw = random.Random(0)
    for _ in range(count):
        groups = draw.choice([1, 2, 3, 32])
        channels = groups * draw.choice([1, 2, 3, 10, 24, 60, 256, 1000])
        shape = (
            draw.choice([1, 2, 17, 256, 70_000]),
            channels,
            draw.choice([1, 3, 49, 196, 4096, 10**5]),
        )
        yield from norm_problems(
            shape,
            draw.choice(DTYPES),
            draw.choice([None, "channels_last"]),
            draw.choice(["train", "eval", groups]),
            residual=True,
            activation="relu",
        )


def kind(problem, candidate):
    config = candidate.config
    rounds = 0 < config.teams < config_slabs(problem, config)
    form = config.meeting if config.teams else "split"
    return (
        candidate.backend,
        problem.direction,
        view_of(problem).planar,
        form,
        rounds,
        config.kept > 0,
    )


def config_slabs(problem, config):
    view = view_of(problem)
    return view.domains * -(-view.channels // (config.columns * view.channels_per_column))


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.name)
def test_every_plan_fits_its_device(device):
    for problem in random_problems(300):
        if problem.elements > 2**36:
            continue
        assert {each.backend for each in offered(problem, device)} == {"cuda", "triton"}
        for candidate in offered(problem, device):
            config = candidate.config
            view = view_of(problem, config.ragged)
            assert view.positions - (config.team - 1) * part_of(view, config.team) > 0
            if config.teams:
                assert config.columns * view.channels_per_column % view.group == 0
            for launch in backends.plan(problem, candidate, device).launches:
                resident = launch.kernel.blocks_per_multiprocessor
                assert 0 < launch.blocks < 2**31
                assert launch.kernel.threads in range(32, 1025, 32)
                assert launch.shared_bytes * resident < device.shared_bytes
                assert launch.cluster == 1 or device.architecture >= 90
                assert not launch.cooperative or launch.blocks <= device.multiprocessors * resident


def test_a_triton_kernel_refuses_arguments_out_of_order():
    problem = kernel_problems()[-1]
    (launch,) = backends.plan(problem, offered(problem)[-1], H100).launches
    swapped = launch.kernel._replace(parameters=launch.kernel.parameters[::-1])
    with pytest.raises(RuntimeError, match="not in its order"):
        compiler.recipe(swapped, 90)


def large_problems():
    return [each for shape, options in LARGE_CASES for each in norm_problems(shape, **options)]


def test_the_gpu_suite_meets_every_kind_of_configuration():
    def kinds(problems):
        return {kind(problem, each) for problem in problems for each in offered(problem)}

    assert kinds(random_problems(300)) - kinds(large_problems()) == set()


def representative_kernels(backend, device):
    """Each kernel in each stage, layout and way of meeting; and every activation and dtype."""
    problems = large_problems()
    problems += norm_problems(
        (2**15 + 3, 16, 4096), torch.bfloat16, residual=True, activation="relu"
    )
    problems += norm_problems((5, 3, 7), torch.float16, residual=True, activation="relu6")
    for shape, options in test_pool.LARGE_CASES:
        problems += pool_problems(shape, **options)
    problems += kernel_problems()
    problems += pool_problems((2, 6, 40, 40), window=(17, 3, 2), activation="silu")
    for activation, dtype in zip(ACTIVATIONS, itertools.cycle(DTYPES), strict=False):
        problems += norm_problems((8, 8, 64), dtype, mode="eval", activation=activation)
    seen, chosen = set(), []
    for problem in problems:
        for candidate in backends.candidates(problem, backend, device):
            for launch in backends.plan(problem, candidate, device).launches:
                constants = dict(launch.kernel.constants)
                form = tuple(
                    constants.get(name)
                    for name in (
                        "stage",
                        "planar",
                        "meeting",
                        "has_prologue",
                        "ragged",
                        "crossed",
                        "strided",
                    )
                )
                traits = [
                    form,
                    *(
                        (name, constants.get(name))
                        for name in ("activation", "Index", "slope", "window_x", "job", "taps")
                    ),
                ]
                traits = {(launch.kernel.name, each) for each in traits}
                if traits - seen:
                    seen |= traits
                    chosen.append(launch.kernel)
    return chosen


def compile_representatives(backend, architecture):
    (device,) = (each for each in GPUS if each.architecture == architecture)
    for kernel in representative_kernels(backend, device):
        assert backends.binary(kernel, architecture).cubin.startswith(b"\x7fELF")
        print(kernel.name)


@pytest.mark.parametrize(
    ("name", "architecture"),
    only_with_full(list(itertools.product(["cuda", "triton"], [80, 90, 100])), 0, 2, 3, 5),
)
@pytest.mark.long
@without_a_gpu
def test_kernels_compile(name, architecture):
    code = f"import test_plans; test_plans.compile_representatives({name!r}, {architecture})"
    compiled = set(run_python(code, TRITON_INTERPRET=None).split())
    assert compiled >= {
        "norm_forward",
        "norm_backward",
        "norm_mask",
        "pool_forward",
        "pool_backward",
        "depthwise_forward",
        "depthwise_backward",
        "depthwise2d_backward",
        "bernoulli_backward",
        "reparameterize_backward",
        "rows_total",
        "norm_factor_gradients",
        "scale_shift_sums",
        "upsample_backward",
        "layer_norm_gradients",
        "causal_backward",
        "decode_step",
        "last_tokens_gather",
        "dropout_mask",
        "resample_gather",
        "weights_turn",
        "unfold_windows",
        "entropy_backward",
    }


def write_cubins(folder):
    for layout, backend in itertools.product([None, "channels_last"], ["cuda", "triton"]):
        for problem in norm_problems((64, 256, 56, 56), torch.bfloat16, layout):
            plan = backends.plan(problem, backends.candidates(problem, backend, H100)[0], H100)
            file = Path(folder, f"{backend}-{layout}-{problem.direction}.cubin")
            file.write_bytes(backends.binary(plan.launches[-1].kernel, 90).cubin)


@without_a_gpu
def test_accesses_are_sixteen_bytes_wide(tmp_path):
    run_python(
        f"import test_plans; test_plans.write_cubins({str(tmp_path)!r})", TRITON_INTERPRET=None
    )
    files = list(tmp_path.glob("*.cubin"))
    assert len(files) == 8
    for file in files:
        code = subprocess.check_output([TRITON_TOOLS / "nvdisasm", file], text=True)
        assert re.search(r"LDG\S*\.128", code), file.name
        assert re.search(r"STG\S*\.128", code), file.name
        assert not re.search(r"(LDG|STG)\S*\.U16", code), file.name


@without_a_gpu
def test_the_runtime_needs_no_toolkit():
    listings = (
        cxx.build([*each.arguments[0], "-M"], each.arguments[1]) for each in runtime.parts()
    )
    words = {word for each in listings for word in each.decode().split()}
    headers = [Path(word) for word in words if "/" in word]
    site = Path(torch.__file__).parents[1]
    from_nvidia = [
        each
        for each in headers
        if re.search(
            "^(?!torch/).*(cuda|nvidia)",
            str(each.relative_to(site) if each.is_relative_to(site) else each),
        )
    ]
    assert [each.name for each in from_nvidia] == ["cuda.h"]
    assert from_nvidia[0].is_relative_to(site / "nvidia")


def test_the_grid_barrier_lies_where_cooperative_groups_find_it():
    """cuda/norm/team.cuh cannot include this header, and relies on the same two facts."""
    header = runtime._driver_headers() / "cooperative_groups/details/driver_abi.h"
    text = "".join(header.read_text().split())
    assert "load_env_reg64<1,2>()" in text
    assert "structgrid_workspace{unsignedintwsSize;unsignedintbarrier;}" in text


def test_the_runtime_loads_without_a_driver():
    with pytest.raises(ValueError, match="a plan needs a launch"):
        host.runtime().Plan(0, [], (0, 0), [], None)


def test_every_familys_candidates_can_be_stored():
    for problem in kernel_problems():
        for each in offered(problem):
            assert entry.is_record(json.loads(json.dumps(entry.record(each))))
