"""`patch` on public models, and the examples. Each is skipped where its package is missing."""

import copy
import importlib.util
import re
import sys

import pytest
import torch
from torch import nn

import hybridops
from parity import DEVICE
from patching import step, stirred
from zoos import pretrained, sampled


def from_torchvision(name):
    return lambda: pytest.importorskip("torchvision").models.get_model(name, num_classes=10)


def from_timm(name):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=10)


def autoencoder():
    return pytest.importorskip("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(64, 64),
    )


def unet():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.UNet2DModel(block_out_channels=(64,) * 4, layers_per_block=1)


# With its input's side, any further inputs, and its number of norms that an activation follows.
MODELS = {
    "resnet50": (from_torchvision("resnet50"), 40, (), 49),
    "mobilenet_v3_large": (from_torchvision("mobilenet_v3_large"), 40, (), 31),
    "efficientnet_b0": (from_torchvision("efficientnet_b0"), 40, (), 33),
    "resnetv2_50d_gn": (from_timm("resnetv2_50d_gn"), 40, (), 51),
    "mobilenetv3_small_050": (from_timm("mobilenetv3_small_050"), 40, (), 23),
    "AutoencoderKL": (autoencoder, 8, (), 22),
    "UNet2DModel": (unet, 16, (7,), 29),
}


def assert_all_fused(model, inputs, activated):
    sites = [s for s in hybridops.patch_report(model, *inputs).sites if s.op.endswith("norm")]
    assert all(site.kernel for site in sites)
    assert sum(bool(set(site.fused) - {"add", "max_pool2d"}) for site in sites) >= activated


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("name", sampled(MODELS, {"resnet50", "AutoencoderKL"}))
def test_on_the_kernels(full_precision, name):
    """The rule of the suite, by norms: in a deep net, any rounding flips some ReLU."""
    build, side, others, activated = MODELS[name]
    plain = stirred(build()).to(DEVICE, memory_format=torch.channels_last)
    for module in plain.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    x = torch.randn(8, 3, 2 * side, 2 * side, device=DEVICE).to(memory_format=torch.channels_last)
    patched, exact = hybridops.patch(copy.deepcopy(plain)), copy.deepcopy(plain).double()
    results = step(patched, x, *others), step(plain, x, *others), step(exact, x.double(), *others)
    for parts in zip(*results, strict=True):
        leaves = (torch.utils._pytree.tree_leaves(part) for part in parts)
        ours, stock, truth = (torch.cat([t.double().flatten() for t in each]) for each in leaves)
        floor = 8 * torch.finfo(torch.float32).eps * truth.norm()
        assert (ours - truth).norm() <= 4 * (stock - truth).norm() + floor
    assert_all_fused(patched, (x, *others), activated)


def run_example(monkeypatch, capsys, package, name, arguments):
    pytest.importorskip(package)
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # the examples set it
    importlib.import_module(name).main()
    return capsys.readouterr().out


@pytest.mark.portable
@pytest.mark.xdist_group("models")
def test_the_training_example(monkeypatch, capsys):
    example = "torchvision", "resnet50_training", "--batch=4 --size=64 --steps=1"
    assert "patched: loss" in run_example(monkeypatch, capsys, *example)


@pytest.fixture
def text(tmp_path):
    lines = "The cat sleeps on the sofa.", "", "Prices rose in March.", "It rains in Bergen."
    (file := tmp_path / "lines.txt").write_text("\r\n".join(lines), encoding="utf-16")
    return file


@pytest.mark.xdist_group("models")
def test_the_embedding_example(monkeypatch, capsys, text):
    arguments = f"{pretrained('sentence-transformers/all-MiniLM-L6-v2')} {text} weather"
    output = run_example(monkeypatch, capsys, "transformers", "sentence_embedding", arguments)
    assert re.search(r"two is (1\.|0\.999)\d+\n\S+  It rains in Bergen", output)


@pytest.mark.xdist_group("models")
def test_the_finetuning_example(monkeypatch, capsys, text):
    arguments = f"{pretrained('distilbert/distilgpt2')} {text} --steps=2 --batch=2 --lora"
    output = run_example(monkeypatch, capsys, "peft", "trainer_finetuning", arguments)
    eager, patched = map(float, re.findall(r": loss (\S+),", output))
    assert patched == pytest.approx(eager, rel=0.02)


@pytest.mark.portable
@pytest.mark.xdist_group("models")
def test_the_decoding_example(monkeypatch, capsys):
    example = "diffusers", "stable_diffusion_decoding", "--batch=1 --size=2"
    output = run_example(monkeypatch, capsys, *example)
    assert ("group_norm + silu" if DEVICE == "cuda" else "no tensor on a GPU") in output
    assert float(re.search(r"differ by ([\d.]+)%", output)[1]) < (5 if DEVICE == "cuda" else 0.01)
