"""`hybridops doctor`: what works here, what does not, and how to mend it."""

import argparse
import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import hybridops
from hybridops._base import settings, store
from hybridops._base.plan import describe_device
from hybridops._base.sources import BACKEND_FOLDERS
from hybridops._cli import terminal
from hybridops._cli.terminal import counted
from hybridops._runtime import backends, host
from hybridops.tune import archive, cache, collector, hints

_PACKAGES = {"cuda": "cuda-bindings", "triton": "triton"}


class Finding(NamedTuple):
    """One with a `remedy` is `broken`, unless it only tells of a limit."""

    subject: str
    state: str
    remedy: str = ""
    broken: bool = False


def _fault(subject: str, state: object, remedy: str) -> Finding:
    return Finding(subject, str(state), remedy, broken=True)


def _versions() -> Iterator[Finding]:
    yield Finding("hybridops", hybridops.__version__)
    yield Finding("Python", platform.python_version())
    yield Finding("torch", f"{torch.__version__}, for CUDA {torch.version.cuda}")
    for name in _PACKAGES.values():
        try:
            yield Finding(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            yield _fault(name, "not installed", f"pip install {name}")


def _settings_in_force() -> Iterator[Finding]:
    readers: dict[str, Callable[[], object]] = {
        "HYBRIDOPS_BACKEND": settings.backend,
        "HYBRIDOPS_AUTOTUNE": settings.autotune,
        "HYBRIDOPS_COOPERATIVE": settings.cooperative,
        "HYBRIDOPS_GRAPHS": lambda: int(settings.graphs()),
    }
    for name, read in readers.items():
        try:
            yield Finding(name, str(read()))
        except ValueError as error:
            yield _fault(name, error, "Set it to one of these, or unset it.")
    if settings.interpreting():
        yield Finding("TRITON_INTERPRET", "on: Triton's kernels are very slow", "Unset it.")


def _gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        remedy = "Install a CUDA build of torch."
        if torch.version.cuda:
            remedy = (
                f"Check that nvidia-smi shows one, with a driver for CUDA {torch.version.cuda}."
            )
        if torch.version.cuda and "CUDA_VISIBLE_DEVICES" in os.environ:
            remedy += f" CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}."
        yield Finding("GPU", "torch finds none, so `auto` runs PyTorch's own ops", remedy)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = describe_device(index)
        known = hints.count(gpu)
        table = f"a shipped table of {counted(known, 'problem')}" if known else "no shipped table"
        about = f"{gpu.name}, sm_{gpu.architecture}, {gpu.multiprocessors} multiprocessors"
        yield Finding(f"GPU {index}", f"{about}; {table}")


def _runtime() -> Iterator[Finding]:
    if error := host.begin(waits=True).exception():
        remedy = "Until it is built, kernels launch from Python, which costs more host time."
        is_broken = not isinstance(error, host.MissingTool)
        yield Finding("host runtime", f"not built: {error}", remedy, is_broken)
    else:
        yield Finding("host runtime", "built")


def _try_kernels(name: str, device: str) -> None:
    x = torch.linspace(-1, 1, 512, device=device).view(2, 4, 64).requires_grad_()
    with collector.collecting(), hybridops.use_backend(name):  # so that nothing is tuned
        ours, stock = (
            torch.stack([y, *torch.autograd.grad(y, x, x.cos())])
            for y in (hybridops.group_norm(x, 2), torch.group_norm(x, 2))
        )
    if not torch.allclose(ours, stock, atol=1e-4):
        raise RuntimeError("a kernel gave a wrong result")


def _interpreter(subject: str, compiler: str) -> Finding:
    try:
        _try_kernels("triton", "cpu")
    except (RuntimeError, ValueError) as error:
        return _fault(subject, error, "Install a version of Triton that the README calls tested.")
    state = "a kernel ran in the interpreter, and matches PyTorch. For speed it needs a GPU"
    return Finding(subject, f"{compiler}; {state}")


def _backend(name: str) -> Finding:
    subject = f"{name} backend"
    try:
        compiler = backends.compiler_version(name)
    except Exception as error:  # each loader has exceptions of its own
        remedy = f"Install a CUDA build of torch, and the {_PACKAGES[name]} that it asks for."
        return _fault(subject, f"its compiler could not be loaded: {error}", remedy)
    if not torch.cuda.is_available():
        idle = Finding(subject, f"{compiler}; it needs a GPU")
        return _interpreter(subject, compiler) if name == "triton" else idle
    gpu = describe_device(torch.cuda.current_device())
    if why := backends.obstacle(name, gpu):
        supported = gpu.architecture >= 80 and not torch.version.hip
        return _fault(subject, why, "Upgrade torch." if supported else "Use such a GPU.")
    try:
        _try_kernels(name, "cuda")
    except (RuntimeError, ValueError) as error:
        remedy = "Run `hybridops cache clear`, and check that the driver suits torch's CUDA."
        return _fault(subject, error, remedy)
    return Finding(subject, f"{compiler}; a kernel ran, and matches PyTorch")


def _cache() -> Iterator[Finding]:
    entries = archive.entries()
    stale = sum(not cache.is_current(each) for each in entries)
    held = f"{counted(len(entries), 'entry', 'entries')}, {stale} stale"
    yield Finding("cache", f"{settings.cache_dir()}: {held}")
    try:
        store.check_writable()
    except OSError as error:
        yield _fault("cache", error, "Until then, each process compiles and tunes anew.")


def run(_: argparse.Namespace) -> int:
    console = terminal.console()
    with console.status("Checking. A first run builds the host runtime."):
        findings = [*_versions(), *_gpus(), *_settings_in_force(), *_cache(), *_runtime()]
        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
        findings += map(_backend, BACKEND_FOLDERS)
    rows = [(each.subject, f"{each.state}\n{each.remedy}".strip()) for each in findings]
    console.print(terminal.table(("", "state"), (), rows))
    broken = dict.fromkeys(each.subject for each in findings if each.broken)
    console.print(f"To mend: {', '.join(broken)}." if broken else "Nothing is broken.")
    return int(bool(broken))
