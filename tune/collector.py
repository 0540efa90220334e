"""Notes the problems that a workload or a whole program meets. Nothing is timed meanwhile."""

import contextlib
import os
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hybridops._base.plan import Tunable
from hybridops.tune.search import Search

# `hybridops tune -- PROGRAM` names a private folder here, for the program and its children.
VARIABLE = "HYBRIDOPS_RECORDING"


class Job(NamedTuple):
    kind: type[Search[Any]]
    problem: Tunable
    setting: str
    gpu: str


_open: list[list[Job]] = []


def is_on() -> bool:
    return bool(_open or os.environ.get(VARIABLE))


def note(search: Search[Any]) -> None:
    job = Job(type(search), search.problem, search.setting, search.device.name)
    if _open:
        _open[-1].append(job)
    elif folder := os.environ.get(VARIABLE):
        # A file for each, so that a killed program loses none. The folder may be gone already.
        with contextlib.suppress(OSError):
            Path(folder, uuid.uuid4().hex).write_bytes(pickle.dumps(job))


@contextlib.contextmanager
def collecting() -> Iterator[list[Job]]:
    _open.append([])
    try:
        yield _open[-1]
    finally:
        _open.pop()


def read(folder: Path) -> list[Job]:
    """In the order in which they were met."""
    jobs = []
    for file in sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime_ns):
        try:
            jobs.append(pickle.loads(file.read_bytes()))
        except (EOFError, pickle.UnpicklingError):
            continue  # its writer was killed
        except (AttributeError, ImportError, TypeError) as error:
            raise ValueError(f"the program uses another version of hybridops: {error}") from error
    return list(dict.fromkeys(jobs))
