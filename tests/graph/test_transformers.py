"""What a graph makes of a transformer's products and attention."""

import pytest
import torch
import torch.nn.functional as F

from compiling import assert_as_eager, compiled, shown, step, work_of
from hybridops._ops.gemm import patterns, rewrites
from parity import DEVICE, assert_accurate

pytestmark = pytest.mark.usefixtures("kernels", "full_precision")
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(patterns, "_LEAST", 200)
    monkeypatch.setattr(rewrites, "_THIN", 8)
    monkeypatch.setattr(rewrites, "_FEWEST_RESULTS", 8)


def tensor(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def leaf(*shape, dtype=torch.float32):
    return tensor(*shape, dtype=dtype).requires_grad_()


def mlp(x, gate, up, down, bias):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down, bias)


@pytest.mark.parametrize("dtype", [torch.float32, HALF, torch.float16])
def test_one_row_takes_a_kernel_for_each_layer(dtype, monkeypatch):
    monkeypatch.setattr("hybridops._graph.fusion.kernel._SMALL", 0)
    shapes = (1, 1, 128), (136, 128), (136, 128), (128, 136), (128,)
    given = [tensor(*each, dtype=dtype) / 8 for each in shapes]
    assert work_of(mlp, *given, tolerance=1e-4 if dtype.itemsize == 4 else 0.01)[0] == "fused fused"
    assert_as_eager(mlp, *(each.float().requires_grad_() for each in given))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_gates_product_is_not_saved(monkeypatch, dtype):
    monkeypatch.setattr("hybridops._graph.passes.partition._LARGE_GATE", 0)
    given = [leaf(*each, dtype=dtype) for each in ((2, 5, 16), (24, 16), (24, 16), (16, 24))]
    with shown() as graphs:
        assert_as_eager(lambda *x: mlp(*x, None), *given, tolerance=0.02)
    lines = graphs["backward, fused"].splitlines()
    assert len([e for e in lines if " = " not in e and e.endswith(("5, 24]", "10, 24]"))]) == 2
    assert len([e for e in lines if " = fused(" in e and "24]" in e]) == 1


def lora(x, weight, down, up):
    y = F.linear(x, weight)
    return (y + F.linear(F.linear(x.to(down.dtype), down), up) * 0.3).to(y.dtype)


@pytest.mark.parametrize("dynamic", [False, True])
def test_lora_makes_no_large_tensor_in_float32(dynamic):
    given = leaf(3, 7, 32, dtype=HALF), tensor(24, 32, dtype=HALF), leaf(4, 32), leaf(24, 4)
    with shown() as graphs:
        ours = step(compiled(lora, dynamic=dynamic), given)
    exact = step(lora, [each.double() for each in given])
    stock = step(lora, given)
    for found in zip(*([each[0], *each[1]] for each in (ours, stock, exact)), strict=True):
        if found[0].dtype == HALF:
            assert_accurate(*found)
        else:
            assert (found[0] - found[2]).norm() < 2e-5 * found[2].norm()
    texts = graphs["forward, fused"] + graphs["backward, fused"]
    assert dynamic or (texts.count("narrow_by_wide("), texts.count("narrowed(")) == (4, 2)
    assert dynamic or "fused(" not in texts


@pytest.mark.parametrize("place", [0, 1])
def test_an_infinity_beside_a_thin_factor_stays_one(place):
    factors = tensor(30, 16, dtype=HALF).abs() + 1, tensor(16, 4)
    factors[place][3, 1] = torch.inf
    assert work_of(lambda x, a: x.float() @ a, *factors)[0] == "narrow_by_wide"


def by_expanding(x, count):
    batch, heads, length, width = x.shape
    wide = x[:, :, None, :, :].expand(batch, heads, count, length, width)
    return wide.reshape(batch, heads * count, length, width)


REPEATS = {
    "expand": by_expanding,
    "interleave": lambda x, count: x.repeat_interleave(count, dim=1),
    "in another order": lambda x, count: x.repeat(1, count, 1, 1),
}


@pytest.mark.options(repeat=[*REPEATS], queries=[1, 16], mask=[None, 1, 6], dynamic=[False, True])
def test_repeated_heads_are_not_copied(case):
    def attend(q, k, v, mask):
        repeated = (REPEATS[case["repeat"]](each, 3) for each in (k, v))
        return F.scaled_dot_product_attention(q, *repeated, attn_mask=mask, scale=0.2)

    q, k, v = (leaf(2, *e, 32, dtype=HALF) for e in ((6, case["queries"]), (2, 16), (2, 16)))
    mask = case["mask"] and tensor(2, case["mask"], case["queries"], 16, dtype=HALF)
    with shown() as graphs:
        assert_as_eager(attend, q, k, v, mask, tolerance=0.02, dynamic=case["dynamic"])
    has_kernel = case["mask"] is None or (case["mask"], case["queries"]) == (1, 1)
    if has_kernel and case["repeat"] != "in another order" and not case["dynamic"]:
        assert "expand(" not in graphs["forward, fused"].replace("expand(where", "")


def test_a_key_that_changes_after_its_copy_keeps_that():
    def attend(q, k):
        repeated = by_expanding(k := k * 2, 2)
        k.add_(1)
        return F.scaled_dot_product_attention(q, repeated, repeated) + k.sum()

    assert_as_eager(attend, tensor(2, 4, 5, 8), tensor(2, 2, 5, 8))
