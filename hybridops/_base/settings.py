"""The environment variables."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

BACKENDS = ("auto", "cuda", "triton", "torch")

_waiting: list[None] = []


def choose(setting: str, value: object, valid: tuple[str, ...]) -> str:
    choice = value.strip().lower() if isinstance(value, str) else value
    if choice not in valid:
        raise ValueError(f"{setting} is {value!r}; the valid values are {', '.join(valid)}")
    return str(choice)


def _read(variable: str, valid: tuple[str, ...]) -> str:
    """The first of the valid values is the default."""
    value = os.environ.get(variable, "")
    return choose(variable, value, valid) if value.strip() else valid[0]


def autotune() -> str:
    return _read("HYBRIDOPS_AUTOTUNE", ("1", "0", "wait"))


def tunes() -> bool:
    return autotune() != "0"


def waits() -> bool:
    """Whether a first call waits for the host runtime, and for any trial."""
    return bool(_waiting) or autotune() == "wait"


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """For commands that measure. Their child processes are not affected."""
    _waiting.append(None)
    try:
        yield
    finally:
        _waiting.pop()


def cooperative() -> str:
    return _read("HYBRIDOPS_COOPERATIVE", ("auto", "1", "0"))


def graphs() -> bool:
    return _read("HYBRIDOPS_GRAPHS", ("1", "0")) == "1"


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def cache_dir() -> Path:
    if chosen := os.environ.get("HYBRIDOPS_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "hybridops")


def backend() -> str:
    """`use_backend` may override this."""
    return _read("HYBRIDOPS_BACKEND", BACKENDS)
