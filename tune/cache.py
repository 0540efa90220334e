"""The tuning cache: one JSON file for each GPU model, problem and set of backends."""

import functools
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import hybridops
from hybridops import _store
from hybridops._backends import Candidate
from hybridops._plan import Device, Question

FORMAT = 1


@functools.cache
def _kernel_digest() -> str:
    """Covers the kernels, and the code that turns a configuration into launches."""
    package = Path(hybridops.__file__).parent
    patterns = ("cuda/*.cu*", "cuda/*.py", "triton_kernels/*.py", "*_schedule.py", "*_problem.py")
    return _store.digest(*(_store.digest_files(package.glob(each)) for each in patterns))


@functools.cache
def _compilers() -> str:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "unknown"
    return f"CUDA {torch.version.cuda}, Triton {triton}"


def _key(problem: Question, backends: Sequence[str], device: Device) -> dict[str, Any]:
    # As they will be read back: tuples as lists, and dtypes by name.
    fields = json.dumps(problem._asdict(), default=lambda dtype: str(dtype).removeprefix("torch."))
    return {
        "gpu": device.name,
        "multiprocessors": device.multiprocessors,
        "kernels": _kernel_digest(),
        "compilers": _compilers(),
        "backends": list(backends),
        "family": problem.family,
        "problem": json.loads(fields),
    }


def _file(key: dict[str, Any]) -> str:
    return f"tuning/{_store.digest(key)}.json"


def _read(key: dict[str, Any]) -> dict[str, Any]:
    try:
        entry = json.loads(_store.read(_file(key)) or b"")
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def _record(candidate: Candidate) -> dict[str, Any]:
    return {"backend": candidate.backend, "config": candidate.config._asdict()}


def load(
    problem: Question, backends: Sequence[str], device: Device, offered: Sequence[Candidate]
) -> Candidate | None:
    """The stored winner, provided that it is among the candidates which are offered today."""
    key = _key(problem, backends, device)
    entry = _read(key)
    if entry.get("format") != FORMAT or entry.get("key") != key:
        return None
    return next((each for each in offered if _record(each) == entry.get("winner")), None)


def save(
    problem: Question, backends: Sequence[str], device: Device, times: Mapping[Candidate, float]
) -> None:
    key = _key(problem, backends, device)
    found = _read(key).get("format")
    if isinstance(found, int) and found > FORMAT:
        return  # a newer release shares this folder
    ranked = sorted(times, key=times.__getitem__)
    timed = [_record(each) | {"microseconds": round(times[each], 2)} for each in ranked]
    entry = {"format": FORMAT, "key": key, "winner": _record(ranked[0]), "timed": timed}
    _store.write(_file(key), json.dumps(entry).encode())
