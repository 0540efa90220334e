"""Decodes random latents with Stable Diffusion's VAE, with and without `hybridops.patch`.

pip install diffusers && python examples/stable_diffusion_decoding.py
"""

import argparse
import time

import torch
from diffusers import AutoencoderKL

import hybridops

WARM_UP = 6


def random_vae() -> AutoencoderKL:
    """The architecture of Stable Diffusion 1 and 2."""
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=512,
    )


def decode(name: str, vae: AutoencoderKL, latents: torch.Tensor) -> torch.Tensor:
    vae.decode(latents)
    hybridops.finish_tuning()  # only for the timing: decoding need not wait
    for _ in range(WARM_UP + 1):
        began = time.perf_counter()
        images = vae.decode(latents).sample
        images.sum().item()  # waits for the GPU
    print(f"{name}: {1e3 * (time.perf_counter() - began):.1f} ms for {tuple(images.shape)}")
    return images.float()


@torch.no_grad()
def main() -> None:
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", help="a folder or a hub name; the default is random weights")
    parser.add_argument("--batch", type=int, default=4 if device == "cuda" else 1)
    parser.add_argument(
        "--size", type=int, default=64 if device == "cuda" else 4, help="of a latent"
    )
    options = parser.parse_args()
    if min(options.batch, options.size) < 1:
        parser.error("--batch and --size must be at least 1")

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    vae = AutoencoderKL.from_pretrained(options.weights) if options.weights else random_vae()
    vae = vae.eval().type(dtype).to(device)
    shape = options.batch, vae.config.latent_channels, options.size, options.size
    latents = torch.randn(shape, device=device, dtype=dtype)
    expected = decode("eager", vae, latents)

    vae = hybridops.patch(vae)
    images = decode("patched", vae, latents)
    gap = (images - expected).norm() / expected.norm()
    print(f"with the roundings of {dtype}, the images differ by {gap:.2%}")
    print(hybridops.patch_report(vae.decode, latents))


if __name__ == "__main__":
    main()
