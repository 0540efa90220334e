"""What the passes and the patterns leave of a graph, in each direction."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compiling import assert_as_eager, calls_in, compiled, shown, work_of
from hybridops._graph.passes import assembly
from hybridops._ops.convolution import folding
from hybridops._ops.convolution import patterns as convolutions
from hybridops._ops.gemm import patterns as products
from parity import DEVICE

pytestmark = pytest.mark.usefixtures("kernels", "full_precision")
LAST = torch.channels_last


def leaf(*shape, layout=torch.contiguous_format, **options):
    return (
        torch.randn(shape, device=DEVICE, **options)
        .contiguous(memory_format=layout)
        .requires_grad_()
    )


class Module(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.to(DEVICE, memory_format=LAST)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    for module, name in (
        (assembly, "_LEAST"),
        (products, "_LEAST"),
        (folding, "_LEAST"),
        (convolutions, "_LEAST_ADDED"),
    ):
        monkeypatch.setattr(module, name, 0)


def written_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * weight


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.gelu(x + w),
        lambda x, w: x + torch.sin(w * x) ** 2 / (w * w + 1),
        lambda x, w: (x * 0.3 + w).softmax(-1),
        lambda x, w: F.layer_norm(x + 1, (16,), w, w).relu(),
        lambda x, w: F.rms_norm(x, (16,), w, 1e-5),
        written_norm,
        lambda x, w: (x * w).view(6, 4, 2, 8).transpose(1, 2).tanh().contiguous(),
    ],
)
def test_one_kernel_each_way(function):
    forward, backward = work_of(function, leaf(24, 16), leaf(16))
    assert set(forward.split()) == set(backward.split()) == {"fused"}
    assert len(forward.split()) + len(backward.split()) <= 4


def test_a_norm_reads_its_rows_once_through_a_permutation():
    def function(x):
        return F.layer_norm(x.permute(0, 2, 3, 1), (8,))

    assert (
        work_of(function, leaf(2, 8, 3, 5, layout=LAST).bfloat16().detach(), tolerance=0.02)[0]
        == "fused"
    )


def test_an_activation_is_computed_again_and_not_saved():
    x, bias = leaf(64, 16), leaf(16)
    y = compiled(lambda x, b: (x * b).sin().sigmoid() * 3)(x, bias)
    assert {each.data_ptr() for each in y.grad_fn.saved_tensors} == {x.data_ptr(), bias.data_ptr()}


def test_a_relus_copy_in_bfloat16_is_its_mask():
    def function(x, w):
        return (x * 2).relu().bfloat16() @ w

    inputs = leaf(64, 16) * 1, leaf(16, 8, dtype=torch.bfloat16)
    y = compiled(function)(*inputs)
    assert {each.dtype for each in y.grad_fn.saved_tensors} == {torch.bfloat16}
    assert_as_eager(function, *inputs, tolerance=0.02)


def test_what_changes_nothing_goes():
    def function(x, w):
        return F.pad((x.float().to(x.dtype) * 1).clone(), (0, 0)).contiguous() @ w

    x, w = (leaf(8, 8, dtype=torch.bfloat16).detach() for _ in "xw")
    assert work_of(function, x, w)[0] == "mm"


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda a, b: torch.cat((a.sin(), b * 2), 1), 2),
        (lambda a, b: torch.stack((a.sin(), a.cos()), 1) @ b.mT, 2),
        (lambda a, b: F.pad(a * b, (0, 8)), 2),
    ],
)
def test_pieces_are_written_into_place(function, launches):
    forward = work_of(function, leaf(6, 8), leaf(6, 8))[0].split()
    assert set(forward) <= {"fused", "mm"}
    assert len(forward) == launches


def test_the_gradients_of_heads_are_written_as_the_product_reads_them():
    def function(x, w):
        q, k = (x @ w).view(6, 2, 2, 4).permute(1, 2, 0, 3).unbind()
        return q.cumsum(0), k.cumsum(1)

    assert work_of(function, leaf(6, 8), leaf(8, 16))[1].count("fused") == 2


@pytest.mark.parametrize(
    ("pieces", "launches"),
    [
        (lambda x: (x[0], x[1], x[2]), 3),
        (lambda x: (x[:, :1], x[:, 3:-1]), 4),
        (lambda x: (x[:, -1], x[:, :2], x[:, 1:3], x[1], x), None),
        (lambda x: (x[:, ::2], x[:, 1::2], x[:, 0], x[:, 0]), None),
    ],
)
def test_the_gradients_of_pieces_lie_side_by_side(pieces, launches):
    backward = work_of(lambda x: [each.cumsum(0) for each in pieces(x)], leaf(3, 6, 5))[1].split()
    own = [each for each in backward if each not in ("flip", "cumsum")]
    assert launches is None or own == ["fused"] * launches


def test_the_halves_of_a_gradient_that_is_broadcast():
    assert_as_eager(lambda x: torch.cat([y := x.sin(), y * 2], 2).mean((2, 1)).sin(), leaf(3, 4, 8))


def test_a_loop_fills_a_tensor_in_place():
    def recurrence(x):
        y, state = torch.zeros_like(x), 0
        for step in range(3):
            y[step] = state = x[step] + state * 0.5
        y[3:, :2] = x[3:, 2:]
        return y

    forward = work_of(recurrence, leaf(5, 4))[0]
    assert (forward.count("put_row"), forward.count("put_slice")) == (3, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.select_scatter(x[0] * 2, 0, 1),
        lambda x: ((y := x.cumsum(0)).select_scatter(x[0], 0, 1), y.T),
        lambda x: (y := x.cumsum(0)).slice_scatter(y[:-1], 0, 1).cumsum(0),
        lambda x: x.cumsum(0)[:1].expand(3, 4).select_scatter(x[0], 0, 1).cumsum(0),
    ],
)
def test_a_tensor_that_is_still_needed_is_not_written_over(function):
    assert "put_" not in work_of(function, leaf(5, 4))[0]


def test_like_layers_build_their_mask_once():
    def layer(x):
        mask = x.new_zeros(4)
        mask[:1], mask[2:] = -2.5, 1
        return (x + mask).cumsum(0)

    forward = work_of(lambda x: layer(layer(x)), leaf(3, 4))[0]
    assert "lift" not in forward
    assert forward.count("put_slice") + forward.count("slice_scatter") <= 2


def test_channels_last_lasts_through_a_group_norm():
    model = Module(
        lambda m, x: m.second(F.silu(m.norm(m.first(x)) * 1).contiguous()),
        first=nn.Conv2d(4, 8, 3),
        norm=nn.GroupNorm(2, 8),
        second=nn.Conv2d(8, 4, 3, bias=False),
    )
    forward, backward = work_of(model, leaf(2, 4, 8, 8, layout=LAST))
    # Stock keeps neither bias for backward, so the program keeps copies of them.
    assert forward == "fused fused convolution _modulated_forward convolution"
    assert backward.startswith("convolution_backward _modulated_backward")


def test_a_residual_block():
    model = Module(
        lambda m, x: (m.norm(m.conv(x)) + x).relu(),
        conv=nn.Conv2d(8, 8, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(8),
    )
    assert work_of(model, leaf(2, 8, 4, 4, layout=LAST)) == [
        "fused convolution _modulated_forward _foreach_add_",
        "_modulated_backward convolution_backward fused",
    ]


def test_the_biases_are_copied_in_one_launch():
    layers = nn.Sequential(*(e for _ in range(3) for e in (nn.GroupNorm(2, 8), nn.SiLU())))
    forward, _ = work_of(layers.to(DEVICE), leaf(2, 8, 4, 4))
    assert forward == "cast_each" + " _modulated_forward" * 3


def test_a_group_norm_with_a_scale_and_a_shift():
    def function(x, time, scale, shift):
        return F.silu(F.group_norm(x + time, 2) * scale + shift)

    factors = [leaf(3, 8, 1, 1) for _ in range(3)]
    forward, backward = work_of(function, leaf(3, 8, 4, 4), *factors)
    assert forward == "_modulated_forward"
    assert backward.startswith("_modulated_backward")


def test_the_gradients_of_a_norms_factors_may_be_cast():
    def function(x, time, scale, shift):
        return F.group_norm(x + time, 1) * scale + shift

    factors = [leaf(3, 1, 1, dtype=torch.float16) for _ in range(3)]
    assert_as_eager(function, leaf(2, 3, 8, 2), *factors, tolerance=2e-3)


@pytest.mark.parametrize("training", [True, False])
def test_a_norm_and_a_pool(training):
    model = Module(lambda m, x: F.max_pool2d(m.norm(x).relu(), 3, 2, 1), norm=nn.BatchNorm2d(8))
    forward, backward = work_of(model.train(training), leaf(2, 8, 8, 8, layout=LAST))
    assert (forward.split()[:2], backward) == (["fused", "_forward"], "_backward")


def test_a_global_average_is_a_sum():
    forward, backward = work_of(
        lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(), leaf(2, 8, 4, 4, layout=LAST)
    )
    assert set(forward.split()) == set(backward.split()) == {"fused"}


def test_a_causal_convolution():
    def function(x, w):
        return F.silu(F.conv1d(x, w, padding=3, groups=8)[..., :20])

    assert work_of(function, leaf(2, 8, 20), leaf(8, 1, 4)) == ["_forward", "_backward"]


def test_a_depthwise_convolution_takes_its_padding():
    def function(x, w):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), w, stride=2, groups=8)

    forward, backward = work_of(function, leaf(2, 8, 6, 6), leaf(8, 1, 3, 3))
    assert (forward, backward) == ("_forward", "_backward")


def test_a_depthwise_convolution_takes_a_norm_in_evaluation():
    model = Module(
        lambda m, x: F.hardswish(m.norm(m.conv(x))),
        conv=nn.Conv2d(8, 8, 3, groups=8, bias=False),
        norm=nn.BatchNorm2d(8),
    )
    model.norm.running_var.uniform_(0.5, 2)
    x = leaf(2, 8, 6, 6, layout=LAST).detach()
    assert work_of(model.eval().requires_grad_(False), x)[0] == "_forward"


def test_a_dense_convolution_takes_its_padding_and_a_norm_in_evaluation():
    model = Module(
        lambda m, x: (m.norm(m.conv(F.pad(x, (1, 1, 1, 1)))) + x).relu(),
        conv=nn.Conv2d(8, 8, 3, bias=False),
        norm=nn.BatchNorm2d(8),
    )
    model.norm.running_mean.normal_()
    x = leaf(2, 8, 6, 6, layout=LAST).detach()
    assert work_of(model.eval().requires_grad_(False), x)[0] == "folded"


def test_a_pointwise_convolution_adds_the_other_gradient():
    def function(x, w):
        return F.conv2d(x, w) + x

    inputs = (
        leaf(*each, layout=LAST, dtype=torch.bfloat16) for each in ((2, 8, 4, 4), (8, 8, 1, 1))
    )
    assert work_of(function, *inputs, tolerance=0.02)[1] == "convolution_backward product"


def test_a_nearest_resize():
    function = nn.Upsample(scale_factor=2.0)
    assert work_of(function, leaf(2, 8, 3, 3, layout=LAST)) == ["_forward", "_backward"]


def test_a_resize_between_two_casts():
    def function(x):
        return F.interpolate(x.float(), scale_factor=2.0).type_as(x)

    assert (
        work_of(function, leaf(2, 8, 3, 3, dtype=torch.bfloat16), tolerance=0.02)[0] == "_forward"
    )


def test_the_epilogues_of_products():
    def function(x, w, b):
        return (F.linear(x, w, b).relu() @ w + x) @ w

    inputs = (each.detach() for each in (leaf(6, 8), leaf(8, 8), leaf(8)))
    assert work_of(function, *inputs)[0] == "product product mm"


def test_a_weights_gradient_comes_in_float32():
    def function(x, w):
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.linear(x, w)

    assert work_of(function, leaf(16, 8).detach(), leaf(8, 8), tolerance=0.02)[1] == "product"


def test_a_cache_is_written_in_place():
    def function(cache, at, new):
        return cache.index_copy_(1, at, new * 2).sum(1)

    inputs = leaf(2, 9, 4).detach(), torch.tensor([3], device=DEVICE), leaf(2, 1, 4).detach()
    assert work_of(function, *inputs)[0] == "fused index_copy_ fused"


def test_the_logger_shows_each_pass_and_each_kernel():
    with shown() as graphs:
        compiled(lambda x: x.tanh() + 1)(leaf(4).detach())
    assert calls_in(graphs["captured"]) == calls_in(graphs["after simplify"]) == ["tanh", "add"]
    assert "tanhf(v0)" in graphs["fused, printed for cuda"]
    assert "tanh(v0)" in graphs["fused, printed for triton"]


@pytest.mark.parametrize(("first", "is_dropped"), [(0, True), (-1, False)])
def test_a_mask_that_allows_everything_is_dropped(first, is_dropped):
    def attend(x):
        heads, length = x.transpose(1, 2), x.shape[1]
        places = (torch.arange(length, device=x.device) + first)[None, None, :, None]
        mask = (places >= 0).expand(2, -1, length, length)
        y = F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)
        return y, y.transpose(1, 2).contiguous()

    with shown() as graphs:
        assert_as_eager(attend, torch.randn(2, 8, 2, 8, device=DEVICE))
    assert ("arange" not in graphs["forward"]) == is_dropped


@pytest.mark.parametrize(
    ("change", "is_dropped"),
    [
        (lambda mask, x: mask, True),
        (lambda mask, x: mask.triu(-2), False),
        (lambda mask, x: mask[-1:], False),
        (lambda mask, x: mask & (x[0, 0, :, :1] < 9), False),
        (lambda mask, x: (mask[0].fill_(True), mask)[1], False),
    ],
)
def test_a_mask_that_is_only_causal_is_dropped(change, is_dropped):
    def attend(x):
        places = torch.arange(8, device=x.device)
        mask = change(places[None] <= places[:, None], x)
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    with shown() as graphs:
        assert_as_eager(attend, leaf(2, 2, 8, 8))
    assert ("arange" not in graphs["forward"]) == is_dropped


def test_autocasts_weights_are_cast_in_one_launch():
    def forward(model, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model.second(model.first(x.bfloat16()))

    model = Module(forward, first=nn.Linear(8, 16), second=nn.Linear(16, 8))
    x = torch.randn(4, 8, device=DEVICE, dtype=torch.bfloat16)
    assert work_of(model, x, tolerance=1e-2)[0] == "cast_each addmm addmm"


@pytest.mark.parametrize(("steps", "copies"), [(1, 0), (70, 1)])
def test_a_copy_stays_if_the_whole_can_be_freed_long_before_it(steps, copies):
    def remember(x):
        whole = x @ x
        part, y = whole[:2].clone(), whole
        for _ in range(steps):
            y = y @ x
        return part @ y

    assert work_of(remember, torch.eye(8, device=DEVICE))[0].count("fused") == copies


@pytest.mark.parametrize("is_large", [False, True])
def test_a_sum_of_many_branches_does_not_hold_them_all(monkeypatch, is_large):
    def total(x, *weights):
        return sum((x @ each).sin() for each in weights)

    if is_large:
        monkeypatch.setattr("hybridops._graph.fusion.groups._ALLOWANCE", 0)
    given = [leaf(*each).detach() for each in ((256, 4), *[(4, 8)] * 8)]
    stretches = work_of(total, *given)[0].split("fused")
    assert max(len(each.split()) for each in stretches) == (2 if is_large else 8)
