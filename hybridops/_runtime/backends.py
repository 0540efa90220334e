"""Finds a backend's answers about a problem, and says whether the backend can run here."""

import functools
import importlib
import threading
from types import ModuleType
from typing import NamedTuple, cast

import torch

from hybridops._base import log, settings, store
from hybridops._base.family import family_of
from hybridops._base.plan import (
    BackendError,
    Binary,
    Config,
    Device,
    Kernel,
    Plan,
    Problem,
    Recipe,
    describe_device,
)
from hybridops._base.sources import BACKEND_FOLDERS
from hybridops._runtime import building

_binaries: dict[tuple[Kernel, int], Binary] = {}
_compiling: dict[tuple[Kernel, int], threading.Lock] = {}


class Candidate(NamedTuple):
    backend: str
    config: Config

    def __str__(self) -> str:
        return f"{self.backend} {self.config}"


def module(backend: str, name: str) -> ModuleType:
    """Backends are imported by name, and only once they are needed."""
    return importlib.import_module(f"hybridops.{BACKEND_FOLDERS[backend]}.{name}")


def _plans(problem: Problem, backend: str) -> ModuleType:
    return module(backend, f"{family_of(problem)}.plans")


def candidates(problem: Problem, backend: str, device: Device) -> list[Candidate]:
    """What is worth trying, best guess first."""
    configs = _plans(problem, backend).configs(problem, device)
    return [Candidate(backend, config) for config in configs]


def extra_candidates(problem: Problem, backend: str, device: Device) -> list[Candidate]:
    """What the thorough level tries besides."""
    ask = getattr(_plans(problem, backend), "extra_configs", None)
    return [Candidate(backend, config) for config in ask(problem, device)] if ask else []


def generic_candidate(problem: Problem, backend: str, device: Device) -> Candidate | None:
    """One whose kernels serve every size, if the family has such. It is never tuned."""
    ask = getattr(_plans(problem, backend), "generic_config", None)
    return ask and Candidate(backend, ask(problem, device))


def resized(problem: Problem, candidate: Candidate, device: Device) -> Candidate | None:
    """The like of a candidate, for another size in its bucket. The problem's sizes may be traced.

    It need only be right if its plan has the same kernels. Unless the family knows better, that is
    the candidate itself, if it is on offer.
    """
    if ask := getattr(_plans(problem, candidate.backend), "resized", None):
        config = ask(problem, candidate.config, device)
        return config and Candidate(candidate.backend, config)
    lists = (each(problem, candidate.backend, device) for each in (candidates, extra_candidates))
    return candidate if any(candidate in each for each in lists) else None


def plan(problem: Problem, candidate: Candidate, device: Device) -> Plan:
    return cast(Plan, _plans(problem, candidate.backend).plan(problem, candidate.config, device))


def _compiler(kernel: Kernel) -> ModuleType:
    return module(kernel.backend, "host.compiler")


@functools.lru_cache(maxsize=4096)
def _recipe(kernel: Kernel, architecture: int) -> Recipe:
    return cast(Recipe, _compiler(kernel).recipe(kernel, architecture))


def binary(kernel: Kernel, architecture: int) -> Binary:
    """This waits for the compiler, if it must."""
    key = kernel, architecture
    with _compiling.setdefault(key, threading.Lock()):
        if key not in _binaries:
            _binaries[key] = _compiler(kernel).unpack(building.obtain(_recipe(*key)), architecture)
    return _binaries[key]


def missing(plan: Plan, architecture: int) -> list[Recipe]:
    """Those of its kernels that neither this process nor the cache has."""
    keys = ((launch.kernel, architecture) for launch in plan.launches)
    recipes = (_recipe(*key) for key in keys if key not in _binaries)
    return [each for each in recipes if store.read_checked(each.name) is None]


def compiler_version(backend: str) -> str:
    return str(module(backend, "host.compiler").version())


@functools.cache
def obstacle(backend: str, device: Device) -> str | None:
    """Why the backend cannot run on this GPU, or None if it can."""
    if torch.version.hip or device.architecture < 80:
        return f"{device.name} is not an NVIDIA GPU of sm_80 or later"
    try:
        compiler_version(backend)
        module("cuda", "host.launcher")
    except Exception as error:  # each loader has exceptions of its own
        return f"its compiler could not be loaded: {error}"
    if backend == "cuda" or settings.interpreting():
        return None
    if not module(backend, "host.compiler").knows(device.architecture):
        return f"{device.name} is newer than {compiler_version(backend)}"
    return None


@functools.cache
def usable(setting: str, index: int) -> tuple[str, ...]:
    """The backends that a setting may choose from on a device."""
    if index < 0:
        return ("triton",)
    names = tuple(BACKEND_FOLDERS) if setting == "auto" else (setting,)
    obstacles = {name: obstacle(name, describe_device(index)) for name in names}
    # A compiled kernel would always beat the interpreter, and timing that takes for ever.
    if setting == "auto" and settings.interpreting() and not obstacles["cuda"]:
        return ("cuda",)
    found = tuple(name for name in names if not obstacles[name])
    causes = [f"the {name} backend cannot run: {why}" for name, why in obstacles.items() if why]
    if causes and setting != "auto":
        raise BackendError(causes[0])
    if causes:
        instead = found[0] if found else "PyTorch's own ops"
        log.warn(f"hybridops goes on with {instead}; {'; '.join(causes)}")
    return found
