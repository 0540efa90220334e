"""A compiled function behaves as the stock one does, under autograd and around it."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import hybridops
from compiling import assert_as_eager, assert_near, compiled, families, fresh, step
from hybridops._dispatch import dispatcher
from hybridops._graph import stages
from hybridops._graph.passes import assembly
from hybridops._runtime import executable
from hybridops.tune import isolation
from hybridops.tune.plan_search import PlanSearch
from parity import DEVICE, run_python

pytestmark = pytest.mark.usefixtures("kernels", "full_precision")


def leaf(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def block():
    layers = (
        nn.Conv2d(4, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.Dropout(0.3),
        nn.LayerNorm(4),
    )
    return nn.Sequential(*layers).to(DEVICE)


def assert_same_use(use, function, *inputs):
    """`use(function, *inputs)` gives the same with the compiled function."""
    results = []
    for each in (compiled(copy.deepcopy(function)), copy.deepcopy(function)):
        torch.manual_seed(0)
        results.append(use(each, *fresh(inputs)))
    assert_near(*results, 1e-4)


@pytest.mark.portable
def test_torch_finds_the_backend_without_an_import():
    code = """
import sys, torch
y = torch.compile(lambda x: x.relu() + 1, backend="hybridops")(torch.ones(2))
print(y.tolist(), "hybridops._graph.backend" in sys.modules)
"""
    assert run_python(code).strip() == "[2.0, 2.0] True"


def test_under_the_torch_backend_no_kernel_runs(launches):
    model, x = compiled(block()), leaf(2, 4, 6, 6)
    with hybridops.use_backend("torch"):
        model(x).sum().backward()
    assert not launches
    model(x)
    assert {*families(launches)} == {"norm", "pointwise"}


def test_an_unused_result_gives_no_nan():
    x = torch.zeros(4, device=DEVICE, requires_grad=True)
    compiled(lambda x: (x * 2, x.sqrt()))(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_an_input_that_only_an_unused_result_reads_gets_no_gradient():
    a, b = leaf(4), leaf(4)
    compiled(lambda a, b: (a.exp(), a * b))(a, b)[0].sum().backward()
    assert b.grad is None
    torch.testing.assert_close(a.grad, a.exp())


@pytest.mark.parametrize(
    "pieces",
    [
        lambda x: (x * 2).chunk(2),
        lambda x: (x * 2).unbind(),
        lambda x: (*(halves := x.sin().chunk(2))[0].chunk(2), halves[1]),
    ],
)
@pytest.mark.parametrize("used", [0, -1])
def test_an_unused_piece_has_a_gradient_of_zeros(monkeypatch, pieces, used):
    monkeypatch.setattr(assembly, "_LEAST", 0)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)  # so that memory which nothing writes is NaN
    try:
        x = leaf(4, 8)
        found = [torch.autograd.grad(f(x)[used].sum(), x) for f in (compiled(pieces), pieces)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*found)


def test_a_kernel_writes_the_cast_that_it_was_given():
    def function(x, w, b):
        y = x + ((y := x.flip(2)).unsqueeze(0).expand(2, *x.shape) * 1 + y).relu()
        y = F.conv2d(y * (y.pow(2).mean(3, True) + 1).rsqrt(), w, b, padding=1, groups=4)
        y = F.gelu(torch.cat([y, y * 2], 3).chunk(2, -1)[0].sum(0))
        return (y * y + 1).rsqrt()

    inputs = leaf(16, 2, 4).permute(2, 1, 0), leaf(4, 1, 3, 3), leaf(4)
    assert_as_eager(function, *(each.bfloat16() for each in inputs), tolerance=0.03)


@pytest.mark.parametrize("length", [1, 7])
def test_a_scan_whose_results_depend_on_each_other(length):
    def recurrence(a, b):
        a, b, states = a.sigmoid(), b * 2, [0]
        if torch.compiler.is_compiling():
            return associative_scan_op(lambda a, b, c, d: [a * c, c * b + d], [a, b], ())[1]
        for factor, term in zip(a, b, strict=True):
            states.append(factor * states[-1] + term)
        return torch.stack(states[1:])

    inputs = leaf(length, 3, 4), leaf(length, 3, 4)
    found, due = (step(each, inputs)[:2] for each in (compiled(recurrence), recurrence))
    assert_near(found[0], due[0], 1e-5)
    assert_near(found[1][length == 1 :], due[1][length == 1 :], 1e-5)


def test_each_result_may_have_a_backward_of_its_own():
    def use(function, a, b):
        for each in function(a, b):
            each.sum().backward()
        return a.grad, b.grad

    assert_same_use(use, lambda a, b: (a.sin(), b.tanh()), leaf(5), leaf(3))


def test_a_graph_is_freed_unless_it_is_retained():
    def use(model, x):
        loss = model(x).sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return x.grad

    assert_same_use(use, block(), leaf(2, 4, 6, 6))


def test_two_forwards_before_a_backward():
    def use(model, a, b):
        (model(a) * model(b)).sum().backward()
        return a.grad, b.grad, [*model.buffers()]

    assert_same_use(use, block(), leaf(2, 4, 6, 6), leaf(2, 4, 6, 6))


def test_a_gradient_penalty(launches):
    """The recomputation draws the same mask, and moves neither statistics nor the generator."""

    def use(model, x):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        gradients = [each.grad for each in model.parameters()]
        return x.grad, gradients, [*model.buffers()], torch.rand(3, device=DEVICE)

    assert_same_use(use, block(), leaf(2, 4, 6, 6))
    assert launches


def test_an_input_that_an_earlier_graph_made_is_not_held():
    """A second derivative still has its values and its history."""

    def first(x):
        return F.dropout(x.sin(), 0.3).mT

    def second(h):
        return (h * 2).exp()

    def use(first, second, x):
        second(first(x))  # Dynamo holds what it has captured with
        h = first(x)
        memory, seen = StorageWeakRef(h.untyped_storage()), []
        h.register_hook(seen.append)
        y = second(h)
        del h
        if DEVICE == "cpu":
            gc.collect()  # Triton's interpreter keeps its arguments in a cycle
        assert memory.expired()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, seen

    x, results = leaf(4, 6), []
    for functions in ([compiled(first), compiled(second)], [first, second]):
        torch.manual_seed(0)
        results.append(use(*functions, fresh(x)))
    assert_near(*results, 1e-4)


@pytest.mark.parametrize("stage", ["partition", "LOWERINGS"])
def test_a_fault_of_ours_leaves_the_graph_to_pytorch(
    monkeypatch, caplog, launches, backend_faults, stage
):
    monkeypatch.setattr(stages, stage, None)
    x = leaf(4)
    torch.testing.assert_close(compiled(lambda x: x.tanh(), backend="hybridops")(x), x.tanh())
    assert backend_faults.pop() in caplog.text
    assert not launches


def test_a_tensor_that_is_compared_with_text():
    assert_as_eager(lambda x: x + 1 if x != "none" and not x == "some" else x, leaf(4))  # noqa: SIM201


def test_a_symbolic_integer_that_fills_a_tensor():
    assert_as_eager(
        lambda x: torch.full_like(x, len(x), dtype=torch.int64) * x, leaf(5), dynamic=True
    )


def test_batched_gradients():
    def use(function, x):
        return torch.autograd.functional.jacobian(function, x, vectorize=True)

    assert_same_use(use, lambda x: (x * 2).softmax(0), leaf(5))


def test_a_result_may_be_changed_in_place():
    def use(function, x):
        y, view = function(x)
        y.mul_(3)
        (y.sum() + view.sin().sum()).backward()
        return x.grad, view

    assert_same_use(use, lambda x: (y := F.gelu(x) + 1, y[1:].mT), leaf(4, 6))


def test_a_change_to_what_backward_needs_is_an_error():
    x = leaf(6)
    y = compiled(lambda x: (x * x).sin())(inner := x * 1)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_input_that_stock_does_not_save_may_change():
    def use(function, x):
        function(x)  # a leaf, which the program keeps without a copy
        y = function(inner := x * 1)
        inner.add_(1)
        y.sum().backward()
        return x.grad

    assert_same_use(use, lambda x: (x + 2).sin(), leaf(6))


def test_an_input_that_changes_under_autograd():
    def use(function, x):
        y = function(inner := x * 1)
        (y * inner).sum().backward()
        return x.grad, inner

    assert_same_use(use, lambda x: x.mul_(2).relu_().sin(), leaf(6))


def test_the_generator_ends_as_stocks():
    def use(function, x):
        return function(x), torch.rand(4, device=DEVICE)

    def function(x):
        torch.rand_like(x)
        return F.dropout(x.mT * 2, 0.5) + torch.randn_like(x.mT)

    assert_same_use(use, function, leaf(8, 6))


@pytest.mark.parametrize("reenters", [False, True])
def test_a_checkpoint_around_it(reenters):
    def use(model, x):
        checkpoint(model, x * 1, use_reentrant=reenters).sin().sum().backward()
        return x.grad, [each.grad for each in model.parameters()], [*model.buffers()]

    assert_same_use(use, block(), leaf(2, 4, 6, 6))


def test_a_checkpoint_inside_it_saves_memory():
    def layers(x, weight):
        for _ in range(4):
            x = (x @ weight).tanh()
        return x

    def saved_bytes(function):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.setdefault(t.data_ptr(), t.detach()), lambda t: t
        ):
            compiled(function)(*inputs)
        return sum(each.nbytes for each in saved.values())

    def checkpointed(*given):
        return checkpoint(layers, *given, use_reentrant=False)

    inputs = leaf(256, 8), leaf(8, 8)
    assert_as_eager(checkpointed, *inputs)
    assert saved_bytes(checkpointed) < 0.5 * saved_bytes(layers)


def test_a_checkpoint_inside_it_with_dropout_and_statistics():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = block().eval()
            self.inner[3].train()

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    assert_as_eager(Checkpointed(), leaf(2, 4, 6, 6))


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


def test_an_autograd_function_inside_it(launches):
    assert_as_eager(lambda x: Rounding.apply(x * 4).sin(), leaf(9))
    assert launches
    y = compiled(lambda x: Rounding.apply(x).sin())(x := leaf(9))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_backward_that_looks_at_values():
    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda _, gradient: gradient * gradient.tolist()[0])
    assert_as_eager(lambda x: doubled(x).sin(), leaf(9), backend="hybridops")


def test_a_backward_that_draws_numbers():
    class Noisy(Rounding):
        @staticmethod
        def backward(ctx, gradient):
            return gradient + torch.randn_like(gradient)

    assert_as_eager(lambda x: Noisy.apply(x).sin(), leaf(9), backend="hybridops")


def test_our_own_ops_inside_it(launches):
    def function(x, w):
        return hybridops.rms_norm(hybridops.group_norm(x + 1, 2, w, activation="silu"), 6) * 2

    assert_as_eager(function, leaf(2, 4, 6), leaf(4))
    assert {"norm", "layer_norm", "pointwise"} == {*families(launches)}


def test_symbolic_sizes_take_one_capture(launches):
    def function(x, w, b):
        h = F.layer_norm(x @ w + b, (12,)).view(len(x), -1, 3, 4).transpose(1, 2)
        return torch.cat([(h @ h.mT / x.shape[1]).softmax(-1), h], -1).mean(2)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("hybridops")
    ours, weights = torch.compile(function, backend=counter), (leaf(6, 12), leaf(12))
    for batch, length in ((2, 5), (7, 9), (3, 16), (8, 33)):
        torch._dynamo.mark_dynamic(x := leaf(batch, length, 6), (0, 1))
        assert_near(step(ours, (x, *weights)), step(function, (x, *weights)), 1e-4)
    assert counter.frame_count <= 2
    assert launches


def test_a_float_that_changes():
    def function(x, rate):
        return (x * rate).tanh() + rate

    ours, x = compiled(function), leaf(7)
    for rate in (0.1 * i + 0.03 for i in range(12)):
        assert_near(step(ours, (x, rate)), step(function, (x, rate)), 1e-5)


def test_sizes_that_depend_on_values(launches):
    def function(x):
        return (x * 2)[x > 0].exp().sum() + x.sin().mean()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_as_eager(function, leaf(20))
    assert launches


def test_an_empty_batch():
    assert_as_eager(lambda x, b: (F.layer_norm(x + b, (4,)).relu(), x.sum(0)), leaf(0, 4), leaf(4))


def test_what_no_kernel_covers_stays_with_pytorch(launches):
    def function(x):
        return torch.fft.rfft(x.double().sin()).abs().sort().values.float() * 2 + 1

    assert_as_eager(function, leaf(3, 16))
    assert launches


def test_inference_mode(launches):
    model, x = block().eval(), leaf(2, 4, 6, 6)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(model)(x), model(x), atol=1e-4, rtol=1e-4)
    assert launches


def test_training_with_an_optimizer():
    def use(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(5):
            optimizer.zero_grad()
            model(x).sin().mean().backward()
            optimizer.step()
        return [*model.state_dict().values()], model.eval()(x)

    assert_same_use(use, block(), leaf(2, 4, 6, 6))


@pytest.mark.gpu
def test_pytorchs_ops_run_while_a_kernel_compiles(monkeypatch, launches, own_workers):
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "auto")
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "1")
    monkeypatch.setattr(PlanSearch, "is_ready", lambda *_: False)
    stood_in, call = [], executable.Composed.__call__
    monkeypatch.setattr(executable.Composed, "__call__", lambda *a: stood_in.append(call(*a)))
    assert_as_eager(lambda x, b: F.layer_norm(F.gelu(x + b), (24,)), leaf(50, 24), leaf(24))
    assert stood_in
    assert not launches


def test_after_its_first_run_a_graph_is_stocks_until_the_kernels_are_there(monkeypatch, launches):
    monkeypatch.setattr(isolation, "is_capturing", lambda *_: False)
    function, x, counts = compiled(lambda x: x.sin() + 1), leaf(4), []
    for is_compiling in (True, True, False):
        monkeypatch.setattr(dispatcher.background, "has_fallbacks", is_compiling)
        torch.testing.assert_close(function(x), x.sin() + 1)
        counts.append(len(launches))
    assert counts == [1, 1, 2]


@pytest.mark.gpu
def test_inside_a_cuda_graph():
    model, x = block().eval(), torch.randn(2, 4, 6, 6, device=DEVICE)
    ours, graph = compiled(model), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(x)
        with torch.cuda.graph(graph):
            y = ours(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_what_follows_a_resize_under_autocast_has_stocks_dtype(mode):
    def grow(x, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = F.interpolate(x, scale_factor=2.0, mode=mode)
            normalized = F.batch_norm(y, None, None, training=True)
            return y, F.adaptive_avg_pool2d(y, 1), normalized, F.conv2d(y, weight, groups=8)

    x = leaf(2, 8, 4, 4).detach().bfloat16().requires_grad_()
    assert_as_eager(grow, x, leaf(8, 1, 3, 3), tolerance=3e-2)


def test_a_resize_of_what_a_view_has_changed():
    def grow(x):
        y = x.sin().reshape(2, 4, 3, 3)
        y.select(0, 0).zero_()
        return F.interpolate(y, scale_factor=2.0)

    assert_as_eager(grow, leaf(8, 9))


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_view_of_a_feature_whose_strides_dynamo_gets_wrong(is_changed):
    def function(x):
        feature = F.interpolate(F.group_norm(x, 1), scale_factor=2.0, mode="bilinear")
        other = feature + 1
        row = other.select(2, 1).mT
        return feature, other, row.sub_(1) if is_changed else row, other * 2

    x = torch.randn(2, 3, 4, 5, device=DEVICE).contiguous(memory_format=torch.channels_last)
    assert_as_eager(function, x.requires_grad_())


def test_a_view_of_a_result_that_is_a_view_too():
    def function(x):
        first = x.sin().unsqueeze(2)
        second = (1 - first.exp()).transpose(3, 2)
        return (second.detach() * second).contiguous() / 3, first, second

    assert_as_eager(function, torch.randn(2, 3, 4, device=DEVICE, requires_grad=True))


def test_what_only_an_unused_result_needs_may_change():
    def function(x, y):
        return x.sin(), y.cos()

    x, y = (torch.randn(5, device=DEVICE, requires_grad=True) for _ in "xy")
    first, second = compiled(function)(changing := x * 1, y)
    changing.relu_()
    (found,) = torch.autograd.grad(second.sum(), y, retain_graph=True)
    torch.testing.assert_close(found, -y.sin())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.sum().backward()


def test_a_graph_that_no_gradient_reaches_does_not_look_at_what_it_saved():
    x = torch.randn(5, device=DEVICE, requires_grad=True)
    unused = compiled(lambda x: x.sin())(changing := x * 1)
    _, used = compiled(lambda a, b: (a * 2, b * 3))(unused, changing.relu_())
    torch.testing.assert_close(torch.autograd.grad(used.sum(), x)[0], 3.0 * (x > 0))
