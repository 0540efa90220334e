"""Trains hybridops.nn.VAE on scikit-learn's 8 x 8 digits, beside the plain PyTorch model.

Both start from the same weights, and see the same batches and the same noise.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import hybridops
from plain_vae import PlainVAE

SIDE, HIDDEN, LATENT = 8, 256, 8
BATCH, HELD_OUT, SHOWN = 128, 261, 12


def train(model: nn.Module, images: Tensor, epochs: int) -> list[float]:
    """Returns the mean loss, which is minus the ELBO, of each epoch."""
    generator = torch.Generator(images.device).manual_seed(1)
    options = {"generator": generator, "device": images.device}
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=2e-3), []
    for _ in range(epochs):
        total = images.new_zeros(())
        for x in images[torch.randperm(len(images), **options)].split(BATCH):
            elbo, _, _ = model(x, torch.randn(len(x), LATENT, **options))
            optimizer.zero_grad()
            (-elbo.mean()).backward()
            optimizer.step()
            total -= elbo.detach().sum()
        losses.append(total.item() / len(images))
    return losses


def draw(losses: dict[str, list[float]], rows: dict[str, Tensor], file: Path) -> None:
    figure = Figure(figsize=(7, 6), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=[2, 1])
    for (name, values), style in zip(losses.items(), ("-", "--"), strict=True):
        top.plot(range(1, len(values) + 1), values, style, label=name)
    top.set(xlabel="epoch", ylabel="training loss (minus the ELBO), nats an image")
    top.legend()
    tiles = torch.stack([each.view(-1, SIDE, SIDE) for each in rows.values()])
    sheet = F.pad(tiles, (1, 1, 1, 1)).transpose(1, 2).flatten(2).flatten(0, 1)
    bottom.imshow(sheet.cpu(), cmap="gray_r", vmin=0, vmax=1)
    bottom.set(title="held-out digits and their reconstructions", xticks=[])
    bottom.set_yticks([(i + 0.5) * (SIDE + 2) - 0.5 for i in range(len(rows))], list(rows))
    figure.savefig(file, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("vae_digits.png"))
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error("--output must name a file in a folder that exists")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU: both run PyTorch's ops.")
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32, device=device)
    held_out, images = digits[:HELD_OUT], digits[HELD_OUT:]
    plain = PlainVAE(SIDE * SIDE, HIDDEN, LATENT).to(device)
    fused = hybridops.nn.VAE(SIDE * SIDE, HIDDEN, LATENT).to(device)
    fused.load_state_dict(plain.state_dict())

    noise = torch.randn(HELD_OUT, LATENT, device=device)
    losses, elbos, rows = {}, [], {"digit": held_out[:SHOWN]}
    for name, model in (("hybridops", fused), ("PyTorch", plain)):
        losses[name] = train(model, images, options.epochs)
        with torch.no_grad():
            elbos.append(model(held_out, noise)[0].mean().item())
            rows[name] = model.decode(model.encode(held_out)[0])[:SHOWN]
        print(f"{name}: final ELBO {-losses[name][-1]:.4f}, held out {elbos[-1]:.4f}")
    draw(losses, rows, options.output)
    finals = [each[-1] for each in losses.values()]
    difference = max(abs(ours / theirs - 1) for ours, theirs in (finals, elbos))
    print(f"They differ by at most {difference:.4%}. The picture is {options.output}.")
    return 0 if difference <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
