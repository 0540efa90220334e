"""Parity of reparameterize with float64, and where its noise comes from."""

import pytest
import torch

import hybridops
from hybridops import reparameterize
from hybridops._dispatch import dispatcher
from hybridops._runtime import executable
from parity import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_accurate,
    assert_ran,
    assert_values,
    each_candidate,
    lay_out,
    tensor,
    vector,
)


def stock_reparameterize(mu, logvar, noise):
    z = (mu + torch.exp(logvar / 2) * noise).to(mu.dtype)
    mu, logvar = (each.to(torch.promote_types(mu.dtype, torch.float32)) for each in (mu, logvar))
    return z, 0.5 * (mu.square() + logvar.exp() - 1 - logvar).reshape(len(mu), -1).sum(1)


def evaluate(op, inputs, incoming):
    """`incoming` has None for an output that is not used."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = op(*leaves)
    used = [(y, g.to(y.dtype)) for y, g in zip(outputs, incoming, strict=True) if g is not None]
    ys, gradients = zip(*used, strict=True)
    return *outputs, *torch.autograd.grad(ys, leaves, gradients, allow_unused=True)


def check(mu, logvar, noise=None, used="z kl"):
    inputs = mu, logvar, vector(mu.shape, mu.dtype) if noise is None else noise
    incoming = (
        vector(mu.shape, mu.dtype) if "z" in used else None,
        vector(len(mu)) if "kl" in used else None,
    )
    ours, stock = (evaluate(op, inputs, incoming) for op in (reparameterize, stock_reparameterize))
    exact = evaluate(stock_reparameterize, [each.double() for each in inputs], incoming)
    for name, *results in zip(
        ("z", "kl", "mu", "logvar", "noise"), ours, stock, exact, strict=True
    ):
        if results[2] is None:
            assert results[0] is None
        else:
            assert results[0].dtype == results[1].dtype
            assert_accurate(*results, name)
    return ours


@pytest.mark.options(
    shape=[(5,), (70, 20), (5, 3, 7, 7), (2, 9001), (2, 3, 2, 4, 4)],
    dtype=DTYPES,
    used=["z kl", "z", "kl"],
    noise=["same", torch.float32],
)
def test_parity(backend, launches, case):
    shape, dtype = case["shape"], case["dtype"]
    noise = vector(shape, dtype if case["noise"] == "same" else case["noise"])
    check(vector(shape, dtype), vector(shape, dtype), noise, case["used"])
    assert_ran(launches, backend)


@pytest.mark.parametrize(
    ("shape", "axis", "layout"),
    [
        ((9, 40), 1, "contiguous"),
        ((1, 6), 1, "contiguous"),
        ((3, 5, 64), 2, "contiguous"),
        *(((3, 8, 6, 6), 1, layout) for layout in LAYOUTS),
    ],
)
def test_halves_of_one_tensor_are_not_copied(backend, monkeypatch, shape, axis, layout):
    mu, logvar = lay_out(vector(shape, torch.bfloat16), layout).chunk(2, axis)
    read, call = set(), executable.Executable.__call__

    def spy(self, tensors, scalars):
        read.add((tensors[0].data_ptr(), tensors[1].data_ptr()))
        call(self, tensors, scalars)

    monkeypatch.setattr(executable.Executable, "__call__", spy)
    monkeypatch.setattr(executable, "aligned", None)
    z = check(mu, logvar)[0]
    assert read == {(mu.data_ptr(), logvar.data_ptr())}
    assert lay_out(z, layout).data_ptr() == z.data_ptr()


def test_other_views_and_broadcasting(backend):
    memory = vector(2000, torch.float16)
    dense, odd = memory[:192].view(4, 6, 8), memory[1:193].view(4, 6, 8)
    check(odd, dense, odd)
    check(memory[:960].view(4, 10, 24)[:, :6, :8], dense.float())
    check(dense, lay_out(dense, "channels_last"), lay_out(dense, "channels_last"))
    for logvar in (dense[0], dense[:, :1]):
        ours = reparameterize(dense, logvar, odd[0])
        expanded = reparameterize(dense, logvar.expand(4, 6, 8), odd[0].expand(4, 6, 8))
        assert all(map(torch.equal, ours, expanded))
        check(dense, logvar.expand(4, 6, 8))


@pytest.mark.parametrize("name", ["auto", "torch", "triton"])
def test_the_divergence_is_float32(name):
    with hybridops.use_backend(name):
        z, kl = reparameterize(*(tensor([[each]], torch.float16) for each in (0, 12, 1)))
    assert (z.dtype, kl.dtype) == (torch.float16, torch.float32)
    assert_values(kl, [81370.9], places=1)


def test_near_the_prior_the_divergence_is_not_negative(backend):
    logvar = 1e-4 * vector((70, 20))
    assert (reparameterize(torch.zeros_like(logvar), logvar)[1] > 0).all()


def test_an_overflow_of_the_unused_output_does_no_harm(backend):
    logvar = tensor([[100.0, 0.0]], grad=True)
    z, kl = reparameterize(tensor([[0.0, 0.0]]), logvar, tensor([[0.0, 2.0]]))
    assert kl.isinf().all()
    assert_values(torch.autograd.grad(z.sum(), logvar)[0], [0, 1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_noise_follows_the_generator(backend, layout):
    mu = lay_out(vector((3, 4, 6, 6)), layout)
    torch.manual_seed(7)
    expected = reparameterize(mu, mu, torch.randn_like(mu))[0]
    torch.manual_seed(7)
    generator = torch.Generator(DEVICE).manual_seed(7)
    assert torch.equal(reparameterize(mu, mu, generator=generator)[0], expected)
    assert torch.equal(reparameterize(mu, mu)[0], expected)
    assert not torch.equal(reparameterize(mu, mu)[0], expected)


@pytest.mark.gpu
def test_a_cold_and_a_warm_cache_draw_the_same_noise(tuning):
    mu, draws = vector((70, 20)), []
    for _ in range(2):
        dispatcher.forget()
        torch.manual_seed(7)
        draws.append([reparameterize(mu, mu)[0], torch.rand(9, device=DEVICE)])
    assert all(map(torch.equal, *draws))


@pytest.mark.gpu
def test_each_replay_draws_fresh_noise(backend):
    mu, graph, draws = vector((70, 20)), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        z, _ = reparameterize(mu, mu)
    for _ in range(2):
        graph.replay()
        draws.append((z - mu) / (mu / 2).exp())
    assert all(0.9 < each.std() < 1.1 for each in draws)
    assert (draws[0] - draws[1]).std() > 1


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty(backend, shape):
    z, kl = reparameterize(vector(shape), vector(shape))
    assert (z.shape, kl.tolist()) == (shape, [0] * shape[0])


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_second_derivative(backend, used):
    inputs, results = [vector((70, 20)).requires_grad_() for _ in range(3)], []
    for op in (reparameterize, stock_reparameterize):
        outputs = op(*inputs)
        loss = sum(outputs[i].square().mean() for i in used)
        first = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        penalty = sum(each.square().sum() for each in first)
        results.append(torch.autograd.grad(penalty, inputs, materialize_grads=True))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize("shape", [(2, 16, 256, 256), (70_000, 40)], ids=str)
def test_every_candidate(monkeypatch, launches, name, shape):
    mu, logvar = vector(shape, torch.bfloat16).chunk(2, 1)
    for _ in each_candidate(monkeypatch, launches, name):
        check(mu, logvar)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_halves_that_span_more_than_two_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    row = vector((1, 32_768), torch.bfloat16)
    mu, logvar = row.repeat(70_000, 1).chunk(2, 1)
    with hybridops.use_backend(name):
        results = reparameterize(mu, logvar, mu)
        expected = reparameterize(mu[:1], logvar[:1], mu[:1])
    assert (results[0] == expected[0]).all()
    torch.testing.assert_close(results[1], expected[1].expand(70_000))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logvar": torch.ones(2, 4)}, RuntimeError, r"logvar has shape \(2, 4\)"),
        ({"noise": torch.ones(4, 2, 3)}, RuntimeError, "noise has shape"),
        ({"noise": torch.ones(2, 3, device="meta")}, RuntimeError, "noise is on meta, but mu"),
        ({"mu": torch.ones(2, 3).long()}, RuntimeError, "mu must have a floating"),
        ({"mu": torch.ones(())}, RuntimeError, "mu must have a first dimension"),
        ({"generator": 7}, TypeError, "generator must be a torch.Generator"),
    ],
)
def test_bad_arguments_draw_no_noise(change, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        reparameterize(**{"mu": torch.ones(2, 3), "logvar": torch.ones(2, 3)} | change)
    assert torch.equal(torch.get_rng_state(), state)
