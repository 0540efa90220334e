"""Times whole models: eager, patched and compiled. It needs the model's own library.

python benchmarks/models.py resnet50 --compile
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import hybridops
import zoo
from hybridops._base.precision import without_tf32

WARM_UP, ROUNDS, STEPS = 8, 7, 5


def run(model: nn.Module, inputs: Sequence[Tensor], autocast: bool = True) -> list[Tensor]:
    """The outputs. A model in training mode also gets its gradients."""
    if not model.training:
        with torch.no_grad():
            return tree_leaves(model(*inputs))
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        outputs = tree_leaves(model(*inputs))
        loss = sum(each.float().square().mean() for each in outputs)
    loss.backward()
    return outputs


def as_step(model: nn.Module, inputs: Sequence[Tensor]) -> Callable[[], None]:
    parameters = list(model.parameters()) if model.training else []

    def step() -> None:
        run(model, inputs)
        for each in parameters:
            each.grad = None

    return step


def seconds(step: Callable[[], None], count: int = 1) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def kernel_milliseconds(step: Callable[[], None], count: int = STEPS) -> dict[str, float]:
    """By the kernel's name, for one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(step, count)
    return {each.key: each.self_device_time_total / count / 1e3 for each in profile.key_averages()}


def peak_mebibytes(step: Callable[[], None]) -> float:
    """Above what the models and the input take."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _results(model: nn.Module, inputs: Sequence[Tensor], autocast: bool = True) -> list[Tensor]:
    """All outputs in one vector, and then all gradients, if any, in another."""
    torch.manual_seed(0)
    outputs = run(model := copy.deepcopy(model), inputs, autocast)
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    parts = filter(None, (outputs, gradients))
    return [torch.cat([t.detach().flatten().float() for t in each]) for each in parts]


def print_errors(models: dict[str, nn.Module], inputs: Sequence[Tensor]) -> None:
    wide = [each.float() if each.is_floating_point() else each for each in inputs]
    with without_tf32():
        exact = _results(copy.deepcopy(models["eager"]).float(), wide, autocast=False)
    for name, model in models.items():
        pairs = zip(_results(model, inputs), exact, strict=True)
        errors = ", ".join(f"{(found - due).norm() / due.norm():.2%}" for found, due in pairs)
        print(f"  {name}: outputs, and any gradients, are {errors} from float32", flush=True)


def print_times(models: dict[str, nn.Module], inputs: Sequence[Tensor]) -> None:
    steps = {name: as_step(each, inputs) for name, each in models.items()}
    for step in steps.values():
        step()
        hybridops.finish_tuning()
        seconds(step, WARM_UP)
    rounds = [[seconds(step, STEPS) for step in steps.values()] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for (name, step), taken in zip(steps.items(), times, strict=True):
        speed = f"{1e3 * taken:.1f} ms, {times[0] / taken:.2f} x eager"
        device = f"kernels {sum(kernel_milliseconds(step).values()):.1f} ms"
        print(f"  {name}: {speed}, {device}, peak {peak_mebibytes(step):.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help=f"{', '.join(zoo.NAMED)}; torchvision's NAME; timm/NAME")
    parser.add_argument("--batch", type=int)
    parser.add_argument(
        "--layout", choices=("channels_last", "contiguous"), default="channels_last"
    )
    parser.add_argument("--inference", action="store_true", help="evaluation mode, in bf16")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--graph", action="store_true", help='also backend="hybridops"')
    parser.add_argument("--errors", action="store_true", help="also compare with float32")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    is_last = options.layout == "channels_last"
    model, inputs, last = zoo.build(options.model, options.batch, is_last, options.inference)
    layout = "channels_last" if last else "contiguous"
    print(torch.cuda.get_device_name(), options.model, (*inputs[0].shape,), layout, flush=True)
    models = {"eager": model, "patched": hybridops.patch(copy.deepcopy(model))}
    compiled = {"compiled": torch.compile(model, dynamic=False)} if options.compile else {}
    if options.graph:
        compiled["graph"] = torch.compile(model, backend="hybridops")
    print_times(models | compiled, inputs)
    if options.errors:
        print_errors(models, inputs)


if __name__ == "__main__":
    main()
