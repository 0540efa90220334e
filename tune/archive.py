"""The cache folder as a whole: what it holds, moving that between machines, and clearing it."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from hybridops._base import settings, store
from hybridops._ops.registry import FAMILIES
from hybridops.tune import cache
from hybridops.tune.entry import Json

FORMAT = 1
_MAX_IMPORT_BYTES = 1 << 30
# For each folder, how its files' names go on after their 32 hexadecimal digits.
_ENDINGS = {
    "tuning/buckets": r"\.json",
    "tuning/fatal": r"\.json",
    "tuning": r"\.json",
    "kernels": "",
    "graphs": r"\.bin",
    "runtime": r"(\.lock|\.unfinished)?",
    "claims": r"\.lock",
}


def own_files(folder: str) -> Iterator[Path]:
    """Also the drafts that killed writers have left."""
    pattern = re.compile(rf"[0-9a-f]{{32}}{_ENDINGS[folder]}|\.[0-9a-f]{{32}}\.tmp")
    for path in sorted((settings.cache_dir() / folder).glob("*")):
        if pattern.fullmatch(path.name) and path.is_file() and not path.is_symlink():
            yield path


def _stored() -> list[Json]:
    files = (path for path in own_files("tuning") if path.suffix == ".json")
    return [cache.read(f"tuning/{path.name}") for path in files]


def entries() -> list[Json]:
    return list(filter(cache.is_entry, _stored()))


def unreadable() -> int:
    """How many entries are damaged, or from a newer release."""
    return sum(not cache.is_entry(each) for each in _stored())


def export(file: Path) -> int:
    found = entries()
    lines = ",\n".join(map(json.dumps, found))
    store.replace(file, f'{{"format": {FORMAT}, "entries": [\n{lines}\n]}}\n'.encode())
    return len(found)


def _read_export(file: Path) -> list[Json]:
    if file.stat().st_size > _MAX_IMPORT_BYTES:
        raise ValueError(f"{file} is larger than the limit of 1 GiB")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{file} is in format {version}, which needs a newer hybridops")
    if version != FORMAT or not isinstance(content.get("entries"), list):
        raise ValueError(f"{file} was not written by `hybridops cache export`")
    for number, entry in enumerate(content["entries"], 1):
        if not cache.is_entry(entry):
            raise ValueError(f"entry {number} of {file} is damaged, so nothing was imported")
    return list(map(_in_order, content["entries"]))


def _in_order(entry: Json) -> Json:
    """An entry's file is named after its problem's fields in their order, which an editor or a
    JSON tool may have changed.
    """
    key = entry["key"]
    fields = FAMILIES[key["family"]].problem._fields if key["family"] in FAMILIES else ()
    ordered = {name: None for name in fields if name in key["problem"]} | key["problem"]
    return entry | {"key": key | {"problem": ordered}}


def import_(file: Path) -> tuple[list[Json], list[Json]]:
    """Returns what it added, and what it left out for an entry here that is at least as good."""
    found = _read_export(file)
    store.check_writable()
    added = [cache.put(entry, replaces_up_to=cache.effort(entry) - 1) for entry in found]
    if store.has_unwritten():
        raise OSError(f"{settings.cache_dir()} did not take every entry")
    return (
        [entry for entry, new in zip(found, added, strict=True) if new],
        [entry for entry, new in zip(found, added, strict=True) if not new],
    )


def clear() -> int:
    removed = 0
    for folder in _ENDINGS:
        paths = list(own_files(folder))
        for path in paths:
            path.unlink(missing_ok=True)
        removed += len(paths)
        with contextlib.suppress(OSError):
            if paths:
                (settings.cache_dir() / folder).rmdir()
    return removed
