"""Dense convolutions in a graph: their layout, their weights, their routes and their cats."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from compiling import (
    assert_as_eager,
    assert_near,
    assert_same_layouts,
    compiled,
    families,
    shown,
    step,
    work_of,
)
from hybridops._base.tensors import in_layout
from hybridops._dispatch import dispatcher
from hybridops._graph.passes import assembly
from hybridops._ops.convolution import awkward, folding, reshaped
from hybridops._ops.convolution.problem import ConvolutionProblem, Geometry
from hybridops._patch import cases
from parity import DEVICE, each_candidate

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    for name in ("_LEAST_RESULT", "_LEAST_WEIGHT", "_LEAST_WORK"):
        monkeypatch.setattr(reshaped, name, 0)
    monkeypatch.setattr(awkward, "_LEAST_WORK", 0)
    monkeypatch.setattr(assembly, "_LEAST", 0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


class Mixed(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.to(DEVICE)

    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return super().forward(x)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_the_default_layout_is_turned_once_and_users_see_stocks(kind, rank):
    make = getattr(nn, f"{kind}{rank}d")
    model = Mixed(make(16, 16, 3, 2), nn.GroupNorm(2, 16), nn.SiLU(), make(16, 16, 3, groups=2))
    x, twin = normal(2, 16, *[7] * rank).requires_grad_(), copy.deepcopy(model)
    with shown() as graphs:
        found, expected = step(compiled(model), [x], model), step(twin, [x], twin)
    assert_same_layouts(found[:2], expected[:2])
    assert_near(found, expected, 0.03)
    results = [line for line in graphs["forward"].splitlines() if "= convol" in line]
    assert len(results) == 2
    assert all(" in order 0" in each for each in results)
    assert graphs["forward"].count("= turn(") <= 2


def test_float32_without_tensor_cores_keeps_its_layout(full_precision):
    with shown() as graphs:
        assert_as_eager(nn.Conv2d(8, 8, 3).to(DEVICE), normal(2, 8, 6, 6))
    assert "in order" not in graphs["forward"]


def test_all_weights_take_one_launch_and_so_do_their_gradients(backend, launches):
    widths = 16, 24, 8, 40
    model = Mixed(*(nn.Conv2d(a, b, 3, 1, 1) for a, b in itertools.pairwise(widths)))
    assert_as_eager(model, normal(2, 16, 7, 7), tolerance=0.03)
    ours = [each.problem for each in launches if families([each]) == ["weights"]]
    assert [(e.direction, len(e.filters)) for e in ours] == [("forward", 3), ("backward", 3)]


def test_a_gradient_in_the_other_layout_is_turned_by_our_kernel(launches):
    layer = nn.Conv2d(16, 16, 3).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    x, ours = in_layout(normal(2, 16, 9, 9, dtype=torch.bfloat16), True), compiled(layer)
    for is_last in (True, False) * 3:
        gradient = in_layout(normal(2, 16, 7, 7, dtype=torch.bfloat16), is_last)
        found, due = (torch.autograd.grad(f(x), layer.weight, gradient) for f in (ours, layer))
        assert_near(found, due, 0.01)
    assert "layout" in families(launches)


def test_a_turned_weight_is_not_kept_for_backward():
    layer = nn.Conv2d(16, 16, 3, bias=False).to(DEVICE, torch.bfloat16)
    y = compiled(layer)(normal(4, 16, 9, 9, dtype=torch.bfloat16).requires_grad_())
    saved = [each for each in y.grad_fn.saved_tensors if each.shape == layer.weight.shape]
    assert [each.data_ptr() for each in saved] == [layer.weight.data_ptr()]


# The shapes of x and of the weight; the stride, the padding and the dilation; and the routes.
AWKWARD = {
    "stem": ((2, 3, 19, 22), (64, 3, 7, 7), 2, 3, 1, "product rows"),
    "patches": ((2, 3, 16, 12), (24, 3, 4, 4), 4, 0, 1, "product rows"),
    "dilated": ((1, 1, 11, 14), (16, 1, 2, 3), 1, 2, 2, "product rows"),
    "volume": ((1, 4, 5, 6, 7), (40, 4, 3, 3, 3), 1, 1, 1, "product rows"),
    "wave": ((2, 1, 1, 90), (16, 1, 1, 10), 5, 0, 1, "product"),
    "few-positions": ((2, 16, 3, 2), (64, 16, 3, 3), 1, 1, 1, "product"),
    "few-filters": ((2, 16, 9, 9), (3, 16, 3, 3), 1, 1, 1, "padded"),
    "odd-filters": ((1, 8, 6, 6, 6), (72, 8, 3, 3, 3), 1, 0, 1, "padded"),
}


def sizes_of(name):
    shape, weight, *numbers, _ = AWKWARD[name]
    lists = [(each,) * (len(shape) - 2) for each in (*numbers, 0)]
    return shape, weight, Geometry(*lists[:3], False, lists[3], 1)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("name", "form"), [(name, each) for name, row in AWKWARD.items() for each in row[-1].split()]
)
def test_each_route_is_the_convolution(name, form, is_last, backend, full_precision, monkeypatch):
    shape, weight, geometry = sizes_of(name)
    x, w = in_layout(normal(*shape), True), in_layout(normal(*weight), is_last).requires_grad_()
    problem = reshaped.describe(x, weight, geometry, is_last, "result with gaps")
    assert {*map(str, reshaped.routes(problem))} == {"plain", *AWKWARD[name][-1].split()}
    monkeypatch.setattr(reshaped, "_choose", lambda *_: reshaped.Route(form))
    due = torch.convolution(x, w, None, *geometry)
    gradient = in_layout(torch.randn_like(due), True)
    found = reshaped.convolve(x, w.detach(), geometry, job=problem.job, setting=backend)
    assert_near(found, due.detach(), 1e-5)
    if shape[1] < 8:
        found = reshaped.weight_gradient(gradient, x, geometry, weight, setting=backend)
        assert_near(found, torch.autograd.grad(due, w, gradient)[0], 1e-5)


@pytest.mark.parametrize("form", ["product", "rows"])
def test_a_nan_reaches_only_the_windows_that_hold_it(form, backend, monkeypatch):
    shape, weight, geometry = sizes_of("stem")
    x, w = in_layout(normal(*shape), True), normal(*weight)
    x[0, 1, 9, 10] = torch.nan
    monkeypatch.setattr(reshaped, "_choose", lambda *_: reshaped.Route(form))
    found = reshaped.convolve(x, w, geometry, job="result", setting=backend)
    assert torch.equal(found.isnan().any(1), F.max_pool2d(x.isnan().float(), 7, 2, 3).any(1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_takes_the_routes(dynamic, launches):
    layers = nn.Conv2d(3, 32, 3, 2), nn.Tanh(), nn.Conv2d(32, 3, 3), nn.Tanh()
    forward, backward = work_of(
        Mixed(*layers), normal(2, 3, 17, 19), tolerance=0.03, dynamic=dynamic
    )
    assert (forward.count("convolve"), backward.count("weight_gradient")) == (2, 1)
    assert families(launches).count("unfold") == 3


@pytest.mark.parametrize("stride", [1, 2])
def test_the_weight_of_a_head_with_odd_classes_gets_its_gradient_from_a_product(stride):
    model = Mixed(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 21, 1, stride))
    assert work_of(model, normal(2, 8, 9, 9), tolerance=0.03)[1].count("weight_gradient") == 1


def test_a_large_weight_at_few_positions_is_read_where_it_lies(launches):
    layer = nn.Conv2d(16, 64, 3, padding=1).to(DEVICE, torch.bfloat16).requires_grad_(False)
    x = in_layout(normal(2, 16, 3, 3, dtype=torch.bfloat16), True)
    assert_as_eager(layer, x, tolerance=0.02)
    assert "unfold" in families(launches)
    assert "weights" not in families(launches)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["stem", "few-positions", "odd-filters"])
def test_every_route_passes_its_trial(name, tuning):
    shape, weight, geometry = sizes_of(name)
    x = in_layout(normal(*shape, dtype=torch.bfloat16), True)
    for job in ("result with gaps", "weight gradient")[: 1 + (shape[1] < 8)]:
        search = reshaped._Search(reshaped.describe(x, weight, geometry, False, job), "cuda", 0)
        found = search.tune("quick", hurried=False)
        assert (len(found.times), found.rejected) == (len(search.routes()), {})


# The groups, their channels and their filters; and how many of the three jobs have another route.
GROUPS = {"widened": (3, 12, 24, 3), "apart": (2, 136, 8, 3), "paired": (4, 4, 2, 1)}


@pytest.mark.options(
    form=[*GROUPS],
    kind=["Conv", "ConvTranspose"],
    rank=[1, 2, 3],
    stride=[1, 2],
    dynamic=[False, True],
)
def test_awkward_groups_take_another_route(case):
    groups, channels, filters, routed = GROUPS[case["form"]]
    make = getattr(nn, f"{case['kind']}{case['rank']}d")
    layer = make(groups * channels, groups * filters, 3, case["stride"], 1, groups=groups)
    x = normal(2, groups * channels, *(7, 4, 3)[: case["rank"]]).requires_grad_()
    work = work_of(Mixed(layer, nn.Tanh()), x, tolerance=0.02, dynamic=case["dynamic"])
    assert " ".join(work).count("convolve_awkward") == routed


@pytest.mark.options(
    kind=["Conv1d", "ConvTranspose1d"],
    geometry=[(16, 8, 4), (10, 5, 3), (4, 4, 0), (12, 4, 9), (7, 3, 1)],
    length=[29, 32],
    route=[0, -1],
    dynamic=[False, True],
)
def test_a_line_with_a_long_stride(case, monkeypatch):
    extra = {"output_padding": case["length"] % 2} if "Transpose" in case["kind"] else {}
    layer = getattr(nn, case["kind"])(8, 8, *case["geometry"], **extra)
    taken = []

    def decide(problem, *_):
        taken.append(awkward.routes(problem)[case["route"]])
        return taken[-1]

    monkeypatch.setattr(awkward._Search, "decide", decide)
    x = normal(2, 8, case["length"]).requires_grad_()
    assert_as_eager(Mixed(layer, nn.Tanh()), x, tolerance=0.02, dynamic=case["dynamic"])
    first = "plain" if case["geometry"][0] == 7 else "folded"
    assert [*map(str, taken)] == ["contiguous" if case["route"] else first] * 3


@pytest.mark.options(kind=["Conv1d", "ConvTranspose1d"], length=[63, 67], padding=[0, 27, 36])
def test_a_line_with_a_wide_dilation(case, monkeypatch):
    monkeypatch.setattr(awkward, "_DEPTH", 0)
    taken, usual = [], awkward._run
    monkeypatch.setattr(
        awkward, "_run", lambda route, work: taken.append(route) or usual(route, work)
    )
    layer = getattr(nn, case["kind"])(8, 16, 7, padding=case["padding"], dilation=9)
    x = normal(2, 8, case["length"]).requires_grad_()
    assert_as_eager(Mixed(layer, nn.Tanh()), x, tolerance=0.02)
    assert [*map(str, taken)] == ["interleaved"] * 3


def test_a_dilation_across_a_line_is_not_taken_for_its_own(monkeypatch):
    monkeypatch.setattr(awkward, "_DEPTH", 0)
    layer = nn.Conv2d(8, 8, (1, 41), dilation=(2, 1))
    assert_as_eager(Mixed(layer, nn.Tanh()), normal(2, 8, 1, 96).requires_grad_(), tolerance=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("job", awkward.JOBS)
@pytest.mark.parametrize(("stride", "dilation"), [(8, 1), (1, 4)])
def test_every_route_of_a_line_passes_its_trial(job, stride, dilation, tuning):
    geometry = Geometry((1, stride), (0, 4), (1, dilation), False, (0, 0), 1)
    problem = awkward.describe([(3, 32, 1, 501), (64, 32, 1, 16)], geometry, torch.bfloat16, job)
    found = awkward._Search(problem, "cuda", 0).tune("quick", hurried=False)
    assert (len(found.times), found.rejected) == (3, {})


@pytest.mark.gpu
@pytest.mark.parametrize("form", GROUPS)
def test_every_route_of_groups_passes_its_trial(form, tuning):
    groups, channels, filters, routed = GROUPS[form]
    shapes = (4, groups * channels, 9, 9), (groups * filters, channels, 3, 3)
    geometry = Geometry((1, 1), (1, 1), (1, 1), False, (0, 0), groups)
    for job in awkward.JOBS if routed > 1 else ["weight gradient"]:
        search = awkward._Search(awkward.describe(shapes, geometry, torch.bfloat16, job), "cuda", 0)
        found = search.tune("quick", hurried=False)
        assert (len(found.times), found.rejected) == (2, {})


@pytest.mark.parametrize("wants_gradients", [False, True])
def test_a_bias_and_a_relu_may_join_the_convolution(wants_gradients, monkeypatch):
    monkeypatch.setattr(folding, "_LEAST", 0)
    model = Mixed(nn.Conv2d(8, 16, 3), nn.ReLU()).requires_grad_(wants_gradients)
    assert "folded" in work_of(model, normal(2, 8, 9, 9), tolerance=0.03)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("ending", [nn.Identity, nn.BatchNorm2d])
def test_a_trial_decides_on_the_fused_route(ending, tuning):
    layers = nn.Conv2d(64, 64, 3, 1, 1, bias=ending is nn.Identity), ending(64), nn.ReLU()
    model = nn.Sequential(*layers).to(DEVICE, torch.bfloat16).eval().requires_grad_(False)
    x = normal(32, 64, 56, 56, dtype=torch.bfloat16)
    assert_as_eager(model, x, tolerance=0.02)
    assert any(isinstance(each, ConvolutionProblem) for each in dispatcher.winners())
    x[0, 0, 5, 5] = torch.nan
    assert compiled(model)(x)[0, :, 5, 5].isnan().all()


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(40)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, 8, 3, 1, 1, bias=False))
            for n in (16, 24, 32)
        )

    def forward(self, x):
        features = [self.first(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return self.last(torch.cat(features, 1))


def test_the_layers_of_a_dense_block_read_one_tensor(backend, launches, full_precision):
    with shown() as graphs:
        assert_as_eager(Dense().to(DEVICE), in_layout(normal(4, 8, 7, 7), True))
    assert (graphs["forward"].count("= allocate("), graphs["forward"].count("= write(")) == (1, 4)
    gaps = [each.problem.x_gap for each in launches if families([each]) == ["norm"]]
    assert gaps == [24, 16, 8, 0, 0, 8, 16, 24]


@pytest.mark.parametrize("groups", [0, 4])
@pytest.mark.parametrize("start", [8, 3])
def test_every_candidate_reads_slices(groups, start, backend, launches, monkeypatch):
    """Both x and the gradient are slices. From the third channel on, they are not aligned."""

    def function(x, weight):
        x = x[:, start : start + 24]
        y = (
            F.group_norm(x, groups, weight)
            if groups
            else F.batch_norm(x, None, None, weight, None, True)
        )
        return torch.cat([x[:, :8], F.silu(y)], 1)

    side = 90 if DEVICE == "cuda" else 5
    inputs = in_layout(normal(6, 40, side, side), True).requires_grad_(), normal(24)
    ours, due = compiled(function), step(function, inputs)
    for _ in each_candidate(monkeypatch, launches, backend):
        assert_near(step(ours, inputs), due, 1e-4)
        norms = [each.problem for each in launches if families([each]) == ["norm"]]
        assert all(each.x_gap == 16 for each in norms)
        assert groups or norms[-1].grad_y_gap == 8


def test_a_cat_that_is_returned_or_convolved_has_memory_of_its_own():
    def function(a, b, w):
        first, second = torch.cat([a.sin(), b], 1), torch.cat([a.sin(), b, b], 1)
        third = torch.cat([second, a], 1)
        return first, F.conv2d(second, w), third, torch.cat([first, first], 1)

    shapes = (2, 8, 4, 4), (2, 8, 4, 4), (8, 24, 3, 3)
    inputs = [normal(*each, dtype=torch.bfloat16).requires_grad_() for each in shapes]
    assert_as_eager(function, *inputs, tolerance=0.02)
    results = compiled(function)(*inputs)
    assert len({each.untyped_storage().data_ptr() for each in results}) == 4


def test_a_returned_cat_may_change_although_its_start_is_saved():
    def function(a, b):
        first = torch.cat([a, b], 1)
        return torch.cat([first, F.batch_norm(first, None, None, training=True).sin()], 1)

    inputs, found = [in_layout(normal(2, 8, 4, 4), True).requires_grad_() for _ in "ab"], []
    for each in (compiled(function), function):
        found.append(torch.autograd.grad(each(*inputs).mul_(3).square().sum(), inputs))
    assert_near(*found, 1e-4)


@pytest.mark.parametrize("trains", [False, True])
def test_the_factors_of_frozen_norms_take_one_kernel(trains):
    def function(x, *weights):
        for gain, variance, mean in zip(*[iter(weights)] * 3, strict=True):
            scale = gain.view(-1, 1) * (variance.view(-1, 1) + 0.1).rsqrt()
            x = (x * scale - mean.view(-1, 1) * scale).cumsum(-1).tanh().repeat(1, 2, 1)[:, :24]
        return x

    weights = [normal(n).abs().requires_grad_(trains) for n in [8, 16] + [24] * 7 for _ in range(3)]
    with shown() as graphs:
        assert_as_eager(function, normal(2, 8, 5).requires_grad_(), *weights)
    assert graphs["forward"].count("= rsqrt(") == 1


def test_blocks_in_the_default_layout_are_captured_together():
    model = nn.Sequential(*(nn.Conv2d(2, 2, 3) for _ in range(200)))
    assert not cases.is_deep(model)
    assert cases.is_deep(model.to(memory_format=torch.channels_last))


def test_the_report_leaves_a_routed_convolution_to_the_library():
    model = hybridops.patch(
        Mixed(
            nn.Conv2d(3, 32, 3),
            nn.Conv2d(32, 16, 3, bias=False),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
    )
    report = hybridops.patch_report(model, normal(2, 3, 12, 12))
    assert {each.op for each in report.sites} <= {"expression", "interpolate"}
    assert "interpolate" in {each.op for each in report.sites}
    assert dict(report.left)["convolution"] == 2
