"""The tuning cache: one JSON file for each GPU model, problem and set of backends.

A copy of each entry also stands for its bucket, until another problem of that bucket is tuned.
"""

import functools
import importlib.metadata
import json
from collections.abc import Sequence

import torch

from hybridops._base import sources, store
from hybridops._base.family import FAMILIES, family_of
from hybridops._base.plan import Device, Tunable
from hybridops._runtime.backends import Candidate
from hybridops.tune.entry import (
    LATE,
    LEVELS,
    Findings,
    Json,
    bucket_of,
    fields_of,
    is_ranking,
    is_record,
    record,
)

FORMAT = 1
_KEY_TYPES = {
    "gpu": str,
    "multiprocessors": int,
    "kernels": str,
    "compilers": str,
    "backends": list,
    "family": str,
    "problem": dict,
}


@functools.cache
def _kernel_digest(family: str) -> str:
    """Covers the kernels, and the code that turns a configuration into launches."""
    return store.digest_files(sources.of_family(family))


@functools.cache
def _compilers() -> str:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "unknown"
    return f"CUDA {torch.version.cuda}, Triton {triton}"


def is_current(entry: Json) -> bool:
    """Whether it was made with today's kernels and compilers."""
    key = entry["key"]
    is_known = key["family"] in FAMILIES and key["kernels"] == _kernel_digest(key["family"])
    return is_known and key["compilers"] == _compilers()


def _key(problem: Tunable, backends: Sequence[str], device: Device) -> Json:
    return {
        "gpu": device.name,
        "multiprocessors": device.multiprocessors,
        "kernels": _kernel_digest(family_of(problem)),
        "compilers": _compilers(),
        "backends": list(backends),
        "family": family_of(problem),
        "problem": fields_of(problem),
    }


def _file(key: Json) -> str:
    return f"tuning/{store.digest({name: key[name] for name in _KEY_TYPES})}.json"


def _bucket_file(key: Json, bucket: Json) -> str:
    shared = {name: key[name] for name in _KEY_TYPES} | {"problem": sorted(bucket.items())}
    return f"tuning/buckets/{store.digest(shared)}.json"


def bucket_name(problem: Tunable, backends: Sequence[str], device: Device) -> str:
    """The same for all the problems that one trial serves."""
    return _bucket_file(_key(problem, backends, device), bucket_of(problem))


def is_entry(value: object) -> bool:
    """Whether it is a whole entry in a format that this release reads."""
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        return False
    key, rejected = value.get("key"), value.get("rejected", [])
    return (
        isinstance(key, dict)
        and all(isinstance(key.get(name), kind) for name, kind in _KEY_TYPES.items())
        and is_record(value.get("winner"))
        and is_ranking(value.get("timed"))
        and value.get("level", LEVELS[0]) in LEVELS
        and isinstance(value.get("bucket", {}), dict)
        and isinstance(rejected, list)
        and all(isinstance(each, dict) for each in rejected)
    )


def effort(entry: Json) -> int:
    """The place of its level; -1 if there was no time for every candidate."""
    late = any(each.get("reason") == LATE for each in entry.get("rejected", ()))
    return -1 if late else LEVELS.index(entry.get("level", LEVELS[0]))


def read(name: str) -> Json:
    """A file's object, which need not be an entry."""
    try:
        found = json.loads(store.read(name) or b"")
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def load(problem: Tunable, backends: Sequence[str], device: Device) -> Json | None:
    key = _key(problem, backends, device)
    entry = read(_file(key))
    return entry if is_entry(entry) and entry["key"] == key else None


def load_bucket(problem: Tunable, backends: Sequence[str], device: Device) -> Json | None:
    """The entry of some problem in the same bucket."""
    key, bucket = _key(problem, backends, device), bucket_of(problem)
    entry = read(_bucket_file(key, bucket))
    alike = is_entry(entry) and entry["key"] | {"problem": key["problem"]} == key
    return entry if alike and entry.get("bucket") == bucket else None


def _put(name: str, entry: Json, replaces_up_to: int) -> bool:
    found = read(name)
    if isinstance(found.get("format"), int) and found["format"] > FORMAT:
        return False  # a newer release shares this folder
    if is_entry(found) and effort(found) > replaces_up_to:
        return False
    store.write(name, json.dumps(entry).encode())
    return True


def put(entry: Json, replaces_up_to: int) -> bool:
    """Stores it, unless an entry with more effort than this is in its place. Tells which."""
    if "bucket" in entry:
        shared = _bucket_file(entry["key"], entry["bucket"])
        _put(shared, entry, min(replaces_up_to, effort(entry)))
    return _put(_file(entry["key"]), entry, replaces_up_to)


def make_entry(
    problem: Tunable, backends: Sequence[str], device: Device, findings: Findings, level: str
) -> Json:
    ranked, times = findings.ranked(), findings.times
    return {
        "format": FORMAT,
        "key": _key(problem, backends, device),
        "winner": record(ranked[0]),
        "timed": [record(each) | {"microseconds": round(times[each], 2)} for each in ranked],
        "rejected": [record(each) | {"reason": why} for each, why in findings.rejected.items()],
        "level": level,
        "bucket": bucket_of(problem),
    }


def _fatal_file(problem: Tunable, device: Device) -> str:
    key = _key(problem, (), device) | {"problem": bucket_of(problem)}
    return f"tuning/fatal/{store.digest(key)}.json"


def fatal(problem: Tunable, device: Device) -> list[Json]:
    """The candidates whose trial has ended a CUDA context, on some problem of this bucket."""
    found = read(_fatal_file(problem, device)).get("candidates")
    return list(filter(is_record, found)) if isinstance(found, list) else []


def add_fatal(problem: Tunable, device: Device, candidate: Candidate) -> None:
    content = {"format": FORMAT, "candidates": [*fatal(problem, device), record(candidate)]}
    store.write(_fatal_file(problem, device), json.dumps(content).encode())
