"""A registered op's call skips torch's dispatcher only if nothing could tell."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import hybridops
from hybridops._dispatch import operators
from hybridops._runtime.replaying import replay
from parity import DEVICE, WARM, assert_identical

pytestmark = pytest.mark.usefixtures("host_runtime")
SETTING = "cuda" if DEVICE == "cuda" else "triton"


def doubled(x):
    return torch.ops.hybridops.upsample.default(x, [2], SETTING)


@pytest.fixture
def slow(monkeypatch):
    """Lists the calls that reach an op's kernel through the dispatcher."""
    calls = []

    class Listing:
        def __get__(self, registered, _):
            calls.append(registered.op.name())
            return True

    monkeypatch.setattr(operators.Registered, "recurs", Listing())
    return calls


@pytest.fixture
def x(slow):
    """An input for which `doubled` has a tape, if gradients are off."""
    x = torch.randn(2, 3, 4, device=DEVICE, requires_grad=True)
    with torch.no_grad():
        for _ in range(WARM + 1):
            doubled(x)
    slow.clear()
    return x


@torch.no_grad()
def test_a_call_with_a_tape_skips_it(x, slow):
    x.mul_(3)
    assert torch.equal(doubled(x), x.repeat_interleave(2, 2))
    assert not slow
    replay.forget()
    assert torch.equal(doubled(x), x.repeat_interleave(2, 2))
    assert slow == ["hybridops::upsample"]


def test_so_do_both_directions_of_a_compiled_graph(slow):
    def step():
        y = compiled(x, 2, weight, activation="silu")
        return y, *torch.autograd.grad(y, (x, weight), x.detach())

    x, weight = (torch.randn(size, device=DEVICE).requires_grad_() for size in ((2, 4, 6), 4))
    torch.compiler.reset()
    compiled = torch.compile(hybridops.group_norm, fullgraph=True, backend="aot_eager")
    with hybridops.use_backend(SETTING):
        first, *_ = [step() for _ in range(WARM + 2)]
        assert {*slow} == {"hybridops::norm", "hybridops::norm_backward"}
        slow.clear()
        assert_identical(step(), first)
    assert not slow


def test_gradients_still_flow(x):
    for _ in range(WARM + 2):
        assert torch.equal(*torch.autograd.grad(doubled(x).sum(), x), torch.full_like(x, 2))


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
@torch.no_grad()
def test_a_mode_still_sees_it(x, base):
    def note(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    seen = []
    hook = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
    with type("Noting", (base,), {hook: note})():
        doubled(x)
    assert torch.ops.hybridops.upsample.default in seen


@torch.no_grad()
def test_the_profiler_still_sees_it(x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        doubled(x)
    assert "hybridops::upsample" in {each.name for each in profile.events()}


@torch.no_grad()
def test_unusual_calls_take_the_usual_way(x, slow):
    class Marked(torch.Tensor):
        pass

    assert type(doubled(x.as_subclass(Marked))) is Marked
    assert torch.equal(doubled(torch._neg_view(x)), -x.repeat_interleave(2, 2))
    torch.ops.hybridops.upsample.default(x, [2], setting=SETTING)
    with forward_ad.dual_level():
        doubled(x)
    assert len(slow) == 4
    with pytest.raises(RuntimeError, match="Expected a value of type 'str'"):
        torch.ops.hybridops.upsample.default(x, [2], 0)


@torch.no_grad()
def test_dynamo_compiles_no_frame_of_the_shortcut(x, slow):
    def keep(graph, _):
        graphs.append(graph)
        return graph

    @torch.compiler.disable(recursive=False)
    def untraced(x):
        return torch.ops.hybridops.upsample.default(x, [2], SETTING)

    graphs = []
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda x: untraced(x), backend=keep)(x), doubled(x))
    assert not graphs
    assert not slow
