"""A replayed call gives what Python's gives, and is only replayed where nothing has changed."""

import functools
import gc
import os
import sys
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hybridops
from contract import BLOCKS, Call
from hybridops._dispatch import dispatcher
from hybridops._runtime.replaying import replay, tapes
from parity import DEVICE, WARM, assert_identical, sample

pytestmark = pytest.mark.usefixtures("dispatched")


def leaf(*shape, scale=1, **options):
    return torch.empty(shape, device=DEVICE, **options).normal_(std=scale).requires_grad_()


IMAGES = 2, 8, 4, 6
partial = functools.partial


def step(function, arguments):
    """The outputs, the gradients, and the arguments afterwards."""
    outputs = function(*arguments)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    tensors = [each for each in arguments if each is not None]
    leaves, gradients = [each for each in tensors if each.requires_grad], ()
    if outputs[0].requires_grad:
        incoming = [torch.randn_like(each) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, incoming)
    return [*outputs, *gradients, *tensors]


def seeded(seed, function, make):
    torch.manual_seed(seed)
    return step(function, make())


def warm(function, make):
    for seed in range(1, 1 + WARM):
        seeded(seed, function, make)


# Each is a function, and what makes its arguments.
CASES = {
    "strided statistics": (
        lambda x, both: hybridops.batch_norm(x, both[::2], both[1::2], training=True),
        lambda: (sample(IMAGES), torch.ones(16, device=DEVICE)),
    ),
    "a misaligned slice, with a broadcast residual": (
        lambda x, r: hybridops.group_norm(x[1:].view(IMAGES), 2, residual=r),
        lambda: (leaf(385), leaf(8, 1, 1)),
    ),
    "a pool without a bias, channels-last": (
        partial(hybridops.batch_norm_pool_group_norm, training=True, num_groups=2),
        lambda: (leaf(*IMAGES, memory_format=torch.channels_last), None, None, leaf(8)),
    ),
    "noise of its own": (lambda x: hybridops.reparameterize(*x.chunk(2, 1)), lambda: [leaf(3, 16)]),
    "a VAE's noise": (lambda x: hybridops.nn.VAE(12, 8, 4).to(DEVICE)(x), lambda: [leaf(5, 12)]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "mode",
    [torch.enable_grad, torch.inference_mode, partial(torch.autocast, DEVICE, torch.bfloat16)],
)
def test_calls_that_the_contract_suite_does_not_make(dispatched, name, mode):
    with mode():
        expected = seeded(0, *CASES[name])
        warm(*CASES[name])
        dispatched.clear()
        assert_identical(seeded(0, *CASES[name]), expected)
    assert not dispatched


def norm(x, weight, residual, eps=1e-5):
    return hybridops.group_norm(x, 2, weight, eps=eps, residual=residual, activation="relu")


def norm_tensors():
    return leaf(*IMAGES), leaf(8), leaf(*IMAGES)


CHANGES = {
    "layout": lambda x, w, r: norm(x.contiguous(memory_format=torch.channels_last), w, r),
    "alignment": lambda x, w, r: norm(torch.cat([w[:1], x.flatten()])[1:].view_as(x), w, r),
    "dtype": lambda x, w, r: norm(x.half(), w, r),
    "number": partial(norm, eps=0.5),
    "one tensor twice": lambda x, w, r: norm(x, w, x) + r,
    "no gradient": lambda x, w, r: norm(x, w, r.detach()) + r,
    "gradient of stride 0": lambda x, w, r: norm(x, w, r).sum(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_call_is_not_mistaken(change):
    expected = seeded(0, CHANGES[change], norm_tensors)
    dispatcher.forget()
    warm(norm, norm_tensors)
    assert_identical(seeded(0, CHANGES[change], norm_tensors), expected)
    # Nor the other way round.
    dispatcher.forget()
    expected = seeded(0, norm, norm_tensors)
    dispatcher.forget()
    warm(CHANGES[change], norm_tensors)
    assert_identical(seeded(0, norm, norm_tensors), expected)


def test_settings_and_checks_still_count(monkeypatch):
    warm(norm, norm_tensors)
    x, weight, residual = norm_tensors()
    assert "CppNode" in norm(x, weight, residual).grad_fn.name()
    with hybridops.use_backend("torch"):
        assert norm(x, weight, residual).grad_fn.name() == "ReluBackward0"
    with pytest.raises(RuntimeError, match="weight should contain 8"):
        norm(x, leaf(7), residual)
    monkeypatch.setenv("HYBRIDOPS_BACKEND", "fast")
    with pytest.raises(ValueError, match="valid values"):
        norm(x, weight, residual)


def test_a_dispatch_mode_sees_the_registered_ops():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    seen = []
    warm(norm, norm_tensors)
    y = norm(*norm_tensors())
    with Listing():
        norm(*norm_tensors())
        y.backward(torch.ones_like(y))
    assert {"hybridops.norm.default", "hybridops.norm_backward.default"} <= set(seen)


def offloaded(*tensors):
    with torch.autograd.graph.save_on_cpu(pin_memory=DEVICE == "cuda"):
        return norm(*tensors)


@pytest.mark.parametrize(
    "function",
    [
        partial(checkpoint, norm, use_reentrant=False),
        partial(checkpoint, norm, use_reentrant=True),
        offloaded,
    ],
    ids=["checkpoint", "reentrant", "offloaded"],
)
def test_saved_tensor_hooks(dispatched, function):
    def gradients(function):
        torch.manual_seed(0)
        tensors = norm_tensors()
        function(*tensors).square().sum().backward()
        return [each.grad for each in tensors]

    expected = gradients(norm)
    dispatcher.forget()
    for _ in range(WARM + 2):
        dispatched.clear()
        with hybridops.use_backend(os.environ["HYBRIDOPS_BACKEND"]):
            assert_identical(gradients(function), expected)
    assert not dispatched


@pytest.mark.xdist_group("tracing")
@pytest.mark.slow_on_a_gpu
def test_compiled_autograd_takes_both_kinds_of_node():
    results = []
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for _ in range(WARM + 1):
            torch.manual_seed(0)
            x, *others = norm_tensors()
            y = norm(x, *others)
            backward(y.square().sum())
            results.append(x.grad)
    assert "CppNode" in y.grad_fn.name()
    assert_identical(results[1:], results[:-1])


def test_a_compiled_graph_replays_the_registered_ops(dispatched):
    def function(x, mean, var, weight):
        y = hybridops.batch_norm(x, mean, var, weight, training=True, activation="relu")
        return hybridops.depthwise_conv2d(y, weight.view(8, 1, 1, 1))

    def make():
        return leaf(*IMAGES), torch.zeros(8, device=DEVICE), torch.ones(8, device=DEVICE), leaf(8)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    first = seeded(0, compiled, make)
    warm(compiled, make)
    dispatched.clear()
    assert_identical(seeded(0, compiled, make), first)
    assert not dispatched


def test_a_node_outlives_its_tape():
    expected = seeded(0, norm, norm_tensors)
    warm(norm, norm_tensors)

    def forgetful(*tensors):
        y = norm(*tensors)
        dispatcher.forget()
        gc.collect()
        return y

    assert_identical(seeded(0, forgetful, norm_tensors), expected)


def test_autograd_guards_a_replayed_node():
    warm(norm, norm_tensors)
    x, weight, residual = norm_tensors()
    inner = x * 1
    y = norm(inner, weight, residual)
    y.backward(torch.ones_like(y), retain_graph=True)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones_like(y))


def test_no_tensor_outlives_its_call():
    references = []
    for _ in range(WARM + 1):
        references += map(weakref.ref, Call(BLOCKS[-1]).step())
    # Autograd's own thread may hold the last gradients until it is given other work.
    leaf(1).sum().backward()
    gc.collect()
    assert not any(each() is not None for each in references)


def test_an_unknown_autograd_function_is_never_replayed():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    function = replay.replayed(lambda x, w, r: norm(Reversed.apply(x), w, r))
    expected = seeded(0, function, norm_tensors)
    warm(function, norm_tensors)
    assert_identical(seeded(0, function, norm_tensors), expected)


def test_signatures_are_bounded(monkeypatch):
    monkeypatch.setattr(tapes, "MAX_SIGNATURES", 4)
    x = sample((1, 2, 4))
    for number in range(1, 10):
        hybridops.group_norm(x, 1, eps=1 / number)
    assert 0 < len(replay._library._worth_recording) <= 4


@pytest.mark.gpu
def test_threads_record_and_replay_at_once():
    def work():
        tensors = [each.detach().requires_grad_() for each in source]
        for _ in range(50):
            results.append(torch.autograd.grad(norm(*tensors), tensors, source[0]))

    source, results, interval = norm_tensors(), [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for action in ("start", "join"):
            for each in threads:
                getattr(each, action)()
    finally:
        sys.setswitchinterval(interval)
    assert len(results) == 200
    assert all(all(map(torch.equal, each, results[0])) for each in results)


@pytest.mark.gpu
def test_a_replay_follows_the_stream_and_can_be_captured(dispatched):
    tensors, graph = norm_tensors(), torch.cuda.CUDAGraph()
    warm(norm, norm_tensors)
    dispatched.clear()
    with torch.cuda.graph(graph):
        y = norm(*tensors)
    tensors[0].detach().normal_()
    graph.replay()
    assert not dispatched
    assert torch.equal(y, norm(*tensors))


@pytest.mark.gpu
def test_a_guess_made_for_a_capture_is_not_kept(tuning):
    tensors = norm_tensors()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for _ in range(WARM):
            norm(*tensors)
    assert not dispatcher._chosen
    norm(*tensors)
    assert dispatcher._chosen


@pytest.mark.gpu
def test_a_replay_follows_the_tf32_switch(monkeypatch):
    x, weight, results = sample((64, 256)), sample((64, 256)), []
    for allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        results.append([hybridops.linear(x, weight) for _ in range(WARM)])
    assert torch.equal(results[0][0], results[2][0])
    assert not torch.equal(results[0][0], results[1][0])
