"""What every op and every block must do. A new family is covered once it is in the registry."""

import contextlib
import io
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hybridops
from contract import OPS, Call, each_op, each_sample, gradient_for
from hybridops._base.family import FAMILIES, family_of
from hybridops._dispatch import dispatcher
from hybridops._ops.registry import OPS as BUILDERS
from parity import DEVICE, DTYPES, LAYOUTS, WARM, assert_accurate, assert_identical, lay_out

pytestmark = pytest.mark.usefixtures("full_precision")
# Each worker that traces spends many seconds on imports.
tracing = pytest.mark.xdist_group("contract")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def assert_ours_ran(backend):
    ran = {each.backend for each in dispatcher.winners().values()}
    allowed = {"cuda", "triton"} if backend == "auto" else {backend}
    assert ran
    assert ran <= allowed | {"cublas", "cudnn"}


def test_every_public_op_has_a_builder_and_a_sample():
    others = {"compare", "finish_tuning", "nn", "patch", "patch_report", "unpatch", "use_backend"}
    public = set(hybridops.__all__) - others
    assert public == set(BUILDERS) == {each.name.split()[0] for each in OPS}


# The forward problems of these do not tell what backward will need.
FORESEEABLE = [
    each for each in OPS if not re.match("linear|pointwise|glu|gated|rope|.*halves", each.name)
]


@pytest.mark.parametrize("sample", FORESEEABLE, ids=lambda each: each.name)
def test_backward_is_foreseen(monkeypatch, sample):
    """So it compiles while forward goes on."""
    met = []
    monkeypatch.setattr(dispatcher, "run", lambda problem, *_: met.append(problem))
    monkeypatch.setattr(dispatcher, "kernel_setting", lambda *_: "triton")
    Call(sample).step()
    forward = [each for each in met if each.direction == "forward"]
    foreseen = {b for each in forward for b in FAMILIES[family_of(each)].backward(each)}
    assert foreseen == set(met) - set(forward)


@each_op
@pytest.mark.options(dtype=DTYPES, layout=LAYOUTS)
@pytest.mark.triton_too
def test_dtypes_and_layouts(backend, launches, sample, case):
    ours, stock = (Call(sample, **case, parameters=case["dtype"]) for _ in range(2))
    exact = Call(sample, dtype=torch.float64, parameters=torch.float64).copy_from(ours)
    found = ours.step()
    assert_ours_ran(backend)
    for results in zip(found, stock.step(stock.stock), exact.step(exact.stock), strict=True):
        assert results[0].dtype == results[1].dtype
        assert_accurate(*results)
    if found[0].dim() > 2 and not sample.name.startswith("linear"):
        assert lay_out(found[0], case["layout"]).data_ptr() == found[0].data_ptr()


VIEWS = {
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "chunk": lambda t: torch.cat([t, t], min(t.dim() - 1, 1)).chunk(2, min(t.dim() - 1, 1))[1],
    "reversed axes": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
}


@each_sample
@pytest.mark.parametrize("view", VIEWS)
def test_odd_strides(backend, launches, sample, view):
    torch.testing.assert_close(
        Call(sample, change=VIEWS[view]).step(), Call(sample).step(), **CLOSE
    )
    assert_ours_ran(backend)


@each_sample
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_in_any_layout(backend, launches, sample, layout):
    def other(gradient):
        return (
            lay_out(gradient, LAYOUTS[layout == "contiguous"]) if gradient.dim() > 2 else gradient
        )

    def of_a_sum(gradient):
        return gradient.new_ones(()).expand_as(gradient)

    for arrange in (other, of_a_sum):
        ours, stock = (Call(sample, layout=layout) for _ in range(2))
        found, expected = ours.step(arrange=arrange), stock.step(stock.stock, arrange)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@each_sample
def test_an_empty_batch(backend, sample):
    shape = 0, *sample.options["shape"][1:]
    call, full = Call(sample, shape=shape), Call(sample)
    before, outputs = [each.clone() for each in call.state], call.outputs()
    for y, like in zip(outputs, full.outputs(full.stock), strict=True):
        assert (y.shape, y.dtype) == ((0, *like.shape[1:]), like.dtype)
    gradients = torch.autograd.grad(sum(map(torch.sum, outputs)), call.leaves)
    assert [each.shape for each in gradients] == [each.shape for each in call.leaves]
    assert not any(each.any() for each in gradients)
    # Torch counts an empty batch too.
    assert all(a.dim() == 0 or torch.equal(a, b) for a, b in zip(call.state, before, strict=True))


