"""What a graph makes of a transformer's products and attention."""

import pytest
import torch
import torch.nn.functional as F

from compiling import (
    assert_as_eager,
    assert_near,
    assert_same_layouts,
    compiled,
    shown,
    step,
    work_of,
)
from hybridops._graph.rewrites import projections, written_attention
from hybridops._ops.gemm import adapters, one_row, padding, patterns, products
from hybridops._runtime import override
from parity import DEVICE, assert_accurate

pytestmark = pytest.mark.usefixtures("kernels", "full_precision")
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(patterns, "_LEAST", 200)
    monkeypatch.setattr(adapters, "_THIN", 8)
    monkeypatch.setattr(one_row, "_FEWEST_RESULTS", 8)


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
    assert "view(narrow_by_wide" not in texts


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


@pytest.fixture
def multiplied(monkeypatch):
    """Pads at any size, and lists the shapes of the factors that are then multiplied."""
    found, usual = [], products.GemmProblem
    for name, least in (("_COPY_COSTS", (0, 0)), ("_PIECE", 1)):
        monkeypatch.setattr(padding, name, least)
    monkeypatch.setattr(patterns, "_LEAST_TUNED", 0)
    monkeypatch.setattr(products, "GemmProblem", lambda *a: found.append(a[1:4]) or usual(*a))
    return found


@pytest.mark.options(turns_left=[False, True], turns_right=[False, True], has_gaps=[False, True])
def test_a_product_of_odd_sizes_is_padded(multiplied, case):
    def matrix(rows, columns, is_turned):
        return (
            tensor(columns, rows, dtype=HALF).mT if is_turned else tensor(rows, columns, dtype=HALF)
        )

    left, right = matrix(301, 21, case["turns_left"]), matrix(21, 37, case["turns_right"])
    bias = tensor(37, dtype=HALF)
    for _ in range(3):
        found = products.product(
            left, right, setting=override.backend(), bias=bias, has_gaps=case["has_gaps"]
        )
        assert_accurate(
            found, bias.addmm(left, right), bias.double().addmm(left.double(), right.double())
        )
    assert found.is_contiguous() != case["has_gaps"]
    assert {columns for _, _, columns in multiplied} <= {21, 24}
    assert {columns for _, columns, _ in multiplied} == {40}


@pytest.mark.gpu
@pytest.mark.parametrize("ending", [lambda y: y, lambda y: y.float(), lambda y: y * 2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_head_with_an_odd_vocabulary(multiplied, ending, dynamic):
    def head(x, weight, bias):
        return ending(F.linear(x, weight, bias))

    ours = compiled(head, dynamic=None if dynamic else False)
    for length in (90, 70, 71, 75, 80, 81, 81, 81) if dynamic else [90] * 6:
        given = [leaf(*each, dtype=HALF) for each in ((3, length, 64), (1001, 64), (1001,))]
        found, expected = step(ours, given), step(head, given)
        assert_same_layouts(found[:2], expected[:2])
        assert_near(found, expected, 0.01)
    assert multiplied
    assert not any(1001 in each for each in multiplied)


WRITTEN = {
    "operators": lambda q, k, v: ((q * 0.5) @ k.mT / 3).softmax(dim=-1) @ v,
    "gaps": lambda q, k, v: (
        (q[..., ::2] @ k[:1, ..., :8].expand(2, -1, -1, -1).mT / 3).softmax(-1) @ v[..., :8]
    ),
    "casts": lambda q, k, v: torch.matmul(
        F.softmax(torch.matmul(q, k.transpose(2, 3)) * 0.2, -1, dtype=torch.float32).to(v.dtype), v
    ),
    "bmm": lambda q, k, v: torch.bmm(
        torch.softmax(q[0].bmm(k[0].mT).float() / 4, 2).type_as(v), v[1]
    ),
    "einsum": lambda q, k, v: torch.einsum(
        "b h i j, b h j d -> b h i d", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.2).softmax(-1), v
    ),
}
LEFT = {
    "a mask": lambda q, k, v: (q @ k.mT / 4 + k[..., None, :, 0]).softmax(-1) @ v,
    "another axis": lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
    "returned weights": lambda q, k, v: ((w := (q @ k.mT / 4).softmax(-1)) @ v, w.detach()),
    "an odd start": lambda q, k, v: (q[..., 1:9] @ k[..., :8].mT / 4).softmax(-1) @ v,
    "a shared key": lambda q, k, v: (q @ k[:, :1].mT / 4).softmax(-1) @ v,
    "a later change": lambda q, k, v: (
        (scores := (own := q.detach() * 1) @ k.detach().mT / 4),
        own.zero_(),
        scores.softmax(-1) @ v.detach(),
    )[2],
    "a turned result": lambda q, k, v: torch.einsum(
        "bhij,bhid->bhjd", (q @ k.mT / 4).softmax(-1), v
    ),
}


@pytest.mark.parametrize("name", [*WRITTEN, *LEFT])
def test_attention_that_is_written_out(name, monkeypatch):
    monkeypatch.setattr(written_attention, "_SHORTEST", 0)
    given = [leaf(2, 3, 20, 16, dtype=HALF) for _ in range(3)]
    function = (WRITTEN | LEFT)[name]
    forward = work_of(lambda *x: function(*(each.neg() for each in x)), *given, tolerance=0.02)[0]
    assert ("attention" in forward) == (name in WRITTEN)


class Attending(torch.nn.Module):
    def __init__(self, returns_key=False):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(6))
        self.returns_key = returns_key
        self.to(DEVICE, HALF).requires_grad_(False)

    def forward(self, x):
        for start in (0, 3):
            q, k, v = (
                e(x).view(2, -1, 2, 16).transpose(1, 2) for e in self.layers[start : start + 3]
            )
            x = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        return (x, k) if self.returns_key else x


