"""Times whole models: eager, patched and compiled. It needs the model's own library.

python benchmarks/models.py resnet50 --compile
"""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import hybridops
import zoo
from hybridops._patch.keeping import Held
from zoo import Inputs

WARM_UP, ROUNDS, STEPS = 8, 7, 5
# A result is wrong if its error, as `errors` gives it, is more than this.
MOST_ERROR = 4


def run(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """The floating outputs. A model in training mode also gets its gradients."""
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    device = tree_leaves(inputs)[0].device.type
    with torch.set_grad_enabled(model.training):
        with torch.autocast(device, torch.bfloat16, enabled=model.training):
            result = model(*args, **kwargs)
        outputs = [e for e in tree_leaves(result) if torch.is_tensor(e) and e.is_floating_point()]
        if model.training:
            loss = getattr(result, "loss", None)
            terms = (e.float().square() for e in outputs) if loss is None else [loss]
            sum(each.mean() for each in terms).backward()
    return outputs


def as_step(model: nn.Module, inputs: Inputs) -> Callable[[], None]:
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


def _results(model: nn.Module, inputs: Inputs) -> list[list[Tensor]]:
    """The outputs, and the gradients. The buffers and the generators stay as they were."""
    with Held(model).kept():
        outputs = run(model, inputs)
        gradients = [x.new_zeros(()) if x.grad is None else x.grad for x in model.parameters()]
        return [[x.detach().clone() for x in each] for each in (outputs, gradients)]


def _distance(a: Tensor, b: Tensor) -> float:
    """Values that are equal have none, also if they are not finite."""
    is_same = (a == b) | (a.isnan() & b.isnan())
    return float((a.float() - b).masked_fill(is_same, 0).norm().nan_to_num(math.inf, math.inf))


def _worst(found: Sequence[Tensor], stock: Sequence[Tensor], near: Sequence[Tensor]) -> float:
    """A small tensor may hardly move by chance, so each is allowed the share of all together."""
    moves = [_distance(*each) for each in zip(near, stock, strict=True)]
    norms = [float(each.float().nan_to_num(0, 0, 0).norm()) for each in stock]
    whole = math.hypot(*norms) or 1
    share = max(math.hypot(*moves) / whole, 1e-7)
    allowed = (max(move, share * (n + whole / 1e4)) for move, n in zip(moves, norms, strict=True))
    return max(_distance(a, b) / most for a, b, most in zip(found, stock, allowed, strict=True))


def errors(patched: nn.Module, inputs: Inputs, rounding: float = 2**-7) -> dict[str, float]:
    """How far the worst output and the worst gradient are from stock's. This spoils the model.

    The unit is what stock's move when each weight changes by one rounding. Unlike a run in float32,
    that leaves dropout's masks as they are.
    """
    found = _results(patched, inputs)
    stock = _results(model := hybridops.unpatch(patched), inputs)
    with torch.no_grad(), torch.random.fork_rng():
        for each in model.parameters():
            each.copy_(each * (1 + rounding * torch.randn_like(each, dtype=torch.float32)))
    worst = map(_worst, found, stock, _results(model, inputs))
    return dict(zip(("output_error", "gradient_error"), worst, strict=True))


def print_times(models: dict[str, nn.Module], inputs: Inputs) -> None:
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
    parser.add_argument("--errors", action="store_true", help="also check the results")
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
        print(" ", errors(models["patched"], inputs))


if __name__ == "__main__":
    main()
