"""ConvTransposeNormPool2d beside the plain PyTorch model, and its changes of layout."""

import copy
import itertools

import pytest
import torch
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._base.family import family_of
from hybridops._dispatch import dispatcher
from hybridops._ops.convolution import op as _convolution
from hybridops._ops.convolution.op import Geometry, Route, convolve, routes
from hybridops._ops.layout.op import convert
from hybridops.nn import ConvTransposeNormPool2d
from hybridops.tune import timing
from parity import DEVICE, DTYPES, LAYOUTS, assert_accurate, force_candidate, lay_out, sample

# TF32's rounding would move the winners of windows.
pytestmark = pytest.mark.usefixtures("full_precision")


class Plain(torch.nn.Module):
    def __init__(self, *sizes, num_groups):
        super().__init__()
        self.conv_transpose = torch.nn.ConvTranspose2d(*sizes)
        self.batch_norm = torch.nn.BatchNorm2d(sizes[1])
        self.group_norm = torch.nn.GroupNorm(num_groups, sizes[1])

    def forward(self, x):
        y = self.batch_norm(self.conv_transpose(x)).tanh()
        return self.group_norm(torch.nn.functional.max_pool2d(y, 2))


def pair(*sizes):
    sizes = sizes or (4, 8, 3, 1, 1)
    plain, block = Plain(*sizes, num_groups=2), ConvTransposeNormPool2d(*sizes, num_groups=2)
    for parameter in list(plain.parameters())[1:]:
        torch.nn.init.normal_(parameter, std=0.7)
    block.load_state_dict(plain.state_dict(), strict=True)
    return block.to(DEVICE), plain.to(DEVICE)


def step(model, x, call=None):
    x = x.detach().requires_grad_()
    y = model(x) if call is None else call(x)
    leaves = {"x": x} | dict(model.named_parameters())
    weights = torch.linspace(-3, 4, y.numel(), device=DEVICE).view(y.shape).sin()
    gradients = torch.autograd.grad((y * weights).sum(), list(leaves.values()))
    named = {f"gradient of {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {"y": y.detach()} | named | dict(model.named_buffers())


def check(block, plain, x):
    exact = step(copy.deepcopy(plain).double(), x.double().contiguous())
    ours, stock = step(block, x), step(plain, x.contiguous())
    assert ours.pop("batch_norm.num_batches_tracked") == exact["batch_norm.num_batches_tracked"]
    for name, result in ours.items():
        assert_accurate(result, stock[name], exact[name], name)
    return ours


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.options(
    sizes=[(4, 8, 5, 1, 1), (3, 6, (2, 3), 1, (0, 2)), (4, 8, 4, 2, 1), (2, 4, 1, 1, 1)],
    rank=[0, 1, 2, 3],
    layout=LAYOUTS,
    training=[True, False],
)
def test_every_route(backend, launches, monkeypatch, case):
    def choose(x, weight, geometry, setting):
        return (routes(x.shape, weight.shape, geometry) * 2)[case["rank"]]

    monkeypatch.setattr(_convolution, "_choose", choose)
    block, plain = (each.train(case["training"]) for each in pair(*case["sizes"]))
    results = check(block, plain, sample((3, case["sizes"][0], 6, 7), layout=case["layout"]))
    for name in ("y", "gradient of x"):
        assert lay_out(results[name], case["layout"]).data_ptr() == results[name].data_ptr()
    assert {"pool", "norm"} <= {family_of(each.problem) for each in launches}
    assert backend == "auto" or {each.candidate.backend for each in launches} == {backend}


def test_only_stride_one_is_flipped():
    def flips(kernel, stride, padding):
        geometry = Geometry((stride,) * 2, (padding,) * 2, (1, 1), True, (0, 0), 1)
        found = routes((2, 4, 8, 8), (4, 4, kernel, kernel), geometry)
        return Route(channels_last=True, flipped=True) in found

    assert [flips(5, 1, 1), flips(5, 2, 1), flips(1, 1, 1)] == [True, False, False]


@pytest.mark.parametrize("momentum", [0.1, None])
def test_trains_like_the_plain_model(backend, momentum):
    models, batches, results = pair(), sample((4, 3, 4, 6, 6)), []
    for model in models:
        model.batch_norm.momentum = momentum
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
        for x in batches[:3]:
            optimizer.zero_grad()
            model(x).sin().mean().backward()
            optimizer.step()
        results.append((model.eval()(batches[3]), model.state_dict()))
    assert_same(*results)
    models[1].load_state_dict(models[0].state_dict(), strict=True)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision(backend, dtype, autocast):
    block, plain = (each.to(dtype).to(torch.float32 if autocast else dtype) for each in pair())
    x = sample((3, 4, 6, 6), dtype).to(plain.conv_transpose.weight.dtype)
    exact = copy.deepcopy(plain).double()(x.double())
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        ours, stock = step(block, x), plain(x)
    assert ours["y"].dtype == dtype
    assert_accurate(ours["y"], stock, exact)
    assert ours["gradient of x"].dtype == ours["gradient of conv_transpose.bias"].dtype == x.dtype


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_torch_backend(launches, layout):
    with hybridops.use_backend("torch"):
        y = check(*pair(), sample((3, 4, 6, 6), layout=layout))["y"]
    assert y.is_contiguous() == (layout == "contiguous")
    assert not launches


def test_views_and_the_empty_batch(backend):
    block, plain = pair()
    check(block, plain, sample((3, 8, 6, 6)).chunk(2, 1)[1])
    before = block.batch_norm.running_mean.clone()
    results = step(block, torch.empty(0, 4, 6, 6, device=DEVICE))
    assert results["y"].shape == (0, 8, 3, 3)
    assert not results["gradient of conv_transpose.bias"].any()
    assert torch.equal(block.batch_norm.running_mean, before)


def test_second_derivative(backend):
    results, x = [], sample((3, 4, 4, 4)).requires_grad_()
    for model in pair():
        (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), model.conv_transpose.weight)[0])
    assert (results[0] - results[1]).norm() <= 1e-4 * results[1].norm()