def penalty_gradients(call, model=None):
    loss = sum(each.sin().sum() for each in call.outputs(model))
    first = torch.autograd.grad(loss, call.leaves, create_graph=True)
    penalty = sum(each.square().sum() for each in first)
    return torch.cat([g.flatten() for g in torch.autograd.grad(penalty, call.leaves)])


@each_sample
def test_second_derivatives(backend, sample):
    exact = Call(sample, dtype=torch.float64, parameters=torch.float64).copy_from(Call(sample))
    expected = penalty_gradients(exact, exact.stock)
    assert (penalty_gradients(Call(sample)) - expected).norm() < 1e-4 * expected.norm()


MODES = {
    "gradients": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
}


@each_sample
def test_a_replay_gives_the_same_bits(dispatched, sample, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    # One table serves all modes, so each must have signatures of its own.
    for mode in MODES.values():
        with mode():
            expected = Call(sample).step()
            for seed in range(1, 1 + WARM):
                Call(sample, seed).step()
            dispatched.clear()
            assert_identical(Call(sample).step(), expected)
        # Without cuBLASLt, this forward launches nothing that a tape could hold.
        if DEVICE == "cpu" and re.match("linear.*relu", sample.name):
            continue
        # The change of layout around a convolution is not replayed.
        assert {family_of(each) for each in dispatched} <= {"layout"}


@each_op
def test_a_replayed_node_has_a_second_derivative(dispatched, sample):
    expected = penalty_gradients(Call(sample))
    for seed in range(WARM):
        Call(sample, seed).step()
    assert torch.equal(penalty_gradients(Call(sample)), expected)


@each_sample
@pytest.mark.parametrize("with_gradients", [True, False])
def test_a_replayed_result_can_be_changed_in_place(dispatched, sample, with_gradients):
    """A view would refuse that, once a gradient is wanted of it."""
    kinds, factor = [], torch.ones(1, device=DEVICE, requires_grad=True)
    for _ in range(WARM + 1):
        with torch.set_grad_enabled(with_gradients):
            outputs = Call(sample).outputs()
        kinds.append([each._is_view() for each in outputs])
        for each in outputs:
            if with_gradients or not each._is_view():
                each.mul_(factor)
    assert kinds == [kinds[0]] * len(kinds)


@each_op
def test_the_bits_do_not_depend_on_what_ran_before(backend, sample):
    expected = Call(sample).step()
    Call(sample, seed=1, layout="channels_last").step()
    dispatcher.forget()
    assert_identical(Call(sample).step(), expected)


@pytest.mark.gpu
@each_sample
def test_a_graph_follows_new_input(backend, sample):
    call, graph = Call(sample), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call.step()
    fresh = Call(sample, seed=1)
    call.copy_from(fresh)
    graph.replay()
    torch.testing.assert_close(captured, fresh.step(), **CLOSE)


@tracing
@each_op
def test_registration(kernels, sample):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "hybridops":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    def leaf(value, differentiable):
        if not torch.is_tensor(value):
            return value
        return value.detach().clone().requires_grad_(differentiable and value.requires_grad)

    calls, call = [], Call(sample, layout="channels_last")
    with Noting():
        call.step()
    assert {op.name().endswith("_backward") for op, _ in calls} == {False, True}
    for op, arguments in calls:
        given = [leaf(each, not op.name().endswith("_backward")) for each in arguments]
        assert set(torch.library.opcheck(op, given).values()) == {"SUCCESS"}


@tracing
@each_sample
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_it_compiles_whole(kernels, sample, dynamic):
    torch.compiler.reset()
    call = Call(sample, layout="channels_last")
    compiled = torch.compile(call.ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    found, expected = call.step(compiled), Call(sample, layout="channels_last").step()
    torch.testing.assert_close(found, expected, **CLOSE)
    assert found[0].stride() == expected[0].stride()


@tracing
@each_op
def test_it_is_exported(kernels, sample):
    def step(model):
        outputs = fresh.outputs(model)
        roots = [each for each in outputs if each.requires_grad]
        return outputs, torch.autograd.grad(roots, fresh.x, list(map(gradient_for, roots)))

    class Model(torch.nn.Module):
        def forward(self, x):
            return call.ours(x)

    call, fresh, file = Call(sample, change=torch.detach), Call(sample), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (call.x,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert "torch.ops.hybridops." in program.graph_module.code
    torch.testing.assert_close(step(program.module()), step(fresh.ours), **CLOSE)
