"""The suite's one tolerance rule, and the helpers that compare an op with PyTorch."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hybridops
import interpreting
from hybridops._base.activations import ACTIVATIONS as _ACTIVATIONS
from hybridops._base.activations import kinks
from hybridops._base.plan import Device, describe_device
from hybridops._dispatch import dispatcher
from hybridops._runtime import backends
from hybridops._runtime.executable import Executable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ACTIVATIONS = [None, *_ACTIVATIONS, "leaky_relu(0.2)", "leaky_relu(-0.5)"]
LAYOUTS = ["contiguous", "channels_last"]
ROOT = Path(__file__).parents[2]
INDEX = 0 if DEVICE == "cuda" else -1
# Forward is recorded on the second call, and backward on the first replay.
WARM = 3

if os.environ.get("TRITON_INTERPRET") == "1":
    interpreting.speed_up()

GPUS = [
    Device("A100", 80, 108, 164 << 10, 40 << 20),
    Device("H100", 90, 132, 228 << 10, 50 << 20),
    Device("B200", 100, 148, 228 << 10, 126 << 20),
]


def product(options):
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]


def pairwise(options):
    """Few cases, among which every value of an option meets every value of every other."""

    def pairs(row):
        return set(itertools.combinations(enumerate(row), 2))

    rows = list(itertools.product(*(range(len(values)) for values in options.values())))
    random.Random(0).shuffle(rows)
    covers = {row: pairs(row) for row in rows}
    missing, chosen = set().union(*covers.values()), []
    while missing:
        chosen.append(max(rows, key=lambda row: len(covers[row] & missing)))
        missing -= covers[chosen[-1]]
    return [
        {name: options[name][i] for name, i in zip(options, row, strict=True)} for row in chosen
    ]


def only_with_full(cases, *places):
    full = pytest.mark.full
    return [pytest.param(*each, marks=[full] * (i in places)) for i, each in enumerate(cases)]


def assert_accurate(ours, stock, exact, name="result"):
    """Our error against float64 is at most four times PyTorch's own, plus a few last places."""
    assert ours.shape == exact.shape, name
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite].double(), exact[~finite], equal_nan=True)
    if not finite.any():
        return

    def error(tensor):
        return (tensor.double() - exact)[finite].abs().max().item()

    places = 8 if ours.dtype == torch.float32 else 2
    floor = places * torch.finfo(ours.dtype).eps * exact[finite].abs().max().item()
    allowed = 4 * torch.tensor(error(stock)).nan_to_num(0, 0).item() + floor
    assert error(ours) <= allowed, f"{name}: error {error(ours):.3g}, allowed {allowed:.3g}"


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert [each.requires_grad for each in found] == [each.requires_grad for each in expected]


def assert_values(tensor, expected, places=5):
    """Compares with figures that are written out to so many decimal places."""
    expected = torch.tensor(expected, dtype=torch.float64).flatten()
    actual = tensor.detach().double().cpu().flatten()
    torch.testing.assert_close(actual, expected, atol=10.0**-places, rtol=0, equal_nan=True)


def lay_out(tensor, layout):
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()


def tensor(values, dtype=torch.float32, grad=False):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=grad)


def sample(shape, dtype=torch.float32, layout="contiguous"):
    """Random data whose channels differ in mean and in spread."""
    per_channel = (shape[1], *[1] * (len(shape) - 2))
    scale, shift = (
        torch.rand(per_channel, device=DEVICE) + 0.5,
        torch.randn(per_channel, device=DEVICE),
    )
    return lay_out((torch.randn(shape, device=DEVICE) * scale + shift).to(dtype), layout)


def vector(length, dtype=torch.float32, positive=False):
    values = (
        torch.rand(length, device=DEVICE) + 0.5 if positive else torch.randn(length, device=DEVICE)
    )
    return values.to(dtype)


def clear_of_kinks(gradient, before_activation, activation, margin=0.1):
    """Where one rounding could flip the slope, nothing flows back."""
    for kink in kinks(activation):
        gradient = gradient.masked_fill((before_activation - kink).abs() < margin, 0)
    return gradient


def _evaluate(function, arguments, gradient, exact):
    """Runs on copies, and returns the output, the gradients and the running statistics."""
    copies = {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            state = name.startswith("running")
            value = value.double().contiguous() if exact else value
            value = value.detach().clone() if state else value.detach().requires_grad_()
        copies[name] = value
    y = function(**copies)
    tensors = {name: each for name, each in copies.items() if isinstance(each, torch.Tensor)}
    leaves = {name: each for name, each in tensors.items() if each.requires_grad}
    gradient = gradient.double().contiguous() if exact else gradient
    found = torch.autograd.grad(y, list(leaves.values()), gradient)
    results = {f"gradient of {name}": each for name, each in zip(leaves, found, strict=True)}
    states = {name: each for name, each in tensors.items() if name.startswith("running")}
    return results | {"y": y.detach()} | states


def compare(op, composition, arguments, gradient):
    """Holds every result of `op` to the tolerance rule, and returns them."""
    ours = _evaluate(op, arguments, gradient, exact=False)
    stock = _evaluate(composition, arguments, gradient, exact=False)
    exact = _evaluate(composition, arguments, gradient, exact=True)
    assert ours.keys() == exact.keys()
    for name, result in ours.items():
        assert result.dtype == stock[name].dtype, name
        assert_accurate(result, stock[name], exact[name], name)
    return ours


def assert_ran(launches, backend, directions=("forward", "backward")):
    directed = (each.problem for each in launches if hasattr(each.problem, "direction"))
    assert {each.direction for each in directed} == set(directions)
    allowed = {"cuda", "triton"} if backend == "auto" else {backend}
    for each in launches:
        assert {launch.kernel.backend for launch in each.plan.launches} <= allowed


def force_candidate(monkeypatch, backend, rank):
    """Makes every problem take its candidate of this rank. Returns a list of the exhausted."""
    exhausted = []

    def choose(key):
        problem, _, index, _ = key
        offered = backends.candidates(problem, backend, describe_device(index))
        exhausted.append(rank >= len(offered) - 1)
        return Executable(problem, offered[min(rank, len(offered) - 1)], index)

    dispatcher.forget()
    monkeypatch.setattr(dispatcher, "_choose", choose)
    return exhausted


def each_candidate(monkeypatch, launches, backend, directions=("forward", "backward")):
    """Yields once for each rank, while every problem takes its candidate of that rank."""
    if backend == "auto":
        pytest.skip("auto has no candidates of its own")
    for rank in itertools.count():
        exhausted = force_candidate(monkeypatch, backend, rank)
        with hybridops.use_backend(backend):
            yield
        assert_ran(launches, backend, directions)
        if all(exhausted):
            return


def start_python(*arguments, stdin=None, **environment):
    """A value of None removes a variable."""
    folders = ROOT, *sorted(ROOT.glob("tests/[a-z]*/")), ROOT / "benchmarks"
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def end_rank():
    """A thread of gloo's that frees the last tensors while Python ends would abort the process."""
    torch.distributed.barrier()
    os._exit(0)


def output_of(process):
    output, errors = process.communicate(timeout=1200)
    assert process.returncode == 0, output + errors
    return output


def run_python(code, **environment):
    return output_of(start_python("-c", code, **environment))
