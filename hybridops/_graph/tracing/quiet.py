"""What the user sees of a trace: none of Dynamo's warnings, and one line if it takes long."""

import contextlib
import gc
import logging
import sys
import threading
import warnings
from collections.abc import Iterator

_LONG_SECONDS = 2.0


@contextlib.contextmanager
def _without_torchs_warnings() -> Iterator[None]:
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        is_torchs = record.name.startswith("torch") and record.thread == thread
        return not is_torchs or record.levelno < logging.WARNING

    loggers = logging.root, *logging.root.manager.loggerDict.values()
    handlers = {each for logger in loggers for each in getattr(logger, "handlers", ())}
    with contextlib.ExitStack() as stack:
        for handler in filter(None, handlers | {logging.lastResort}):
            handler.addFilter(passes)
            stack.callback(handler.removeFilter, passes)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


@contextlib.contextmanager
def quietly(name: str) -> Iterator[None]:
    """The garbage collector rests meanwhile, as it would take a fifth of the time."""
    line = f"hybridops is capturing {name}. Later calls of this kind will not wait.\n"
    notice = threading.Timer(_LONG_SECONDS, lambda: sys.stderr.write(line))
    if sys.stderr and sys.stderr.isatty():
        notice.start()
    collects = gc.isenabled()
    gc.disable()
    try:
        with _without_torchs_warnings():
            yield
    finally:
        notice.cancel()
        if collects:
            gc.enable()
