"""Finds the files that a kernel, or a family's kernels and plans, are made from."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
BACKEND_FOLDERS = {"cuda": "cuda", "triton": "triton_kernels"}

_INCLUDE = re.compile(rb'^#include "(.+)"', re.MULTILINE)
_IMPORT = re.compile(rb"^from hybridops\.(\S+) import (\([^)]*|.*)", re.MULTILINE)


def _of_family(name: str) -> Iterator[Path]:
    yield from (PACKAGE / "_ops" / name / each for each in ("problem.py", "schedule.py"))
    for folder in BACKEND_FOLDERS.values():
        yield from (PACKAGE / folder / name).glob("*.*")


def _named_in(path: Path) -> Iterator[Path]:
    """A plan may launch the kernels of any family that it imports from."""
    text = path.read_bytes()
    yield from (PACKAGE / "cuda" / each.decode() for each in _INCLUDE.findall(text))
    for module, names in _IMPORT.findall(text):
        top, folder, *rest = re.findall(r"\w+", (module + b" " + names).decode())
        if folder in ("common", "host") and top in BACKEND_FOLDERS.values():
            yield from (PACKAGE / top / folder / f"{each}.py" for each in rest)
        elif top in ("_ops", *BACKEND_FOLDERS.values()):
            yield from _of_family(folder)


def closure(files: Iterable[Path]) -> list[Path]:
    """These, and what they include or import of the backends, the problems and the schedules."""
    found, waiting = set[Path](), list(files)
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found.add(path)
            waiting += _named_in(path)
    return sorted(found)


def of_family(name: str) -> list[Path]:
    return closure([*_of_family(name), PACKAGE / "cuda/host/compiler.py"])