def test_a_pruned_convolution_keeps_its_hook(backend):
    models, x = pair(), sample((3, 4, 6, 6))
    for model in models:
        prune.l1_unstructured(model.conv_transpose, "weight", 0.5)
        model.conv_transpose.weight_orig.data.neg_()
    assert_same(*(step(model, x) for model in models))


@pytest.mark.parametrize("change", ["hook", "class"])
def test_a_changed_norm_is_never_passed_over(change):
    models, x = pair(), sample((3, 4, 6, 6))
    for model in models:
        if change == "hook":
            model.batch_norm.register_forward_hook(lambda _, __, y: -y)
        else:
            model.batch_norm = torch.nn.InstanceNorm2d(8)
    assert_same(*(step(model, x) for model in models))
    with hybridops.use_backend("triton"), pytest.raises(RuntimeError, match="hooks, or was repl"):
        models[0](x)


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ((2, 5, 6, 6), RuntimeError, "x has 5 channels"),
        ((4, 6, 6), ValueError, r"\(N, C, H, W\)"),
        ((2, 4, 1, 6), RuntimeError, "too small"),
    ],
)
def test_bad_input_changes_nothing(backend, shape, error, message):
    block, plain = pair()
    with pytest.raises(error, match=message):
        block(sample(shape))
    torch.testing.assert_close(block.state_dict(), plain.state_dict(), atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="num_groups is 3"):
        ConvTransposeNormPool2d(4, 8, 3, num_groups=3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.xdist_group("compiled blocks")
@pytest.mark.slow_on_a_gpu
def test_full_graph(monkeypatch, layout):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "auto" if DEVICE == "cuda" else "triton")
    torch.compiler.reset()
    block, plain = pair()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(
        block, fullgraph=True, dynamic=layout == "contiguous", backend=compiler
    )
    x = sample((3, 4, 6, 6), layout=layout)
    ours = step(block, x, compiled)
    assert_same(ours, step(plain, x.contiguous()))
    assert ours["y"].is_contiguous() == x.is_contiguous()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.xdist_group("compiled blocks")
def test_export(backend, training):
    block, plain = (each.train(training) for each in pair())
    program = torch.export.export(block, (x := sample((3, 4, 6, 6)),))
    assert "hybridops.norm_pool" in str(program.graph)
    assert_same(step(program.module(), x), step(plain, x))


@pytest.mark.gpu
def test_the_route_is_measured_once_and_without_side_effects(tuning, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    (block, plain), x = pair(), sample((3, 4, 6, 6))
    state = torch.cuda.get_rng_state()
    with hybridops.use_backend("cuda"):
        ours = step(block, x, lambda x: checkpoint(block, x, use_reentrant=False))
        stock = step(plain, x, lambda x: checkpoint(plain, x, use_reentrant=False))
        for name, expected in [*plain.named_buffers(), ("y", stock["y"])]:
            torch.testing.assert_close(ours[name], expected, atol=1e-2, rtol=0)  # TF32
        assert torch.equal(torch.cuda.get_rng_state(), state)
        chosen = dispatcher.winners()
        dispatcher.forget()
        monkeypatch.setattr(timing.Timer, "__init__", None)
        step(block, x)
    assert "cudnn" in {each.backend for each in dispatcher.winners().values()}
    assert dispatcher.winners().items() <= chosen.items()


@pytest.mark.gpu
def test_first_call_inside_a_capture(tuning, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    (block, plain), x = pair(), sample((3, 4, 6, 6))
    expected, graph = plain(x), torch.cuda.CUDAGraph()
    monkeypatch.setattr(timing.Timer, "__init__", None)
    with torch.cuda.graph(graph), torch.no_grad():
        y = block(x)
    graph.replay()
    torch.testing.assert_close(y, expected, atol=1e-2, rtol=0)  # TF32


@pytest.mark.gpu
def test_without_tf32_the_convolution_runs_as_torchs(tuning):
    x, conv = sample((3, 4, 6, 6)), pair()[0].conv_transpose
    y = convolve(x, conv, "cuda")
    assert y.is_contiguous()
    assert torch.equal(y, torch.conv_transpose2d(x, conv.weight, padding=1))


@pytest.mark.options(
    shape=[(2, 64, 8, 16), (2, 3, 37, 19), (1, 200, 17, 17), (3, 130, 1, 2)],
    dtype=DTYPES,
    layout=LAYOUTS,
    name=["cuda", "triton"] if DEVICE == "cuda" else ["triton"],
)
def test_a_change_of_layout_keeps_every_bit(monkeypatch, launches, case):
    x = sample(case["shape"], case["dtype"], case["layout"]).requires_grad_()
    for rank in itertools.count():
        exhausted = force_candidate(monkeypatch, case["name"], rank)
        launches.clear()
        y = convert(x, x.is_contiguous(), case["name"])
        (back,) = torch.autograd.grad(y, x, y)
        assert y.is_contiguous() != x.is_contiguous()
        assert back.is_contiguous() == x.is_contiguous()
        assert torch.equal(y, x)
        assert torch.equal(back, x)
        assert [each.candidate.backend for each in launches] == [case["name"]] * 2
        if all(exhausted):
            return
