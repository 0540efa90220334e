"""Gets the host runtime: from the cache, or by a build that calls need not wait for."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from types import ModuleType

from hybridops._base import log, store
from hybridops._base.plan import BackendError, Recipe
from hybridops._runtime import backends, building
from hybridops._runtime.replaying import replay


class MissingTool(BackendError):
    """This machine cannot build the host runtime. That only costs host time."""


class _Build:
    """The workers build the parts and then the library. Each is stored as soon as it is made."""

    def __init__(self) -> None:
        self.outcome = futures.Future[ModuleType]()
        self._source = backends.module("cuda", "host.runtime")
        self._name: str = self._source.name()
        self._parts: Sequence[Recipe] = ()

    def start(self) -> None:
        if library := store.read_checked(self._name):
            with contextlib.suppress(ImportError, OSError):  # another machine may have built it
                return self._enable(library)
            store.remove(self._name)
        self._attempt(self._compile)

    def _compile(self) -> None:
        self._parts = self._source.parts()
        self._after(self._parts, self._link)

    def _link(self) -> None:
        objects = [self._content(each.name) for each in self._parts]
        self._after([self._source.library(objects)], self._load)

    def _load(self) -> None:
        self._enable(self._content(self._name))

    def _content(self, name: str) -> bytes:
        if (content := store.read_checked(name)) is None:
            raise BackendError("the cache was cleared meanwhile")
        return content

    def _enable(self, library: bytes) -> None:
        module = self._source.load(library)
        replay.enable(module)
        self.outcome.set_result(module)

    def _after(self, recipes: Sequence[Recipe], step: Callable[[], None]) -> None:
        def go_on() -> None:
            for each in awaited:
                each.result()
            step()

        def count(_: object) -> None:
            if next(finished) == len(awaited):
                self._attempt(go_on)

        awaited, finished = building.submit(recipes, building.Urgency.NOW), itertools.count(1)
        for each in awaited:
            each.add_done_callback(count)

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:  # whoever waits must hear of it
            if isinstance(error, ImportError):
                for name in (self._name, *(each.name for each in self._parts)):
                    store.remove(name)
            level = logging.INFO if isinstance(error, MissingTool) else logging.WARNING
            log.once(f"hybridops launches from Python, without its host runtime: {error}", level)
            self.outcome.set_exception(error)


_lock = threading.Lock()
_build: _Build | None = None


def begin(waits: bool = False) -> futures.Future[ModuleType]:
    """Loads the runtime, or starts to build it. From then on, `replay.runtime` may give it."""
    global _build
    if _build is None:
        with _lock:
            if _build is None:
                started = _Build()
                started.start()
                _build = started
    if waits:
        _build.outcome.exception()
    return _build.outcome


def pending() -> list[futures.Future[ModuleType]]:
    """The build, if one is under way."""
    return [_build.outcome] if _build and not _build.outcome.done() else []


def runtime() -> ModuleType | None:
    """Waits for it. None if it cannot be built."""
    outcome = begin(waits=True)
    return None if outcome.exception() else outcome.result()


def _after_fork() -> None:
    """A build that is under way stays with the parent."""
    global _build, _lock
    _lock = threading.Lock()
    if _build and not _build.outcome.done():
        _build = None


os.register_at_fork(after_in_child=_after_fork)
