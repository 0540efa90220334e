"""`finish_tuning`."""

import math
import numbers
import time
from collections.abc import Iterator
from concurrent import futures

from hybridops._base import settings
from hybridops._dispatch import dispatcher
from hybridops._runtime import host

_POLL_SECONDS = 0.1


def _countdown(deadline: float) -> Iterator[int]:
    """How many things are left: problems, and the host runtime."""
    left = 0
    for left in dispatcher.background.finish(deadline) if settings.tunes() else ():
        yield left + len(host.pending())
    while (building := host.pending()) and (seconds := deadline - time.monotonic()) > 0:
        yield left + len(building)
        futures.wait(building, min(seconds, _POLL_SECONDS))
    yield left + len(host.pending())


def finish_tuning(timeout: float | None = None) -> bool:
    """Waits until every problem met so far has its winner, and the host runtime is built.

    It returns False if `timeout` seconds pass first. The work then goes on in the background.
    """
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, numbers.Real)):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout is {timeout}, but must be at least 0")
    countdown = _countdown(time.monotonic() + (math.inf if timeout is None else float(timeout)))
    left = total = next(countdown)
    if not total:
        return not any(countdown)
    from rich import console, progress  # this would slow down every import of hybridops

    screen = console.Console(stderr=True)
    columns = "Tuning", progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=screen,
        transient=True,
        disable=not screen.is_terminal,
    ) as bar:
        task = bar.add_task("", total=total)
        for left in countdown:
            total = max(total, left)
            bar.update(task, total=total, completed=total - left)
    return not left
