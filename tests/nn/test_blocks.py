"""A block of `hybridops.nn` follows whatever is done to its layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from parity import DEVICE, sample

pytestmark = pytest.mark.usefixtures("full_precision")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def separable(block, x):
    return x + block.project_back(F.gelu(block.depthwise(block.pointwise(x))))


def convolving(block, x):
    return block.group_norm(F.max_pool2d(block.batch_norm(block.conv_transpose(x)).tanh(), 2))


def reconstruction(vae, x):
    mu, _ = vae.encode(x)
    return F.binary_cross_entropy(vae.decode(mu), x, reduction="none").sum(1)


# The block, its input, its composition, and the layers to change.
BLOCKS = {
    "separable": (
        lambda: hybridops.nn.DepthwiseSeparableBlock1d(4, 8, 3),
        (2, 4, 6),
        separable,
        ["pointwise", "depthwise", "project_back"],
    ),
    "convolving": (
        lambda: hybridops.nn.ConvTransposeNormPool2d(4, 4, 3, num_groups=2),
        (2, 4, 6, 6),
        convolving,
        ["conv_transpose", "batch_norm", "group_norm"],
    ),
    "vae": (
        lambda: hybridops.nn.VAE(12, 8, 4),
        (2, 12),
        reconstruction,
        ["encoder.1", "fc_mu", "decoder", "decoder.0", "decoder.3"],
    ),
}


def run(block, x):
    return block(x, x.new_zeros(2, 4))[1] if isinstance(block, hybridops.nn.VAE) else block(x)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("way", ["instance", "class", "global hook"])
def test_a_layer_that_does_more(name, way, monkeypatch):
    make, shape, compose, layers = BLOCKS[name]
    block, x = make().to(DEVICE), torch.rand(shape, device=DEVICE)
    for layer in map(block.get_submodule, layers):
        kind, old = type(layer), type(layer).forward

        def hook(module, _, y, layer=layer):
            return y.square() if module is layer else y

        def forward(module, x, old=old):
            return hook(module, None, old(module, x))

        handle = nn.modules.module.register_module_forward_hook(hook)
        if way != "global hook":
            handle.remove()
        with handle, monkeypatch.context() as patch:
            if way == "instance":
                patch.setitem(vars(layer), "forward", forward.__get__(layer))
            elif way == "class":
                patch.setattr(kind, "forward", forward)
            with hybridops.use_backend("torch"):
                expected = compose(block, x)
            torch.testing.assert_close(run(block, x), expected, **CLOSE)
            with hybridops.use_backend("triton"):
                if way == "global hook" or layer is getattr(block, "conv_transpose", None):
                    torch.testing.assert_close(run(block, x), expected, **CLOSE)
                else:
                    with pytest.raises(RuntimeError, match="triton backend cannot run"):
                        run(block, x)


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_a_method_of_the_vae_that_is_replaced(backend, method):
    vae, x = hybridops.nn.VAE(12, 8, 4).to(DEVICE), torch.rand(2, 12, device=DEVICE)
    old = getattr(vae, method)
    setattr(vae, method, lambda x: old(x / 2))
    torch.testing.assert_close(run(vae, x), reconstruction(vae, x), **CLOSE)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("depthwise", lambda: nn.Conv1d(8, 8, 3, padding=1, groups=8, padding_mode="reflect")),
        ("depthwise", lambda: nn.Conv1d(8, 8, 3, padding=2, dilation=2, groups=8)),
        ("depthwise", lambda: nn.Conv1d(8, 8, 3, padding=1, groups=4)),
        ("pointwise", lambda: nn.Conv1d(4, 8, 3, padding=1)),
    ],
)
def test_a_convolution_with_other_options(name, layer):
    block, x = hybridops.nn.DepthwiseSeparableBlock1d(4, 8, 3), sample((2, 4, 6))
    setattr(block, name, layer())
    torch.testing.assert_close(block.to(DEVICE)(x), separable(block, x), **CLOSE)
