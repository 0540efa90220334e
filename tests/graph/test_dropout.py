"""Dropout in a graph: its mask is stock's, its arithmetic is fused, and backward keeps a bit."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
import replaying
from compiling import assert_near, compiled, families, shown, step, work_of
from hybridops._base import sizes
from hybridops._ops.dropout import op, patterns, reference
from hybridops._ops.gemm import adapters
from hybridops._ops.gemm import patterns as products
from hybridops._runtime import generators
from parity import DEVICE

HALF, WIDE = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(patterns, "_LEAST", 0)
    monkeypatch.setattr(patterns, "_LEAST_CHANGING", 0)
    if DEVICE == "cpu":
        monkeypatch.setattr(patterns, "runs_here", lambda _: True)
        monkeypatch.setattr(op, "_most_threads", lambda _: 256)
        monkeypatch.setattr(generators, "reserve", lambda *_: (3**40, 2**34 - 8, 4, False))


def drop(x, rate=0.3):
    """The CPU draws in another way, so there the reference stands for stock."""
    if x.is_cuda or torch.compiler.is_compiling():
        return torch.native_dropout(x, rate, True)[0]
    problem = op._problem(-1, x.numel(), x.itemsize, False)
    mask = reference.kept(problem, torch.arange(problem.eights), 3**40, 2**34 - 4, 1 - rate)
    laid_out = torch.empty_permuted(x.shape, sizes.order_of(x))
    return x * mask.as_strided(x.shape, laid_out.stride()) / (1 - rate)


def normal(*shape, dtype=WIDE):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def kept_bytes(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)(*inputs)
    return sum(each.nbytes for each in saved if not each.is_floating_point())


@pytest.mark.parametrize("dtype", [HALF, WIDE])
def test_it_joins_the_norm_beside_it(kernels, dtype):
    def block(x, bias, skip):
        return F.layer_norm(drop(x + bias) + skip, (48,))

    inputs = [normal(*each, dtype=dtype) for each in ((3, 35, 48), (48,), (3, 35, 48))]
    work = work_of(block, *inputs, tolerance=0.02 if dtype == HALF else 1e-4)
    assert work == ["draw fused", "fused"]
    assert kept_bytes(block, *inputs) == 3 * 35 * 48 // 8 + 8


def test_a_float32_adapter_after_it_needs_no_float32_copy(kernels, full_precision, monkeypatch):
    def adapted(x, down, up):
        return (x + F.linear(F.linear(drop(x.float()), down), up) * 2).to(x.dtype)

    monkeypatch.setattr(products, "_LEAST", 200)
    monkeypatch.setattr(adapters, "_THIN", 8)
    function = compiled(adapted, dynamic=None)
    for length in (7, 9):
        given = normal(3, length, 32, dtype=HALF), normal(4, 32), normal(32, 4)
        with shown() as graphs:
            ours, stock = step(function, given), step(adapted, given)
        assert_near((ours[0], ours[1][0]), (stock[0], stock[1][0]), 4e-3)
        assert_near(ours[1][1:], stock[1][1:], 2e-5)
        texts = graphs["forward, fused"] + graphs["backward, fused"]
        assert (texts.count("narrow_by_wide("), texts.count("narrowed(")) == (4, 2)
        assert not re.search(r"float32\[3, \w+, 32\]", texts)


def test_rows_that_do_not_come_in_eights_keep_bytes(kernels):
    def weights(x):
        return drop(x.softmax(-1))

    assert work_of(weights, x := normal(8, 21, 21)) == ["draw fused", "fused"]
    assert kept_bytes(weights, x) == x.numel()


def test_it_draws_in_the_order_of_memory(backend, launches):
    work_of(lambda x: drop(x.sin().permute(2, 0, 1)), normal(5, 33, 16))
    assert "dropout" in families(launches)


@pytest.mark.parametrize("view", [lambda x: x[1:-7], lambda x: x[::2], lambda x: x[:-1]])
def test_what_torch_draws_in_another_order_stays_with_it(kernels, launches, view):
    compiled(lambda x: torch.native_dropout(view(x.sin()), 0.5, True)[0])(normal(64))
    assert families(launches) == ["pointwise"]


def test_a_size_that_changes(kernels, launches):
    def function(x):
        return drop(x.sin())

    ours = compiled(function, dynamic=None)
    for rows in (5, 9, 140):
        inputs = [normal(rows, 24)]
        assert_near(step(ours, inputs), step(function, inputs), 1e-4)
    assert families(launches).count("dropout") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.float16, WIDE])
@pytest.mark.parametrize("shape", [(3, 8), (1000, 72), (4099, 1032), (24, 509, 509)])
def test_a_seed_gives_stocks_mask_and_leaves_the_generator_alike(backend, launches, dtype, shape):
    def function(x):
        return F.dropout(x + 1, 0.1), F.dropout(x + 2, 0.5)

    found, x = [], torch.zeros(shape, dtype=dtype, device=DEVICE)
    for each in (compiled(function), function):
        torch.manual_seed(2**63 + 5)
        torch.cuda.default_generators[0].set_offset(2**34 - 4)
        found.append(([y != 0 for y in each(x)], torch.cuda.get_rng_state()))
    torch.testing.assert_close(*found)
    assert families(launches).count("dropout") == 2


@pytest.mark.gpu
@pytest.mark.triton_too
def test_replays_draw_what_stock_draws_beside_torchs_own_draws(backend, launches, monkeypatch):
    class Noisy(nn.Linear):
        def forward(self, x):
            return F.dropout(F.dropout(super().forward(x)) + torch.rand_like(x), 0.2).tanh()

    replays, model, x = replaying.force_replays(monkeypatch), Noisy(64, 64).cuda(), normal(40, 64)
    seeds = 1, 1, 1, 2, 3, 2**40, 4
    expected = [(step(model, [x], model, seed), torch.rand(3, device=DEVICE)) for seed in seeds]
    hybridops.patch(model)
    found = [(step(model, [x], model, seed), torch.rand(3, device=DEVICE)) for seed in seeds]
    assert_near(found, expected, 1e-3)
    assert "forward" in replays
    assert "dropout" in families(launches)
