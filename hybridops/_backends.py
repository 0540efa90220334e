"""Finds a backend's answers about a problem, and says whether the backend can run here."""

import functools
import importlib
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import torch

from hybridops import _settings
from hybridops._plan import BackendError, Binary, Config, Device, Kernel, Plan, Problem

PACKAGES = {"cuda": "hybridops.cuda", "triton": "hybridops.triton_kernels"}


class Candidate(NamedTuple):
    backend: str
    config: Config

    def __str__(self) -> str:
        return f"{self.backend} {self.config}"


def _module(backend: str, name: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGES[backend]}.{name}")


def candidates(problem: Problem, backend: str, device: Device) -> list[Candidate]:
    """What is worth trying, best guess first."""
    configs = _module(backend, problem.family).configs(problem, device)
    return [Candidate(backend, config) for config in configs]


def plan(problem: Problem, candidate: Candidate, device: Device) -> Plan:
    made: Plan = _module(candidate.backend, problem.family).plan(problem, candidate.config, device)
    return made


@functools.cache
def binary(kernel: Kernel, architecture: int) -> Binary:
    compiled: Binary = _module(kernel.backend, "compiler").compile_kernel(kernel, architecture)
    return compiled


def compile_ahead(plans: Iterable[Plan], architecture: int) -> None:
    """Compiles in parallel. A failure shows again when its plan is loaded."""
    kernels = dict.fromkeys(launch.kernel for each in plans for launch in each.launches)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        for kernel in kernels:
            pool.submit(binary, kernel, architecture)


def runtime() -> ModuleType | None:
    """The host runtime, or None if it cannot be built."""
    return None if _runtime_obstacle() else _module("cuda", "runtime").load()


@functools.cache
def _runtime_obstacle() -> str | None:
    try:
        _module("cuda", "runtime").load()
    except (BackendError, ImportError, OSError) as error:
        return f"the host runtime could not be built: {error}"
    return None


@functools.cache
def obstacle(backend: str, device: Device) -> str | None:
    """Why the backend cannot run on this GPU, or None if it can."""
    if torch.version.hip or device.architecture < 80:
        return f"{device.name} is not an NVIDIA GPU of sm_80 or later"
    try:
        _module(backend, "compiler").version()
    except Exception as error:  # each loader has exceptions of its own
        return f"its compiler could not be loaded: {error}"
    if backend == "cuda":
        return _runtime_obstacle()
    compilers = (os.environ.get("CC"),) if "CC" in os.environ else ("gcc", "clang")
    if _settings.interpreting() or runtime() or any(shutil.which(c or "") for c in compilers):
        return None
    return "no C compiler was found, and Triton needs one for its launcher"
