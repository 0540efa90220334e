"""Every row of the table of functions, on PyTorch's own samples and on extreme values."""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from compiling import assert_same_layouts, calls_in, compiled, shown, step
from hybridops._ops.pointwise.functions import FUNCTIONS, REFERENCES
from parity import DEVICE

# Importing the samples takes seconds. Beside a GPU, the compiler takes longer.
pytestmark = [pytest.mark.xdist_group("functions")] if DEVICE == "cpu" else []
ACTIVATIONS = "relu threshold hardtanh leaky_relu hardsigmoid hardswish silu gelu elu softplus mish"
# The names of the samples of those rows that have other names there. A row for a gradient runs in
# the backward of its function.
SAMPLES = {name: f"nn.functional.{name}" for name in ACTIVATIONS.split()} | {
    "special_ndtr": "special.ndtr"
}
NAMES = [each for each in FUNCTIONS if each not in REFERENCES and not each.endswith("_backward")]
REDUCTIONS = "sum", "amax", "amin", "mean", "var", "softmax", "log_softmax", "linalg.vector_norm"
NORMS = "nn.functional.layer_norm", "nn.functional.rms_norm", "nn.functional.glu"
DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool
# What the kernels leave to PyTorch, for integers.
ONLY_FLOATS = {"floor", "ceil", "trunc", "pow", "isinf", *REDUCTIONS}


def cases(names):
    """Each name has float32 and one other dtype, and with --full all of them."""
    for (place, name), (number, dtype) in itertools.product(enumerate(names), enumerate(DTYPES)):
        is_usual = number in (0, 1 + place % 5) or name.startswith("bitwise")
        marks = [] if is_usual else [pytest.mark.full]
        yield pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype}".replace("torch.", ""))


def infos_of(name, dtype):
    with mock.patch.object(torch.backends, "disable_global_flags"):  # the import calls it
        from torch.testing._internal.common_methods_invocations import op_db

    known = [each for each in op_db if each.name == SAMPLES.get(name, name)]
    assert known
    plain = (each for each in known if "decimals" not in each.variant_test_name)
    return [each for each in plain if each.supports_dtype(dtype, DEVICE)]


def is_ours(name, dtype):
    if dtype.is_floating_point:
        return dtype.itemsize > 2 or not name.endswith(("floor_divide", "_rounding"))
    # The samples of hardtanh have bounds that uint8 cannot hold.
    return name not in ONLY_FLOATS and (name, dtype) != ("hardtanh", torch.uint8)


def assert_close(found, expected, dtype):
    tolerance = (
        1e-4 if dtype.itemsize != 2 or not dtype.is_floating_point else 4 * torch.finfo(dtype).eps
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("name", "dtype"), [*cases([*NAMES, *REDUCTIONS, *NORMS])])
def test_torchs_samples(backend, launches, request, name, dtype):
    def function(*given):
        pairs = zip(calls, given, strict=True)
        return [op(*args, **kwargs) for (op, _), (args, kwargs) in pairs]

    calls, most = [], 40 if request.config.getoption("full") else 5
    for info in infos_of(name, dtype):
        wants = info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)
        samples = [
            *info.sample_inputs(DEVICE, dtype, requires_grad=wants and dtype.is_floating_point)
        ]
        for each in samples[:: math.ceil(len(samples) / most)]:
            calls.append((info.op, ((each.input, *each.args), each.kwargs)))
    if not calls:
        pytest.skip("torch does not take this dtype")
    inputs = [given for _, given in calls]
    found, expected = step(compiled(function), inputs), step(function, inputs)
    assert_same_layouts(found[0], expected[0])
    if dtype.is_floating_point and dtype.itemsize == 2:  # stock's sums round more often than ours
        wide = tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == dtype else t, inputs)
        exact = step(function, wide)[1]
        for ours, stock, due in zip(found[1], expected[1], exact, strict=True):
            if due is not None and stock.isfinite().all():
                floor = 4 * torch.finfo(dtype).eps * (due.norm() + due.numel() ** 0.5)
                assert (ours - due).norm() <= 4 * (stock - due).norm() + floor
        found, expected = found[:1], expected[:1]
    assert_close(found[:2], expected[:2], dtype)
    assert launches or not is_ours(name, dtype)


EXTREMES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, 7.0, 1e-20, -40.0, 1e4]
EXTREMES += [math.inf, -math.inf, math.nan]
ARITIES = {"UnaryUfuncInfo": 1, "BinaryUfuncInfo": 2}
ON_INTEGERS_ALONE = {name for name in NAMES if name.startswith("bitwise")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", range(4))
def test_extreme_values(backend, dtype, part):
    def function(a, b):
        return {name: op(*(a, b)[:count]) for name, (op, count) in ops.items()}

    ops = {
        f"{name} {info.variant_test_name}": (info.op, ARITIES[type(info).__name__])
        for name in [each for each in NAMES if each not in (*ON_INTEGERS_ALONE, "threshold")][
            part::4
        ]
        for info in infos_of(name, dtype)
        if type(info).__name__ in ARITIES and is_ours(name + info.variant_test_name, dtype)
    }
    values = torch.tensor(EXTREMES, dtype=dtype, device=DEVICE)
    a, b = (each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    with shown() as graphs:
        found = compiled(function)(a, b)
    assert set(calls_in(graphs["forward, fused"])) == {"fused"}
    assert_close(found, function(a, b), dtype)
