"""What runs in each process of suite.py. One holds a model, and takes its steps in one way."""

import gc
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import drawn
import hybridops
import models
import start
import zoo

# A deep model and its body each measure two steps before they are captured.
_FIRST_STEPS = 7
_ROUNDS, _ROUND_SECONDS = 5, 0.1
_ATTEMPTS, _KERNELS = 60, 24
AT_ONCE = 2

_held: dict[str, Any] = {}


def _with_room(call: Callable[..., Any], *arguments: Any) -> Any:
    """The other processes hold most of the GPU's memory now and then."""
    for attempt in reversed(range(_ATTEMPTS)):
        try:
            return call(*arguments)
        except torch.OutOfMemoryError:
            if not attempt:
                raise
        finally:
            torch.cuda.empty_cache()
        torch.cuda.empty_cache()  # as the error has held the step's tensors until here
        time.sleep(random.uniform(0, 2))


def enter(cache: str, turns: Any) -> None:
    """`turns` is a semaphore that admits `AT_ONCE` processes."""
    os.environ.update({each: os.path.join(cache, each) for each in start.CACHES})
    torch.set_num_threads(1)
    _held["turns"] = turns


def build(name: str) -> None:
    case = zoo.build(**zoo.CASES[name]) if name in zoo.CASES else drawn.build(name)
    _held.update(name=name, case=case, step=models.as_step(*case[:2]))


def first_that_runs(names: Sequence[str]) -> tuple[str, float]:
    """That model, and the seconds of its first step.

    Not every drawn one has defaults that fit together, or fits into its share of the GPU.
    """
    for name in names:
        torch.cuda.set_per_process_memory_fraction(1 / (AT_ONCE + 1) if len(names) > 1 else 1.0)
        try:
            build(name)
            with _held["turns"]:
                try:
                    return name, models.seconds(_held["step"])
                finally:
                    torch.cuda.empty_cache()
        except Exception as error:
            print(f"{name} is left out, as stock fails: {error!r:.200}", flush=True)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        _held.update(case=None, step=None)
        gc.collect()
        torch.cuda.empty_cache()
    raise LookupError("stock runs none of them")


def _begin(model: Any) -> float:
    _held["step"] = models.as_step(model, _held["case"].inputs)
    return _FIRST_STEPS * _with_room(models.seconds, _held["step"], _FIRST_STEPS)


def patch(tuned: Sequence[str] | None) -> float:
    """Without names, any model is `tuned`."""
    os.environ["HYBRIDOPS_AUTOTUNE"] = str(int(tuned is None or _held["name"] in tuned))
    return _begin(hybridops.patch(_held["case"].model))


def compile_with_both_modes() -> float:
    """They differ only in their CUDA graphs, so one compilation serves both."""
    from torch._inductor import compile_fx, config, cudagraph_trees

    def either(plain: Any, *args: Any, **kwargs: Any) -> Any:
        replayed = usual(plain, *args, **kwargs)
        return lambda inputs: (replayed if _held.get("replays") else plain)(inputs)

    usual, compile_fx.cudagraphify = compile_fx.cudagraphify, either
    config.compile_threads = 1
    torch._functorch.config.force_non_lazy_backward_lowering = True  # before a step holds memory
    cudagraph_trees.get_manager(torch.cuda.current_device())
    return _begin(torch.compile(_held["case"].model, dynamic=False, mode="reduce-overhead"))


def settle() -> None:
    hybridops.finish_tuning()
    torch.cuda.empty_cache()


def wall_milliseconds() -> float:
    step, began = _held["step"], time.perf_counter()
    for count in range(models.WARM_UP):
        taken = models.seconds(step)
        if count and time.perf_counter() > began + _ROUNDS * _ROUND_SECONDS * 2:
            break
    steps = max(round(_ROUND_SECONDS / taken), 2)
    rounds = [models.seconds(step, steps) for _ in range(_ROUNDS if steps > 2 else 3)]
    torch.cuda.empty_cache()
    return 1e3 * statistics.median(rounds)


def replayed_milliseconds() -> float:
    from torch._inductor import cudagraph_trees

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        usual()

    usual = _held["step"]
    _held.update(step=step, replays=True)
    try:
        models.seconds(step, 3)  # until the CUDA graphs have been recorded
        return wall_milliseconds()
    finally:
        _held.update(step=usual, replays=False)
        cudagraph_trees.reset_cudagraph_trees()
        torch.cuda.empty_cache()


def load_profiler() -> None:
    """That takes seconds, and may slow later launches."""
    models.kernel_milliseconds(lambda: torch.ones(1, device="cuda"), count=1)


def on_the_device() -> dict[str, Any]:
    kernels = models.kernel_milliseconds(_held["step"], count=1)
    longest = sorted(kernels, key=kernels.__getitem__, reverse=True)[:_KERNELS]
    found = {"device_ms": sum(kernels.values()), "peak_mib": models.peak_mebibytes(_held["step"])}
    torch.cuda.empty_cache()
    return found | {"kernels_ms": {each: kernels[each] for each in longest}}


def errors() -> dict[str, float]:
    """Afterwards, its steps are eager again."""
    found = models.errors(*_held["case"][:2])
    torch.cuda.empty_cache()
    return found
