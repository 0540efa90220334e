"""Times whole programs from an empty cache, stock and then patched, each in a new process.

python benchmarks/real_work.py training pipeline

Weights and data are random. The figures are the seconds since `patch`, at the end of each stage.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F

import hybridops
import start
import zoo

Stages = Iterator[tuple[str, float]]


def training(patch: Callable[[Any], Any]) -> Stages:
    """ResNet-50 with clipping and an averaged copy. Each epoch is evaluated, saved and resumed."""
    import torchvision

    model = patch(torchvision.models.resnet50().cuda())
    mean = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=mean, use_buffers=True).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    parts = model, average, optimizer
    images, labels = torch.randn(128, 3, 224, 224).cuda(), torch.randint(1000, (128,)).cuda()
    autocast = torch.autocast("cuda", torch.bfloat16)
    for epoch in range(1, 4):
        for _ in range(150):
            optimizer.zero_grad()
            with autocast:
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            average.update_parameters(model)
        with torch.no_grad(), autocast:
            losses = [F.cross_entropy(average(images), labels) for _ in range(40)]
        torch.save([each.state_dict() for each in parts], file := io.BytesIO())
        for each, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
            each.load_state_dict(state)
        yield f"epoch {epoch}", float(losses[-1])


def pipeline(patch: Callable[[Any], Any]) -> Stages:
    """Stable Diffusion makes single images in 30 steps, at three resolutions in turn."""
    import diffusers

    with torch.device("cuda"):
        unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        vae, prompt = zoo.sd_autoencoder(), torch.randn(1, 77, 768).bfloat16()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    models = patch(vae.bfloat16().eval()), None, None, patch(unet.bfloat16().eval())
    pipe = diffusers.StableDiffusionPipeline(*models, scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    given = {"prompt_embeds": prompt, "negative_prompt_embeds": -prompt, "output_type": "pt"}
    for turn in range(1, 10):
        for height, width in ((512, 512), (512, 768), (768, 768)):
            image = pipe(height=height, width=width, num_inference_steps=30, **given).images
        if turn % 3 == 0:
            yield f"{3 * turn} images", float(image.mean())


def finetuning(patch: Callable[[Any], Any]) -> Stages:
    """Transformers' Trainer fits GPT-2 to batches that are padded to their longest text."""
    import transformers

    model = patch(transformers.GPT2LMHeadModel(transformers.GPT2Config(pad_token_id=0)).cuda())

    def collate(lengths: list[int]) -> dict[str, torch.Tensor]:
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ids = torch.randint(1, 1000, mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}

    lengths = torch.randint(2, 512, (16 * 150,)).tolist()
    for epoch in range(1, 4):
        with tempfile.TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=16,
                num_train_epochs=1,
                bf16=True,
                save_strategy="no",
                disable_tqdm=True,
            )
            found = transformers.Trainer(model, settings, collate, lengths).train()
        yield f"epoch {epoch}", found.training_loss


PROGRAMS = {each.__name__: each for each in (training, pipeline, finetuning)}


def run(name: str, is_patched: bool) -> str:
    began = []

    def patch(model: Any) -> Any:
        began.append(time.perf_counter())
        return hybridops.patch(model) if is_patched else model

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update({each: os.path.join(cache, each) for each in start.CACHES})
        torch.manual_seed(0)
        stages = [(*each, time.perf_counter() - began[0]) for each in PROGRAMS[name](patch)]
    cells = ("{0}: {2:.1f} s, result {1:.4g}".format(*each) for each in stages)
    now, most = torch.cuda.memory_reserved() >> 20, torch.cuda.max_memory_reserved() >> 20
    return "; ".join([*cells, f"{now} MiB reserved, and at most {most}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="+", choices=PROGRAMS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    for name in options.programs:
        for way in ("stock", "patched"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(name, way, process.submit(run, name, way == "patched").result(), flush=True)


if __name__ == "__main__":
    main()
