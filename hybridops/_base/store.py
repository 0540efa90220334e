"""Files in the cache folder. Whatever goes wrong with one is a miss, and never an error."""

import contextlib
import hashlib
import math
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from hybridops._base import log, settings

_DIGEST_BYTES = 32
_REMEDY = "Set HYBRIDOPS_CACHE_DIR to a writable folder."
_unwritable: set[Path] = set()
# What could not be written lasts for this process.
_unwritten: dict[Path, bytes] = {}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    return digest(*((path.name, path.read_bytes()) for path in sorted(paths)))


def read(name: str) -> bytes | None:
    path = settings.cache_dir() / name
    try:
        return _unwritten.get(path) or path.read_bytes()
    except OSError:
        return None


def replace(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whenever the writer is killed. This does raise."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_writable() -> None:
    """For commands whose whole point is what they leave in the folder."""
    folder = settings.cache_dir()
    try:
        (folder / "tuning").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder / "tuning", buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        raise OSError(f"cannot write to {folder} ({error.strerror}). {_REMEDY}") from error


def has_unwritten() -> bool:
    return any(path.is_relative_to(settings.cache_dir()) for path in _unwritten)


def write(name: str, content: bytes) -> None:
    folder = settings.cache_dir()
    path = folder / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, content)
        _unwritten.pop(path, None)
    except OSError as error:
        _unwritten[path] = content
        if folder not in _unwritable:
            _unwritable.add(folder)
            log.warn(
                f"hybridops cannot write to {folder} ({error.strerror}), so what it compiles and "
                f"tunes lasts for this process only. {_REMEDY}"
            )


def read_checked(name: str) -> bytes | None:
    """What `write_checked` stored. The driver and the loader would crash on a damaged binary."""
    stored = read(name) or b""
    content = stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else None


def write_checked(name: str, content: bytes) -> None:
    write(name, hashlib.sha256(content).digest() + content)


def build_once(name: str, build: Callable[[], bytes]) -> bytes:
    if (content := read_checked(name)) is None:
        content = build()
        write_checked(name, content)
    return content


def remove(name: str) -> None:
    path = settings.cache_dir() / name
    _unwritten.pop(path, None)
    with contextlib.suppress(OSError):
        path.unlink()


class Claim:
    """Spares processes the same work. The system frees the claim of a killed one.

    One that has been refused for `patience` seconds is granted, as its holder may be stopped. So is
    every claim in a folder that cannot be locked.
    """

    def __init__(self, *subject: object, patience: float = math.inf) -> None:
        self._path = settings.cache_dir() / f"claims/{digest(*subject)}.lock"
        self._patience, self._deadline = patience, math.inf
        self._lock: filelock.BaseFileLock | None = None

    def take(self) -> bool:
        """Whether it is ours now. This does not wait."""
        try:
            if self._lock is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self._path, blocking=False, thread_local=False)
                lock.acquire()
                self._lock = lock
        except filelock.Timeout:
            self._deadline = min(self._deadline, time.monotonic() + self._patience)
            return time.monotonic() > self._deadline
        except (OSError, NotImplementedError):
            pass
        return True

    def release(self, for_good: bool = False) -> None:
        """Once the work is done, its file can go."""
        lock, self._lock = self._lock, None
        if lock:
            with contextlib.suppress(OSError):
                if for_good:
                    self._path.unlink()
            lock.release()