@pytest.mark.options(returns_key=[False, True], dynamic=[False, True])
def test_the_layers_before_attention_share_a_product(case, monkeypatch):
    monkeypatch.setattr(projections, "_FEWEST_ROWS", 0)
    model, x = Attending(case["returns_key"]), tensor(2, 9, 32, dtype=HALF)
    calls = work_of(model, x, tolerance=0.02, dynamic=case["dynamic"])[0].split()
    assert calls.count("addmm") + calls.count("product") == 2 + case["returns_key"]
    assert calls.count("cat") == 2
    ours = compiled(model)
    ours(x)
    model.layers[4].weight.data.neg_()
    assert_near(ours(x), model(x), 0.02)


def test_a_shared_product_of_an_image_whose_size_changes(monkeypatch):
    def attend(image):
        return model(image.flatten(2).mT)

    monkeypatch.setattr(projections, "_FEWEST_ROWS", 0)
    model = Attending(False)
    calls = work_of(attend, tensor(2, 32, 3, 5, dtype=HALF), tolerance=0.02, dynamic=True)[0]
    assert "cat" in calls.split()


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_heads_are_not_made_contiguous_for_attention(changes, rate):
    def attend(x, weight):
        wholes = [(x @ each).view(2, 9, 2, 16) for each in weight]
        q, k, v = (each.transpose(1, 2).contiguous() for each in wholes)
        if changes:
            wholes[1].zero_()
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=rate)
        return y.transpose(1, 2).contiguous().view(2, 9, 32) @ weight[0]

    given = tensor(2, 9, 32, dtype=HALF), tensor(3, 32, 32, dtype=HALF) / 6
    forward = work_of(attend, *given, tolerance=0.02)[0]
    has_kernel = DEVICE == "cuda" or not rate
    assert not has_kernel or forward.count("fused") == changes


def test_a_shared_product_gives_no_gradient_that_stock_does_not(monkeypatch):
    class Partly(Attending):
        def forward(self, x):
            def attend(layers):
                heads = (each(x).view(2, -1, 2, 16).transpose(1, 2) for each in layers)
                return F.scaled_dot_product_attention(*heads)

            frozen = attend(self.layers[:3])
            with torch.no_grad():
                return frozen, attend(self.layers[3:])

    monkeypatch.setattr(projections, "_FEWEST_ROWS", 0)
    (model := Partly()).layers[3:].requires_grad_()
    assert work_of(model, tensor(2, 9, 32, dtype=HALF), tolerance=0.02)[0].split().count("cat") == 4
