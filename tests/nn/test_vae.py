"""The VAE beside the plain PyTorch model of the example."""

import copy

import pytest
import torch

import hybridops
from hybridops._base.family import family_of
from hybridops._dispatch import dispatcher
from hybridops.nn import _vae
from parity import (
    DEVICE,
    DTYPES,
    ROOT,
    assert_accurate,
    assert_ran,
    output_of,
    start_python,
    vector,
)
from plain_vae import PlainVAE
from test_conv_block import assert_same

EXAMPLE = ROOT / "examples/vae_digits.py"
OUTPUTS = "elbo", "recon", "kl"


def pair(dtype=torch.float32):
    plain = PlainVAE(36, 16, 5)
    with torch.no_grad():
        # Far from ReLU's kink, and on both sides of it.
        for layer in (plain.encoder[0], plain.decoder[0]):
            layer.weight.mul_(0.25)
            layer.bias.copy_(torch.tensor([1.0, -1.0, 1.0, 1.0]).repeat(4))
    model = hybridops.nn.VAE(36, 16, 5)
    model.load_state_dict(plain.state_dict(), strict=True)
    return model.to(DEVICE, dtype), plain.to(DEVICE, dtype)


def data(batch=6, dtype=torch.float32):
    return torch.rand(batch, 36, device=DEVICE).to(dtype), vector((batch, 5), dtype)


def step(model, x, noise, used="elbo", call=None):
    leaves = {"x": x.detach().requires_grad_()} | dict(model.named_parameters())
    outputs = dict(zip(OUTPUTS, (model if call is None else call)(leaves["x"], noise), strict=True))
    loss = (outputs[used] * torch.arange(len(x), device=DEVICE).cos()).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return outputs | dict(zip(leaves, gradients, strict=True))


def check(model, plain, x, noise, used="elbo"):
    exact = step(copy.deepcopy(plain).double(), x.double(), noise.double(), used)
    ours, stock = step(model, x, noise, used), step(plain, x, noise, used)
    for name, result in ours.items():
        assert result.dtype == (torch.float32 if name in OUTPUTS else x.dtype)
        assert_accurate(result, stock[name], exact[name], name)


@pytest.mark.options(dtype=DTYPES, used=OUTPUTS)
def test_parity(backend, launches, case):
    check(*pair(case["dtype"]), *data(dtype=case["dtype"]), case["used"])
    assert_ran(launches, backend)
    assert {family_of(each.problem) for each in launches} >= {"bernoulli", "reparameterize"}


def test_large_heads_on_a_small_batch_are_not_joined(backend, launches, monkeypatch):
    def pitches():
        return {
            each.problem.pitch for each in launches if family_of(each.problem) == "reparameterize"
        }

    check(*pair(), *data())
    assert pitches() == {10}
    launches.clear()
    monkeypatch.setattr(_vae, "_CHEAP_COPY", 0)
    check(*pair(), *data())
    assert pitches() == {0}


@pytest.mark.parametrize("batch", [1, 7])
def test_data_without_a_gradient_and_two_passes_back(backend, batch):
    (x, noise), results = data(batch), []
    for model in pair():
        _, recon, kl = model(x, noise)
        recon.mean().backward(retain_graph=True)
        kl.mean().backward()
        results.append([each.grad for each in model.parameters()])
    assert_same(*results)


def test_autocast(backend):
    (model, plain), inputs = pair(), data()
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = model(*inputs)
    ours = step(model, *inputs, call=torch.autocast(DEVICE, torch.bfloat16)(model))
    assert {each.dtype for each in (*outputs, *ours.values())} == {torch.float32}
    torch.testing.assert_close(ours, step(plain, *inputs), atol=0.05, rtol=0.02)


def test_encode_decode_and_sample(backend):
    (model, plain), (x, z) = pair(), data()
    assert_same(model.encode(x.view(6, 1, 6, 6)), plain.encode(x))
    assert_same(model.decode(z.view(2, 3, 5)), plain.decode(z.view(2, 3, 5)))
    torch.manual_seed(7)
    expected = plain.decode(torch.randn(6, 5, device=DEVICE))
    assert_same(model.sample(6, generator=torch.Generator(DEVICE).manual_seed(7)), expected)


def test_the_decoder_takes_the_sample(backend):
    (model, plain), (x, _) = pair(), data()
    torch.manual_seed(7)
    expected = plain(x, torch.randn(6, 5, device=DEVICE))
    torch.manual_seed(7)
    assert_same(model.eval()(x.view(6, 6, 6)), expected)


@pytest.mark.parametrize("name", ["encoder", "encoder.1", "fc_mu", "decoder.2", "decoder.3"])
def test_a_hook_is_never_passed_over(name):
    models, inputs = pair(), data()
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda _, __, y: y / 2)
    assert_same(*(step(model, *inputs) for model in models))
    with hybridops.use_backend("triton"), pytest.raises(RuntimeError, match=f"{name} has hooks"):
        models[0](*inputs)


def test_an_added_layer_is_never_passed_over():
    models, inputs = pair(), data()
    for model in models:
        model.encoder.append(torch.nn.Tanh())
        model.decoder.insert(1, torch.nn.Tanh())
    assert_same(*(step(model, *inputs) for model in models))


def test_bad_shapes():
    model = pair()[0]
    with pytest.raises(RuntimeError, match=r"x has shape \(6, 35\).*36 values"):
        model(vector((6, 35)))
    with pytest.raises(RuntimeError, match=r"noise has shape \(6, 4\)"):
        model(vector((6, 36)), vector((6, 4)))
    with pytest.raises(RuntimeError, match=r"z has shape \(6, 4\)"):
        model.decode(vector((6, 4)))


@pytest.mark.xdist_group("compiled blocks")
@pytest.mark.slow_on_a_gpu
def test_full_graph_and_export(launches):
    torch.compiler.reset()
    (model, plain), name = pair(), "auto" if DEVICE == "cuda" else "triton"
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    with hybridops.use_backend(name):
        for batch, used in ((6, "elbo"), (9, "kl")):
            inputs = data(batch)
            assert_same(step(model, *inputs, used, compiled), step(plain, *inputs, used))
        assert_ran(launches, name)
        drawing = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert not torch.equal(drawing(inputs[0])[1], drawing(inputs[0])[1])
        program = torch.export.export(model, inputs)
        assert "hybridops.reparameterize" in str(program.graph)
        assert_same(step(program.module(), *inputs), step(plain, *inputs))


@pytest.mark.gpu
def test_both_heads_share_a_product():
    pair()[0](*data())
    products = [each for each in dispatcher.winners() if family_of(each) == "gemm"]
    assert [each.columns for each in products if not each.activation] == [16, 10, 16, 36]


@pytest.mark.long
@pytest.mark.slow_on_a_gpu
@pytest.mark.full
def test_the_example(tmp_path):
    picture = tmp_path / "digits.png"
    output = output_of(start_python(EXAMPLE, "--epochs=3", f"--output={picture}"))
    assert "They differ by at most 0.0" in output
    assert picture.read_bytes().startswith(b"\x89PNG")
