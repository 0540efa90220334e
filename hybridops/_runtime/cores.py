"""The cores that this process may compile on, which it shares with others through the cache."""

import os
import socket
from pathlib import Path

from hybridops._base import store

_MAX_CORES = 16
_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups, the files that hold a container's time and its period.
_QUOTAS = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def _allowance() -> int:
    """A low priority does not help against a quota, so one core of that is left to the program."""
    for names in _QUOTAS:
        try:
            time, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
        except (OSError, ValueError):
            continue
        if time > 0:
            return min(max(time // period - 1, 1), _MAX_CORES)
    return _MAX_CORES


def usable() -> list[int]:
    return sorted(os.sched_getaffinity(0))[: _allowance()]


def claim() -> store.Claim | None:
    """One that no worker of any process has, if there is such a core."""
    claims = (store.Claim(socket.gethostname(), core) for core in usable())
    return next((each for each in claims if each.take()), None)
