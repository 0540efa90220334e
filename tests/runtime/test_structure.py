"""The rules of the source's layout that import-linter cannot check."""

import ast

import pytest

from hybridops._base import sources
from hybridops._base.family import family_of
from hybridops._ops.registry import FAMILIES
from hybridops._runtime import backends
from parity import GPUS
from problems import kernel_problems

FILES = [
    path
    for folder in ("_*", "nn", "compat", "cuda", "triton_kernels", "tune")
    for top in sources.PACKAGE.glob(f"{folder}/")
    for path in top.rglob("*.py")
]
# Those of a NamedTuple and of sys, and ours that are read from outside their class.
NOT_TORCHS = (
    "_asdict",
    "_replace",
    "_fields",
    "_field_defaults",
    "_getframe",
    "_current_frames",
    "_hybridops",
)


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", *NOT_TORCHS))


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "super()", "other"):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names = *node.module.split("."), *(each.name for each in node.names)
            yield from filter(is_private, names)


def test_few_modules_use_torchs_private_api():
    found = {each.name for each in FILES if any(private_uses(ast.parse(each.read_bytes())))}
    tracing = {"callees.py", "known.py", "tracer.py", "watch.py"}
    assert found == {"torch_private.py", "capture.py", "fakes.py", *tracing}


def test_every_family_with_kernels_has_a_problem_in_the_tests():
    with_kernels = {name for name, family in FAMILIES.items() if not family.is_library}
    assert {family_of(each) for each in kernel_problems()} == with_kernels


@pytest.mark.parametrize("backend", sources.BACKEND_FOLDERS)
def test_the_hash_of_a_family_covers_what_it_launches(backend):
    for problem in kernel_problems():
        covered = sources.of_family(family_of(problem))
        for candidate in backends.candidates(problem, backend, GPUS[1]):
            for launch in backends.plan(problem, candidate, GPUS[1]).launches:
                name = launch.kernel.source
                file = f"cuda/{name}/{name}.cu" if backend == "cuda" else f"{name}/kernels.py"
                assert any(each.match(file) for each in covered), (family_of(problem), file)


@pytest.mark.parametrize(
    ("file", "families"),
    [
        ("cuda/bernoulli/bernoulli.cu", {"bernoulli"}),
        ("triton_kernels/rows/kernels.py", {"bernoulli", "reparameterize"}),
        ("cuda/norm/team.cuh", {"norm", "sync_norm", "pool", "scale_shift"}),
        ("cuda/upsample/upsample.cu", {"upsample"}),
        ("_ops/depthwise/problem.py", {"depthwise", "depthwise2d", "causal"}),
        (
            "cuda/common/activation.cuh",
            {"norm", "sync_norm", "pool", "depthwise", "bernoulli", "scale_shift"}
            | {"layer_norm", "depthwise2d", "causal", "decode", "pointwise", "entropy"},
        ),
        ("_ops/norm/op.py", set()),
    ],
)
def test_an_edit_makes_only_these_families_stale(file, families):
    assert {
        each for each in FAMILIES if sources.PACKAGE / file in sources.of_family(each)
    } == families
