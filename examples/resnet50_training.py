"""Trains torchvision's ResNet-50 on one random batch, with and without `hybridops.patch`.

pip install torchvision && python examples/resnet50_training.py
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
import torchvision

import hybridops

WARM_UP = 6


def train(name: str, model: torch.nn.Module, batch: list[torch.Tensor], steps: int) -> None:
    images, labels = batch
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses, times = [], []
    for number in range(WARM_UP + steps):
        if number == 1:
            hybridops.finish_tuning()  # only for the timing: training need not wait
        began = time.perf_counter()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - began)
    milliseconds = 1e3 * sum(times[WARM_UP:]) / steps
    print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, {milliseconds:.1f} ms a step")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=256 if device == "cuda" else 4)
    parser.add_argument("--size", type=int, default=224 if device == "cuda" else 64)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if min(options.batch - 1, options.size, options.steps) < 1:
        parser.error("--batch must be at least 2, and --size and --steps at least 1")

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    plain = torchvision.models.resnet50().to(device)
    patched = hybridops.patch(copy.deepcopy(plain))

    images = torch.randn(options.batch, 3, options.size, options.size, device=device)
    batch = [images, torch.randint(1000, (options.batch,), device=device)]
    with torch.autocast(device, torch.bfloat16, enabled=images.is_cuda):
        print(hybridops.patch_report(patched, images))
    train("eager", plain, batch, options.steps)
    train("patched", patched, batch, options.steps)


if __name__ == "__main__":
    main()
